//! Runs compute-sanitizer's memcheck on the bug programs, and tabulates it beside gpusafe.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use gpusafe_suite::catalog::Test;
use gpusafe_suite::nvcc::find_tool;

use crate::runner::{Runner, Verdict};

/// What a checker made of a bug.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// gpusafe gave the expected report, or memcheck gave any.
    Caught,
    /// No report.
    Missed,
    /// The run was skipped, did not finish, or gave another report than expected.
    Unclear,
}

impl Answer {
    /// What the suite's verdict on a bug says of gpusafe.
    pub fn of_gpusafe(test: &Test, verdict: &Verdict) -> Self {
        match (verdict, &test.case.missed) {
            (Verdict::Passed, None) => Self::Caught,
            (Verdict::Passed, Some(_)) => Self::Missed,
            _ => Self::Unclear,
        }
    }

    /// Runs the bug under `sanitizer`.
    pub fn of_memcheck(test: &Test, sanitizer: &Path, runner: &Runner) -> Result<Self> {
        let mut command = Command::new(sanitizer);
        command.args(["--tool", "memcheck", "--print-limit", "1"]);
        command.args(&test.case.sanitizer);
        let run = runner.run(test, command.arg(&test.build.output).args(&test.case.args))?;
        Ok(Self::from_log(&run.stdout))
    }

    fn from_log(log: &str) -> Self {
        match log.split_once("= ERROR SUMMARY: ") {
            Some((_, count)) if count.starts_with("0 ") => Self::Missed,
            Some(_) => Self::Caught,
            None => Self::Unclear,
        }
    }

    fn cell(self) -> &'static str {
        match self {
            Self::Caught => "caught",
            Self::Missed => "**missed**",
            Self::Unclear => "no result",
        }
    }
}

/// A file that is written again after each bug, so that a run which is cut short leaves its rows.
pub struct Table {
    file: PathBuf,
    sanitizer: PathBuf,
    rows: Mutex<Vec<(Test, [Answer; 2])>>,
}

impl Table {
    /// Finds compute-sanitizer.
    pub fn new(file: &Path) -> Result<Self> {
        Ok(Self {
            file: file.to_owned(),
            sanitizer: find_tool("compute-sanitizer").context("cannot find compute-sanitizer")?,
            rows: Mutex::default(),
        })
    }

    /// Runs `test` under memcheck, and adds the answer beside gpusafe's `verdict`.
    pub fn add(&self, test: &Test, verdict: &Verdict, runner: &Runner) -> Result<()> {
        let memcheck = Answer::of_memcheck(test, &self.sanitizer, runner)?;
        let mut rows = self.rows.lock().unwrap_or_else(PoisonError::into_inner);
        rows.push((test.clone(), [Answer::of_gpusafe(test, verdict), memcheck]));
        rows.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        fs::write(&self.file, table(&rows))
            .with_context(|| format!("cannot write {}", self.file.display()))
    }
}

/// A Markdown table of gpusafe's and memcheck's answers, with totals.
fn table(rows: &[(Test, [Answer; 2])]) -> String {
    let mut text = String::from("| Program | Bug | gpusafe | memcheck |\n|---|---|---|---|\n");
    for (test, answers) in rows {
        let name = test.name.trim_start_matches("bugs/");
        let about = test.about.replace('|', "\\|");
        let why = test.case.missed.as_ref();
        let why = why.map(|why| format!(": {why}")).unwrap_or_default();
        let [ours, theirs] = answers.map(Answer::cell);
        let _ = writeln!(text, "| `{name}` | {about} | {ours}{why} | {theirs} |");
    }
    let [ours, theirs] = [0, 1].map(|column| {
        let caught = rows.iter().filter(|row| row.1[column] == Answer::Caught);
        caught.count()
    });
    let all = rows.len();
    let _ = writeln!(text, "| **Caught, of {all}** | | {ours} | {theirs} |");
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_summary_of_zero_errors_is_a_miss() {
        for (log, answer) in [
            ("========= ERROR SUMMARY: 0 errors", Answer::Missed),
            ("========= ERROR SUMMARY: 10 errors", Answer::Caught),
            ("========= COMPUTE-SANITIZER", Answer::Unclear),
        ] {
            assert_eq!(Answer::from_log(log), answer);
        }
    }
}
