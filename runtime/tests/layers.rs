//! The runtime's modules depend one way, in the order in which `lib.rs` declares them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries
            .flat_map(|entry| sources(entry.unwrap().path()))
            .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
            .collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The first names of the paths in `text` that start at `crate`, also within braces.
fn used(text: &str) -> Vec<&str> {
    fn first(path: &str) -> &str {
        let is_name = |letter: char| letter.is_alphanumeric() || letter == '_';
        path.trim_start()
            .split(|letter| !is_name(letter))
            .next()
            .unwrap()
    }
    let paths = text.split("crate::").skip(1);
    let listed = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(list) => list.split("};").next().unwrap().split(',').collect(),
        None => vec![path],
    });
    listed.map(first).collect()
}

#[test]
fn a_module_uses_only_the_groups_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let mut groups = BTreeMap::new();
    for (group, lines) in lib.split("\n\n").enumerate() {
        let names = lines.lines().filter_map(|line| line.strip_prefix("mod "));
        groups.extend(names.map(|name| (name.trim_end_matches(';'), group)));
    }
    assert!(groups.len() > 10);
    let mut wrong = Vec::new();
    for (&module, group) in &groups {
        for file in sources(root.join(module))
            .iter()
            .filter(|file| file.exists())
        {
            let text = fs::read_to_string(file).unwrap();
            let is_wrong = |name: &&str| *name != module && groups.get(name) >= Some(group);
            let names = used(&text).into_iter().filter(is_wrong);
            wrong.extend(names.map(|name| format!("{} uses {name}", file.display())));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
