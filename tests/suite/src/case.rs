//! Reads the cases that the opening comment of a test program describes.
//! See docs/internals/testing.md.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

/// Starts a comment that names its line for an `at` directive.
const MARK: &str = " <- ";

/// How many of the kernels that ran must have been checked exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checked {
    /// At least one ran, and all were.
    All,
    /// At least one, if only in part.
    Some,
    /// Not one.
    None,
    /// Any number, and there need be no summary.
    Any,
}

/// What a run must show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expectation {
    /// For each finding, text from its first line. There may be no further findings.
    pub findings: Vec<String>,
    /// Places, as `file.cu:line`, that standard error must name.
    pub lines: Vec<String>,
    /// Text that standard error must hold.
    pub says: Vec<String>,
    /// Text that standard output must hold.
    pub prints: Vec<String>,
    /// Text that neither may hold.
    pub never: Vec<String>,
    /// The exit status, if it does not follow from `findings`.
    pub exit: Option<i32>,
    /// The coverage, if not the default: all in a run without findings.
    pub checked: Option<Checked>,
}

/// One way to build and run a program.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Case {
    /// Empty for the program's first case.
    pub name: String,
    /// Further flags for nvcc.
    pub nvcc: Vec<String>,
    /// Further translation units, relative to the program.
    pub with: Vec<String>,
    /// Python modules that a script needs besides PyTorch.
    pub needs: Vec<String>,
    /// Flags for `gpusafectl run`.
    pub flags: Vec<String>,
    /// Arguments for the program.
    pub args: Vec<String>,
    /// If not empty, the case is run once for each of these arguments.
    pub each: Vec<String>,
    /// Lines of a script to run in place of `gpusafectl run`.
    pub shell: Vec<String>,
    /// Further flags for compute-sanitizer.
    pub sanitizer: Vec<String>,
    /// Seconds that it may take beyond the usual limit.
    pub extra_seconds: u64,
    /// Why no other test may run at the same time.
    pub alone: Option<String>,
    /// Why gpusafe cannot see this bug.
    pub missed: Option<String>,
    /// What the run must show.
    pub expect: Expectation,
    /// It makes no sense without source lines.
    pub needs_lines: bool,
    /// Directives that hold when it is built as machine code only, each perhaps for one argument.
    pub without_ptx: Vec<(Option<String>, String)>,
}

/// The opening comment of a program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the program does.
    pub about: String,
    /// Never empty.
    pub cases: Vec<Case>,
}

impl Header {
    /// Parses `source`: prose, then a bare `//`, then one directive a line.
    pub fn parse(file_name: &str, source: &str) -> Result<Self> {
        let opener = if file_name.ends_with(".py") {
            "#"
        } else {
            "//"
        };
        let marks = marks(file_name, source, opener)?;
        let mut comment = (1..)
            .zip(source.lines())
            .map_while(|(number, line)| Some((number, line.strip_prefix(opener)?.trim())));
        let prose = comment.by_ref().map(|(_, text)| text);
        let about = Vec::from_iter(prose.take_while(|text| !text.is_empty())).join(" ");
        ensure!(
            !about.is_empty(),
            "{file_name}: the first line must be a comment that says what the program does"
        );

        let mut cases = Vec::new();
        let mut case = Case::default();
        for (number, text) in comment.filter(|(_, text)| !text.is_empty()) {
            let place = || format!("{file_name}:{number}");
            let (key, value) = text
                .split_once(": ")
                .with_context(|| format!("{}: expected `key: value`", place()))?;
            if key == "case" {
                cases.push(case);
                let repeated = cases.iter().any(|case| case.name == value);
                ensure!(!repeated, "{}: a second case `{value}`", place());
                case = Case {
                    name: value.to_owned(),
                    nvcc: cases[0].nvcc.clone(),
                    with: cases[0].with.clone(),
                    needs: cases[0].needs.clone(),
                    ..Case::default()
                };
            } else {
                case.apply(key, value, &marks).with_context(place)?;
            }
        }
        cases.push(case);
        Ok(Self { about, cases })
    }
}

impl Case {
    /// The runs that this case stands for, each with its argument as the last part of its name.
    pub fn expand(self) -> Vec<Self> {
        if self.each.is_empty() {
            return vec![self];
        }
        let variant = |argument: &String| {
            let mut case = self.clone();
            case.name = format!("{}:{argument}", self.name)
                .trim_start_matches(':')
                .to_owned();
            case.args.push(argument.clone());
            case
        };
        self.each.iter().map(variant).collect()
    }

