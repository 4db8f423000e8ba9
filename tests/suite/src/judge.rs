//! Compares what a run showed with what its case expects.

use gpusafe_suite::case::{Checked, Expectation};
use gpusafe_suite::process::{End, Outcome};

const FINDING: &str = "== ERROR: gpusafe: ";
const SUMMARY: &str = "== SUMMARY: gpusafe: ";
/// The exit status of a run with a finding.
const FINDING_STATUS: i32 = 86;

/// Every way in which `run` falls short of `expect`.
pub fn differences(expect: &Expectation, run: &Outcome) -> Vec<String> {
    let mut found = finding_differences(&expect.findings, &run.stderr);
    let clean = expect.findings.is_empty();

    let status = if clean { 0 } else { FINDING_STATUS };
    let end = End::Exit(expect.exit.unwrap_or(status));
    if run.end != end {
        found.push(format!("ended with {}, not {end}", run.end));
    }
    for (stream, output, wanted) in [
        ("stderr", &run.stderr, &expect.lines),
        ("stderr", &run.stderr, &expect.says),
        ("stdout", &run.stdout, &expect.prints),
    ] {
        let missing = wanted.iter().filter(|text| !holds(output, text));
        found.extend(missing.map(|text| format!("{stream} lacks `{text}`")));
    }
    for text in &expect.never {
        if holds(&run.stderr, text) || holds(&run.stdout, text) {
            found.push(format!("the output holds `{text}`"));
        }
    }
    let coverage = if clean { Checked::All } else { Checked::Any };
    found.extend(coverage_difference(
        expect.checked.unwrap_or(coverage),
        &run.stderr,
    ));
    found
}

/// The first line at which `protected` does not print what `native` did.
pub fn output_difference(native: &str, protected: &str) -> Option<String> {
    if native == protected {
        return None;
    }
    let pairs = native.split('\n').zip(protected.split('\n'));
    let line = pairs.take_while(|(a, b)| a == b).count();
    let [native, protected] =
        [native, protected].map(|text| text.split('\n').nth(line).unwrap_or("(the end)"));
    Some(format!(
        "stdout line {} is `{protected}`, but natively `{native}`",
        line + 1
    ))
}

fn finding_differences(expected: &[String], stderr: &str) -> Vec<String> {
    let mut reported: Vec<&str> = tagged(stderr, FINDING).collect();
    let mut found = Vec::new();
    for text in expected {
        match reported.iter().position(|headline| holds(headline, text)) {
            Some(index) => drop(reported.remove(index)),
            None => found.push(format!("no finding `{text}`")),
        }
    }
    let surplus = reported.iter();
    found.extend(surplus.map(|headline| format!("unexpected finding `{headline}`")));
    found
}

fn coverage_difference(wanted: Checked, stderr: &str) -> Option<String> {
    if wanted == Checked::Any {
        return None;
    }
    let summaries: Vec<&str> = tagged(stderr, SUMMARY).collect();
    let [summary] = summaries[..] else {
        return Some(format!("{} summaries, not one", summaries.len()));
    };
    let (exact, all) = kernel_counts(summary).unwrap_or((0, 0));
    let some = exact > 0 || summary.contains(" partly");
    let (met, amount) = match wanted {
        Checked::All => (exact > 0 && exact == all, "all"),
        Checked::Some => (some, "some"),
        Checked::None | Checked::Any => (!some, "none"),
    };
    (!met).then(|| format!("{exact} of {all} kernels were checked exactly; expected {amount}"))
}

/// The two numbers of "3 of 4 kernels checked exactly".
fn kernel_counts(summary: &str) -> Option<(u64, u64)> {
    let (before, _) = summary.split_once(" checked exactly")?;
    match Vec::from_iter(before.split(' '))[..] {
        [.., exact, "of", all, _] => Some((exact.parse().ok()?, all.parse().ok()?)),
        _ => None,
    }
}

