//! Finds the test programs and turns their cases into tests.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, iter};

use anyhow::{Context, Result, ensure};

use crate::case::{Case, Expectation, Header};
use crate::nvcc::Build;

/// Runs the scripts.
pub const PYTHON: &str = "python3";
/// The argument that makes a bug program correct.
const FIXED: &str = "fixed";
/// Ends the name of a translation unit that is not a program.
const PART_SUFFIX: &str = ".part.cu";
const GROUPS: [(&str, Role); 6] = [
    ("bugs", Role::Bug),
    ("legal", Role::Legal),
    ("tool", Role::Tool),
    ("frameworks/bugs", Role::Bug),
    ("frameworks/legal", Role::Legal),
    ("frameworks/tool", Role::Tool),
];

/// What a test is there to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A bug is named.
    Bug,
    /// The same program without the bug is left alone.
    Twin,
    /// A correct program prints what it prints natively.
    Legal,
    /// An option or a promise of `gpusafectl` holds.
    Tool,
}

/// One run of one program.
#[derive(Clone, Debug)]
pub struct Test {
    /// The program's path without its extension, then the case and `fixed`, joined by colons.
    pub name: String,
    /// What the program does.
    pub about: String,
    /// What the test shows.
    pub role: Role,
    /// It comes from the program's first case; the others repeat that in another setting.
    pub first_case: bool,
    /// How to make the program.
    pub build: Build,
    /// How to run it.
    pub case: Case,
}

impl Test {
    /// The words that start the program.
    pub fn program(&self) -> Vec<&OsStr> {
        let interpreter = self.build.is_script().then_some(OsStr::new(PYTHON));
        interpreter
            .into_iter()
            .chain([self.build.output.as_os_str()])
            .collect()
    }

    /// Whether this is the first case of a compiled bug program.
    pub fn is_primary_bug(&self) -> bool {
        self.role == Role::Bug && self.first_case && !self.build.is_script()
    }

    /// The same test of a program that is built without PTX, if it can be.
    pub fn as_machine_code(&self) -> Option<Result<Self>> {
        if self.case.needs_lines {
            return None;
        }
        let mut test = Self {
            build: self.build.without_ptx()?,
            ..self.clone()
        };
        let dropped = test.case.drop_ptx(self.role == Role::Bug);
        Some(dropped.map(|()| test).with_context(|| self.name.clone()))
    }

    fn twin(&self) -> Self {
        let mut twin = self.clone();
        twin.name = format!("{}:{FIXED}", self.name);
        twin.role = Role::Twin;
        twin.case.args.push(FIXED.to_owned());
        twin.case.missed = None;
        twin.case.expect = Expectation {
            checked: self.case.expect.checked,
            ..Expectation::default()
        };
        twin
    }
}

/// All tests under `root`, with their programs in `build_folder`.
pub fn load(root: &Path, build_folder: &Path) -> Result<Vec<Test>> {
    let mut tests = Vec::new();
    for (group, role) in GROUPS {
        for source in programs(&root.join(group))? {
            let relative = source.strip_prefix(root)?.with_extension("");
            let program = relative.to_string_lossy();
            let file_name = source.file_name().unwrap_or_default().to_string_lossy();
            let header = Header::parse(&file_name, &fs::read_to_string(&source)?)?;
            let cases = header.cases.into_iter().enumerate();
            for (index, case) in cases.flat_map(|(i, case)| iter::repeat(i).zip(case.expand())) {
                let parts = case.with.iter().map(|part| source.with_file_name(part));
                let test = Test {
                    name: match case.name.as_str() {
                        "" => program.to_string(),
                        name => format!("{program}:{name}"),
                    },
                    about: header.about.clone(),
                    role,
                    first_case: index == 0,
                    build: Build {
                        output: if file_name.ends_with(".py") {
                            std::path::absolute(&source)?
                        } else {
                            build_folder.join(output_name(&program, &case))
                        },
                        sources: parts.chain([source.clone()]).collect(),
                        flags: case.nvcc.clone(),
                    },
                    case,
                };
                ensure!(
                    role != Role::Bug
                        || test.case.missed.is_some() == test.case.expect.findings.is_empty(),
                    "{}: a bug needs either `finding` or `missed`",
                    test.name
                );
                let twin = (role == Role::Bug).then(|| test.twin());
                tests.push(test);
                tests.extend(twin);
            }
        }
    }
    Ok(tests)
}

/// Cases that are built alike share a program.
fn output_name(program: &str, case: &Case) -> String {
    let recipe = [case.nvcc.concat(), case.with.concat()].concat();
    let recipe = recipe.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!("{program}{recipe}")
}

/// The programs in `folder` and below, in the order of their names.
fn programs(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)
        .with_context(|| format!("cannot read {}; see --tests", folder.display()))?;
    let mut found = Vec::new();
    for entry in entries {
        let path = entry?.path();
        let name = path.to_string_lossy();
        if path.is_dir() {
            found.extend(programs(&path)?);
        } else if name.ends_with(".py") || name.ends_with(".cu") && !name.ends_with(PART_SUFFIX) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn committed() -> Vec<Test> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        load(&root, Path::new("build")).unwrap()
    }

    #[test]
    fn each_bug_has_a_twin_that_shares_its_program_and_expects_silence() {
        let tests = committed();
        let bugs = tests.iter().filter(|test| test.role == Role::Bug);
        let twins = tests.iter().filter(|test| test.role == Role::Twin);
        assert_eq!(bugs.clone().count(), twins.clone().count());
        for (bug, twin) in bugs.zip(twins) {
            assert_eq!(bug.build, twin.build);
            assert_eq!(bug.case.flags, twin.case.flags);
            assert_eq!(twin.case.args.last().unwrap(), FIXED);
            assert!(twin.case.expect.findings.is_empty());
        }
    }

    #[test]
    fn what_is_expected_without_ptx_can_be_read() {
        let tests = committed();
        let tests: Vec<_> = tests
            .iter()
            .filter_map(Test::as_machine_code)
            .collect::<Result<_>>()
            .unwrap();
        let find = |name| &tests.iter().find(|test| test.name == name).unwrap().case;
        let (bug, twin) = (
            find("bugs/local/into-next-array"),
            find("bugs/local/into-next-array:fixed"),
        );
        assert!(bug.missed.is_some() && bug.expect.findings.is_empty() && twin.missed.is_none());
    }

    #[test]
    fn names_are_unique() {
        let tests = committed();
        let names = std::collections::BTreeSet::from_iter(tests.iter().map(|test| &test.name));
        assert_eq!(names.len(), tests.len());
    }

    #[test]
    fn each_caught_bug_pins_a_source_line() {
        for test in committed().iter().filter(|test| test.is_primary_bug()) {
            let pinned = !test.case.expect.lines.is_empty();
            assert!(pinned || test.case.missed.is_some(), "{}", test.name);
        }
    }
}
