//! Takes one sample through `gpusafectl instrument` and ptxas.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::sources::Sample;
use crate::output;

/// The instructions that may go unchecked.
const KNOWN_GAPS: [&str; 2] = [".async.bulk.tensor.", "tcgen05."];

/// What some samples hold.
#[derive(Default)]
pub struct Tally {
    /// Each as its number and its suffix.
    targets: BTreeSet<(u32, String)>,
    bytes: u64,
    kernels: u64,
    pub accesses: u64,
    pub unchecked: u64,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.targets.extend(other.targets.iter().cloned());
        self.bytes += other.bytes;
        self.kernels += other.kernels;
        self.accesses += other.accesses;
        self.unchecked += other.unchecked;
    }

    /// Adds up what `gpusafectl instrument` printed about one module.
    fn read(report: &str) -> Result<Self> {
        let size = report
            .split_once(" bytes of PTX")
            .and_then(|(before, _)| before.rsplit(' ').next());
        let mut tally = Self {
            bytes: size.context("the report gives no size")?.parse()?,
            ..Self::default()
        };
        for line in report.lines() {
            let cells: Vec<u64> = line
                .split_whitespace()
                .map_while(|cell| cell.parse().ok())
                .collect();
            if let [checked, hoisted, safe, unchecked, _] = cells[..] {
                ensure!(
                    !line.contains("(no checks:"),
                    "a kernel was left out: {line}"
                );
                tally.kernels += 1;
                tally.accesses += checked + hoisted + safe + unchecked;
                tally.unchecked += unchecked;
            }
        }
        Ok(tally)
    }
}

impl Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            targets,
            bytes,
            kernels,
            accesses,
            unchecked,
        } = self;
        let targets: Vec<_> = targets
            .iter()
            .map(|(sm, suffix)| format!("{sm}{suffix}"))
            .collect();
        let (megabytes, share) = (
            *bytes as f64 / 1e6,
            100.0 * *unchecked as f64 / *accesses as f64,
        );
        write!(
            out,
            "{} | {megabytes:.1} | {kernels} | {accesses} | {unchecked} ({share:.2}%)",
            targets.join(", ")
        )
    }
}

/// Fails if the sample cannot be instrumented, or if ptxas objects to the result.
pub(super) fn run(bench: &Bench, sample: &Sample) -> Result<Tally> {
    let image = sample.image(bench)?;
    let checked = bench.scratch.join(format!("{}.checked.ptx", sample.name));
    let mut tally = Tally::default();
    // The two differ only in their cold paths, so machine code for the default will do.
    for (on_error, makes_code) in [("continue", false), ("stop", bench.makes_code)] {
        let mut instrument = Command::new(&bench.ctl);
        instrument
            .arg("instrument")
            .arg(&image)
            .arg("-o")
            .arg(&checked);
        instrument.args(["--on-error", on_error]);
        tally = Tally::read(&output(&mut instrument)?)?;

        let text = fs::read_to_string(&checked)?;
        let has_gap = KNOWN_GAPS.iter().any(|gap| text.contains(gap));
        ensure!(
            has_gap || tally.unchecked == 0,
            "{} memory instructions are unchecked",
            tally.unchecked
        );
        let target = text
            .split_once(".target sm_")
            .and_then(|(_, rest)| rest.split([',', ' ', '\n']).next());
        let target = target.context("the output has no target")?;
        let number = target.trim_end_matches(char::is_alphabetic);
        tally
            .targets
            .insert((number.parse()?, target[number.len()..].to_owned()));

        let mut ptxas = Command::new(bench.toolkit.join("ptxas"));
        ptxas.arg(format!(
            "-arch={}_{target}",
            if makes_code { "sm" } else { "compute" }
        ));
        let verdict = ptxas.args(["-o", "/dev/null"]).arg(&checked).output()?;
        let log =
            String::from_utf8_lossy(&verdict.stderr) + String::from_utf8_lossy(&verdict.stdout);
        ensure!(
            verdict.status.success(),
            "ptxas refuses the checks for --on-error {on_error}:\n{log}"
        );
        ensure!(
            !log.contains("are serialized"),
            "the checks stall the tensor cores:\n{log}"
        );
    }
    fs::remove_file(checked)?;
    Ok(tally)
}

#[test]
fn a_report_is_added_up() {
    let report = "module 2: 2 kernels in 1234 bytes of PTX, written to 7.ptx
   checked   hoisted      safe unchecked  provable  kernel
         1         2         3         4         3  first(int)
        10         0         0         1         9  second
";
    let tally = Tally::read(report).unwrap();
    assert_eq!(
        [tally.bytes, tally.kernels, tally.accesses, tally.unchecked],
        [1234, 2, 21, 5]
    );
    assert!(Tally::read(&report.replace("second", "second (no checks: why)")).is_err());
}