/// The rest of each line that starts with `==PID` and `tag`.
fn tagged<'a>(stderr: &'a str, tag: &'a str) -> impl Iterator<Item = &'a str> {
    stderr.lines().filter_map(move |line| {
        // The program, or CUDA, may be in the middle of a line of its own.
        let (before, rest) = line.split_once(tag)?;
        let (_, pid) = before.rsplit_once("==")?;
        pid.parse::<u32>().is_ok().then_some(rest)
    })
}

/// Whether `text` occurs without cutting a number: `0 bytes` is not in `40 bytes`, nor `a.cu:1`
/// in `a.cu:12`.
fn holds(output: &str, text: &str) -> bool {
    let digit = |c: char| c.is_ascii_digit();
    let joined = |left: &str, right: &str| left.ends_with(digit) && right.starts_with(digit);
    output
        .match_indices(text)
        .any(|(at, _)| !joined(&output[..at], text) && !joined(text, &output[at + text.len()..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPORT: &str = "\
==7== ERROR: gpusafe: out-of-bounds write of 4 bytes in global memory
    at scale(float*, int) a.cu:14, thread (232,0,0) of block (3,0,0)
    0x0a060729afa0 is 40 bytes after a 4000-byte allocation
==7== SUMMARY: gpusafe: 1 finding; 3 of 3 kernels checked exactly, 0 by guard pages only
";

    fn run(status: i32, stderr: &str) -> Outcome {
        Outcome {
            end: End::Exit(status),
            stdout: String::new(),
            stderr: stderr.to_owned(),
        }
    }

    fn bug(finding: &str, line: &str, says: &str) -> Vec<String> {
        let expect = Expectation {
            findings: vec![finding.to_owned()],
            lines: vec![line.to_owned()],
            says: vec![says.to_owned()],
            ..Expectation::default()
        };
        differences(&expect, &run(86, REPORT))
    }

    #[test]
    fn a_bug_needs_its_kind_its_line_and_its_numbers() {
        assert!(bug("out-of-bounds write", "a.cu:14", "40 bytes after").is_empty());
        assert_eq!(
            bug("out-of-bounds write", "a.cu:1", "0 bytes after"),
            ["stderr lacks `a.cu:1`", "stderr lacks `0 bytes after`"]
        );
        assert_eq!(bug("scale", "a.cu:14", "scale")[0], "no finding `scale`");
    }

    #[test]
    fn a_false_alarm_fails_a_correct_program() {
        let found = differences(&Expectation::default(), &run(86, REPORT));
        assert!(found[0].starts_with("unexpected finding `out-of-bounds"));
        assert_eq!(found[1], "ended with exit status 86, not exit status 0");
    }

    #[test]
    fn silence_does_not_pass_for_coverage() {
        let passes = |checked, counts: &str| {
            let summary = format!("==7{SUMMARY}0 findings; {counts} kernels checked exactly\n");
            let expect = Expectation {
                checked,
                ..Expectation::default()
            };
            differences(&expect, &run(0, &summary)).is_empty()
        };
        assert!(passes(None, "2 of 2"));
        assert!(!passes(None, "1 of 2") && !passes(None, "0 of 0"));
        assert!(passes(Some(Checked::Some), "1 of 2") && !passes(Some(Checked::Some), "0 of 2"));
        assert!(passes(Some(Checked::None), "0 of 2") && !passes(Some(Checked::None), "1 of 2"));
        let unprotected = differences(&Expectation::default(), &run(0, ""));
        assert_eq!(unprotected, ["0 summaries, not one"]);
    }

    #[test]
    fn a_changed_output_is_shown_at_its_first_line() {
        assert_eq!(output_difference("a\nb\n", "a\nb\n"), None);
        assert_eq!(
            output_difference("a\nb\n", "a\nc\n").unwrap(),
            "stdout line 2 is `c`, but natively `b`"
        );
        assert!(output_difference("a\n", "a").is_some());
    }
}
