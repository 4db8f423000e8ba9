//! Every entry point of CUDA's driver is hooked, or is listed with the reason why it is not.

use std::collections::{BTreeMap, BTreeSet};
use std::{env, fs};

use object::{Object, ObjectSymbol};

const LISTS: [&str; 2] = [
    include_str!("harmless.txt"),
    include_str!("not-hooked-yet.txt"),
];
/// The endings of the forms that use a thread's own default stream.
const PER_THREAD: [&str; 2] = ["_ptsz", "_ptds"];

fn without_ending(name: &str) -> &str {
    let stem = PER_THREAD
        .iter()
        .find_map(|ending| name.strip_suffix(ending));
    stem.unwrap_or(name)
}

/// The symbols behind the types in `cudaTypedefs.h`. A type is named by the release that brought
/// it, and a symbol by its place among the forms of its function.
fn entry_points(header: &str) -> BTreeSet<String> {
    let declarations = header
        .lines()
        .filter(|line| line.trim_start().starts_with("typedef"));
    let mut forms = BTreeMap::<&str, BTreeSet<(u32, &str)>>::new();
    for (_, rest) in declarations.filter_map(|line| line.split_once("PFN_")) {
        let name = rest.split([')', ' ']).next().unwrap();
        let stem = without_ending(name);
        let (function, release) = stem.rsplit_once("_v").unwrap();
        let form = (release.parse().unwrap(), &name[stem.len()..]);
        forms.entry(function).or_default().insert(form);
    }
    let mut symbols = BTreeSet::new();
    for (function, forms) in forms {
        let mut place = 0;
        for (_, ending) in forms {
            place += u32::from(ending.is_empty());
            symbols.insert(match place {
                0 | 1 => format!("{function}{ending}"),
                _ => format!("{function}_v{place}{ending}"),
            });
        }
    }
    symbols
}

/// The functions that the runtime exports.
fn hooks() -> BTreeSet<String> {
    let library = fs::read(env::current_exe().unwrap().with_file_name("libgpusafe.so")).unwrap();
    let library = object::File::parse(&*library).unwrap();
    let exports = library
        .dynamic_symbols()
        .filter(ObjectSymbol::is_definition);
    exports
        .map(|symbol| symbol.name().unwrap().into())
        .collect()
}

fn listed() -> Vec<&'static str> {
    let lines = LISTS.into_iter().flat_map(str::lines);
    lines
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
        .collect()
}

#[test]
fn types_are_matched_with_their_symbols() {
    let types = [
        "cuA_v2000",
        "cuA_v7000_ptds",
        "cuA_v3020",
        "cuA_v13040",
        "cuB_v13020",
        "cuB_v13020_ptsz",
    ];
    let header = types.map(|name| format!("typedef CUresult (CUDAAPI *PFN_{name})(void);\n"));
    assert_eq!(
        Vec::from_iter(entry_points(&header.concat())),
        ["cuA", "cuA_v2", "cuA_v2_ptds", "cuA_v3", "cuB", "cuB_ptsz"]
    );
}

#[test]
fn no_name_is_listed_twice_or_both_listed_and_hooked() {
    let mut seen = hooks();
    assert!(seen.contains("cuInit"));
    let surplus = Vec::from_iter(
        listed()
            .into_iter()
            .filter(|&name| !seen.insert(name.into())),
    );
    assert!(surplus.is_empty(), "take these off the lists: {surplus:?}");
}

#[test]
#[ignore = "needs the path of cudaTypedefs.h in GPUSAFE_CUDA_TYPEDEFS"]
fn every_entry_point_is_hooked_or_listed() {
    let path = env::var_os("GPUSAFE_CUDA_TYPEDEFS").expect("GPUSAFE_CUDA_TYPEDEFS is not set");
    let all = entry_points(&fs::read_to_string(path).unwrap());
    let (hooks, listed) = (hooks(), listed());
    let is_known = |name: &&String| hooks.contains(*name) || listed.contains(&without_ending(name));
    let new = Vec::from_iter(all.iter().filter(|name| !is_known(name)));
    assert!(new.is_empty(), "hook these, or list them: {new:?}");
    let unknown = Vec::from_iter(listed.iter().filter(|&&name| !all.contains(name)));
    assert!(
        unknown.is_empty(),
        "the header is too old for these, or they are misspelt: {unknown:?}"
    );
}