    /// Takes on what is expected of it without PTX. A correct program takes on only the coverage.
    pub fn drop_ptx(&mut self, is_bug: bool) -> Result<()> {
        self.expect.lines.clear();
        for (argument, directive) in std::mem::take(&mut self.without_ptx) {
            let (key, value) = directive
                .split_once(": ")
                .context("expected `without-ptx: key: value`")?;
            if argument.is_none_or(|argument| self.args.contains(&argument))
                && (is_bug || key == "checked")
            {
                if matches!(key, "finding" | "missed") {
                    (self.expect, self.missed) = (Expectation::default(), None);
                }
                self.apply(key, value, &BTreeMap::new())?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, key: &str, value: &str, marks: &BTreeMap<&str, String>) -> Result<()> {
        let words = value.split_whitespace().map(str::to_owned);
        let text = value.to_owned();
        match key {
            "nvcc" => self.nvcc.extend(words),
            "with" => self.with.extend(words),
            "needs" if value == "source lines" => self.needs_lines = true,
            "needs" => self.needs.extend(words),
            "flags" => self.flags.extend(words),
            "args" => self.args.extend(words),
            "each" => self.each.extend(words),
            "sanitizer" => self.sanitizer.extend(words),
            "shell" => self.shell.push(text),
            "extra-seconds" => self.extra_seconds = value.parse().context("bad number")?,
            "alone" => self.alone = Some(text),
            "missed" => self.missed = Some(text),
            "finding" => self.expect.findings.push(text),
            "says" => self.expect.says.push(text),
            "prints" => self.expect.prints.push(text),
            "never" => self.expect.never.push(text),
            "exit" => self.expect.exit = Some(value.parse().context("bad exit status")?),
            "at" => {
                for name in words {
                    let place = marks
                        .get(name.as_str())
                        .with_context(|| format!("no line ends with `{MARK}{name}`"))?;
                    self.expect.lines.push(place.clone());
                }
            }
            "checked" => {
                self.expect.checked = Some(match value {
                    "all" => Checked::All,
                    "some" => Checked::Some,
                    "none" => Checked::None,
                    "any" => Checked::Any,
                    _ => bail!("`checked` takes all, some, none or any"),
                });
            }
            _ => match key.strip_prefix("without-ptx").map(str::trim) {
                Some("") => self.without_ptx.push((None, text)),
                Some(arguments) => self.without_ptx.extend(
                    arguments
                        .split(' ')
                        .map(|one| (Some(one.into()), text.clone())),
                ),
                None => bail!("unknown directive `{key}`"),
            },
        }
        Ok(())
    }
}

/// The place of each marked line, by the name of its mark.
fn marks<'a>(file_name: &str, source: &'a str, opener: &str) -> Result<BTreeMap<&'a str, String>> {
    let mut marks = BTreeMap::new();
    for (number, line) in (1..).zip(source.lines()) {
        if let Some((_, name)) = line.split_once(&format!("{opener}{MARK}")) {
            let earlier = marks.insert(name.trim(), format!("{file_name}:{number}"));
            ensure!(
                earlier.is_none(),
                "{file_name}:{number}: a second mark `{name}`"
            );
        }
    }
    Ok(marks)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "\
// A store: past
// the end.
//
// nvcc: -g
// finding: out-of-bounds write
// at: bug
//
// case: guard
// nvcc: -G
// flags: --mode guard
// checked: none

// says: not a directive
p[n] = 0; // <- bug
";

    #[test]
    fn reads_prose_directives_and_marks() {
        let header = Header::parse("a.cu", SOURCE).unwrap();
        assert_eq!(header.about, "A store: past the end.");
        assert_eq!(header.cases[0].expect.findings, ["out-of-bounds write"]);
        assert_eq!(header.cases[0].expect.lines, ["a.cu:14"]);
    }

    #[test]
    fn later_cases_inherit_only_the_build() {
        let guard = &Header::parse("a.cu", SOURCE).unwrap().cases[1];
        assert_eq!(guard.name, "guard");
        assert_eq!(guard.nvcc, ["-g", "-G"]);
        assert_eq!(guard.flags, ["--mode", "guard"]);
        let expect = Expectation {
            checked: Some(Checked::None),
            ..Expectation::default()
        };
        assert_eq!(guard.expect, expect);
    }

    #[test]
    fn each_word_makes_a_run() {
        let source = "// About.\n//\n// each: a b\n// case: guard\n// each: a";
        let cases = Header::parse("a.cu", source).unwrap().cases;
        let runs = cases.into_iter().flat_map(Case::expand);
        let runs = Vec::from_iter(runs.map(|run| format!("{} {:?}", run.name, run.args)));
        assert_eq!(runs, [r#"a ["a"]"#, r#"b ["b"]"#, r#"guard:a ["a"]"#]);
    }

    #[test]
    fn mistakes_name_their_line() {
        for (rest, message) in [
            ("// fnding: x", "a.cu:3: unknown directive `fnding`"),
            ("// just words", "a.cu:3: expected `key: value`"),
            ("// at: bug", "a.cu:3: no line ends with"),
            ("// exit: x", "a.cu:3: bad exit status"),
            ("// checked: most", "a.cu:3: `checked` takes"),
            ("// case: x\n// case: x", "a.cu:4: a second case `x`"),
            ("a; // <- x\nb; // <- x", "a.cu:4: a second mark `x`"),
        ] {
            let error = Header::parse("a.cu", &format!("// About.\n//\n{rest}")).unwrap_err();
            assert!(format!("{error:#}").starts_with(message), "{error:#}");
        }
        assert!(Header::parse("a.cu", "int main() {}").is_err());
    }
}
