//! Text file tests: each `files/*.ptx` holds its input and what is expected of it.
//!
//! The first line is `// test KIND OPTION...`. Kinds:
//! - `roots`: each access is followed by `//= ` and its root.
//! - `plan`: after `// expect`, each kernel's counts and variants and each site, or the error.
//! - `code ENTRY`: after `// expect`, the hot path of the function with that name.
//!
//! `GPUSAFE_BLESS=1 cargo test -p gpusafe-ptx --test files` writes the expectations again.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use gpusafe_ptx::analysis::Analysis;
use gpusafe_ptx::ir::{Names, parse};
use gpusafe_ptx::roots::{Provenance, Root};
use gpusafe_ptx::{Options, instrument};

const INLINE: &str = " //= ";
const EXPECT: &str = "// expect\n";

fn describe(analysis: &Analysis<'_, '_>, provenance: Provenance) -> String {
    let register = |value| Names::new(analysis.body).register(analysis.flow.ssa[value].register);
    let param = |index: usize| analysis.function.params[index].name;
    let root = match provenance.root {
        Root::Param { offset, index } => format!("parameter {} at {offset}", param(index)),
        Root::Argument { index, .. } => format!("argument {}", param(index)),
        Root::Variable {
            symbol,
            offset,
            size,
            ..
        } => {
            let variable = analysis.module.variable(analysis.function, symbol).unwrap();
            let end = size.map_or(String::new(), |size| (offset + size).to_string());
            format!("{}[{offset}..{end}]", variable.name)
        }
        Root::Value(value) => format!("lookup of {}", register(value)),
        Root::Merge { value, .. } => format!("merge in {}", register(value)),
        Root::SharedWindow => "all shared memory".to_owned(),
    };
    root + if provenance.ambiguous {
        ", ambiguous"
    } else {
        ""
    }
}

fn roots(ptx: &str) -> String {
    let module = parse(ptx).unwrap();
    let mut notes = BTreeMap::<usize, Vec<String>>::new();
    for analysis in module
        .functions
        .iter()
        .filter_map(|function| Analysis::new(&module, function))
    {
        let mut note = |inst, text| {
            let at = analysis.body.instructions[inst as usize]
                .mnemonic
                .as_ptr()
                .addr()
                - ptx.as_ptr().addr();
            notes
                .entry(ptx[..at].matches('\n').count())
                .or_default()
                .push(text);
        };
        for (id, access) in analysis.accesses.iter() {
            let root = analysis
                .roots
                .of(id)
                .map(|provenance| describe(&analysis, provenance));
            let bytes = access
                .length
                .limit()
                .map_or("some".to_owned(), |bytes| bytes.to_string());
            note(
                access.inst.0,
                format!(
                    "{:?} {bytes}: {}",
                    access.operation,
                    root.as_deref().unwrap_or("no root")
                ),
            );
        }
        for inst in &analysis.accesses.opaque {
            note(inst.0, "not understood".to_owned());
        }
    }
    let annotate = |(number, line)| match notes.get(&number) {
        Some(notes) => format!("{line}{INLINE}{}\n", notes.join("; ")),
        None => format!("{line}\n"),
    };
    ptx.lines().enumerate().map(annotate).collect()
}

fn plan(ptx: &str, options: &Options) -> String {
    let plan = match instrument(ptx, options) {
        Ok(instrumented) => instrumented.plan,
        Err(error) => return format!("error: {error}"),
    };
    let mut out = String::new();
    for kernel in &plan.kernels {
        let reason = kernel.unchecked_reason.as_deref().unwrap_or_default();
        writeln!(out, "{}: {:?} {reason}", kernel.name, kernel.counts).unwrap();
        for variant in &kernel.variants {
            writeln!(out, "  {} takes {:?}", variant.name, variant.extra).unwrap();
        }
    }
    for site in &plan.sites {
        let lines = site
            .lines
            .iter()
            .map(|at| format!(" {}:{}", at.file, at.line));
        let (lines, object): (String, _) =
            (lines.collect(), site.object.as_deref().unwrap_or_default());
        writeln!(
            out,
            "{:?} in {} of kernels {:?}{lines} {object}",
            site.operation, site.function, site.kernels
        )
        .unwrap();
    }
    out
}

/// A function up to its cold code, without declarations and with the library's code folded.
fn code(ptx: &str, options: &Options, name: &str) -> String {
    let text = instrument(ptx, options).unwrap().ptx;
    let module = parse(&text).unwrap();
    let function = module
        .function(name)
        .unwrap_or_else(|| panic!("there is no {name}"));
    let function = function.to_string();
    let mut lines = function.lines().map(str::trim);
    let mut out = String::new();
    while let Some(line) = lines
        .next()
        .filter(|line| !line.starts_with("bra.uni $gs_past"))
    {
        if line.starts_with(".reg .pred %gs_hit") {
            lines.find(|line| line.starts_with("$gs_found"));
            out.push_str("(lookup)\n");
        } else if !(line.is_empty() || (line.starts_with(".reg") && line.ends_with(';'))) {
            writeln!(out, "{line}").unwrap();
        }
    }
    out
}

/// The whole file as it should be.
fn expected(file: &str) -> String {
    let input = file.split(EXPECT).next().unwrap_or(file).lines();
    let ptx: String = input
        .flat_map(|line| [line.split(INLINE).next().unwrap_or(line), "\n"])
        .collect();
    let command = ptx
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("// test "));
    let words: Vec<_> = command
        .expect("the first line names the test")
        .split(' ')
        .collect();
    let values = |key| words.iter().filter_map(move |word| word.strip_prefix(key));
    let options = Options {
        halt: words.contains(&"halt"),
        uninitialised: words.contains(&"uninitialised"),
        relocatable: words.contains(&"relocatable"),
        skip: values("skip=").map(str::to_owned).collect(),
        registers: values("registers=")
            .map(|count| ("k".to_owned(), count.parse().unwrap()))
            .collect(),
        ..Options::default()
    };
    let output = match words[..] {
        ["roots"] => return roots(&ptx),
        ["plan", ..] => plan(&ptx, &options),
        ["code", name, ..] => code(&ptx, &options, name),
        _ => panic!("unknown test {words:?}"),
    };
    let comments: String = output
        .lines()
        .map(|line| format!("// {}\n", line.trim_end()))
        .collect();
    [&ptx, EXPECT, &comments].concat()
}

#[test]
fn files_hold_their_expectations() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files");
    let paths: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!paths.is_empty());
    let mut differences = String::new();
    for path in paths {
        let file = fs::read_to_string(&path).unwrap();
        let actual = expected(&file);
        if actual == file {
            continue;
        }
        if std::env::var_os("GPUSAFE_BLESS").is_some() {
            fs::write(&path, actual).unwrap();
            continue;
        }
        let same = file
            .lines()
            .zip(actual.lines())
            .take_while(|(a, b)| a == b)
            .count();
        let [wanted, found] =
            [&file, &actual].map(|text| text.lines().nth(same).unwrap_or("the end"));
        writeln!(
            differences,
            "{}:{}\n  expected {wanted}\n  found    {found}",
            path.display(),
            same + 1
        )
        .unwrap();
    }
    assert!(
        differences.is_empty(),
        "{differences}If that is right, run again with GPUSAFE_BLESS=1."
    );
}
