//! Reads gpusafe's JSON output: how a program was checked, and whether its bug was caught.

use gpusafe_report::{Origin, Record};
use gpusafe_suite::process::{End, Outcome};

use crate::catalog::is_harness_kernel;
use crate::results::Run;
use crate::session::excerpt;

/// How `gpusafectl run` ends after a finding.
const FOUND: End = End::Exit(86);

fn records(log: &str) -> impl Iterator<Item = Record> {
    log.lines()
        .filter_map(|line| serde_json::from_str(line).ok())
}

/// Adds the kernels in the summary to `run`. Without a summary it may have been a native run.
pub fn add_coverage(run: &mut Run, log: &str) {
    let summary = records(log).find_map(|record| match record {
        Record::Summary(summary) if summary.processes > 0 => Some(summary),
        _ => None,
    });
    match summary {
        Some(summary) => run.kernels = summary.activity.kernels,
        None => {
            run.error
                .get_or_insert_with(|| format!("gpusafe saw no CUDA call: {}", excerpt(log)));
        }
    }
    run.kernels.retain(|name, _| !is_harness_kernel(name));
}

/// A bug counts as caught if the first finding names one of the program's own kernels.
pub fn of_bug(outcome: &Outcome) -> Run {
    let finding = records(&outcome.stderr).find_map(|record| match record {
        Record::Finding(finding) => Some(finding),
        _ => None,
    });
    let caught = finding.filter(|finding| {
        matches!(&finding.origin, Origin::Kernel(site) if !is_harness_kernel(&site.kernel.mangled))
    });
    let mut run = Run::default();
    match caught {
        Some(finding) if outcome.end == FOUND => {
            let space = finding.space.map(|space| format!(", {space}"));
            run.caught = Some(format!("{}{}", finding.kind, space.unwrap_or_default()));
        }
        _ => {
            let (end, log) = (outcome.end, excerpt(&outcome.stderr));
            run.error = Some(format!(
                "the planted bug was not traced to its kernel ({end}): {log}"
            ));
        }
    }
    run
}

#[cfg(test)]
mod tests {
    use gpusafe_report::{KernelCoverage, Summary};
    use serde_json::json;

    use super::*;

    const OWN: &str = "_Z5saxpyifPKfPf";
    const HARNESS: &str = "_ZN5bench6digestIjEEvPKT_mPy";

    fn finding_in(kernel: &str) -> String {
        json!({
            "type": "finding", "kind": "out-of-bounds", "detector": "exact-check", "space": "shared",
            "origin": {"type": "kernel", "kernel": {"name": "", "mangled": kernel}, "lines": []},
            "address": null, "stack": [], "notes": [], "count": 1, "pid": 1, "time_ms": 0,
        })
        .to_string()
    }

    #[test]
    fn a_bug_needs_both_a_finding_in_its_kernel_and_the_exit_status() {
        let caught = |end, stderr| {
            let stdout = String::new();
            let run = of_bug(&Outcome {
                end,
                stdout,
                stderr,
            });
            assert_ne!(run.caught.is_some(), run.error.is_some());
            run.caught
        };
        assert_eq!(
            caught(FOUND, finding_in(OWN)).unwrap(),
            "out-of-bounds, shared"
        );
        assert_eq!(caught(FOUND, finding_in(HARNESS)), None);
        assert_eq!(caught(FOUND, String::new()), None);
        assert_eq!(caught(End::Exit(0), finding_in(OWN)), None);
    }

    #[test]
    fn coverage_leaves_out_the_harness_and_needs_the_runtime() {
        let covered = |processes| {
            let mut summary = Summary {
                processes,
                ..Summary::default()
            };
            let kernels = [OWN, HARNESS].map(|name| (name.to_owned(), KernelCoverage::default()));
            summary.activity.kernels.extend(kernels);
            let mut run = Run::default();
            add_coverage(
                &mut run,
                &format!("noise\n{}", Record::Summary(summary).to_line()),
            );
            run
        };
        assert!(covered(1).kernels.keys().eq([OWN]));
        assert_eq!(covered(1).error, None);
        assert!(covered(0).error.is_some());
    }
}
