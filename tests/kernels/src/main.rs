//! `gpusafe-kernels`: runs random kernels on the GPU under gpusafe, and holds findings and memory
//! against the interpreter's oracle. That tests the interpreter as much as the checks.

mod driver;
mod sample;

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpusafe_report::{Origin, Record};
use gpusafe_suite::{gpu, process};

use crate::driver::Driver;
use crate::sample::Sample;

const SKIPPED: u8 = 77;
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// What the protected process prints for a kernel that left the right memory.
const SAME: &str = "same memory";

/// Runs random kernels on the GPU under gpusafe, and compares them with an oracle.
#[derive(Parser)]
struct Arguments {
    /// The tool under test [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    gpusafectl: Option<PathBuf>,
    /// How many kernels to run
    #[arg(long, default_value_t = 24)]
    count: usize,
    /// The seed of the first kernel
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Be the protected process
    #[arg(long, hide = true)]
    launch: bool,
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let samples = (arguments.seed..)
        .filter_map(Sample::draw)
        .take(arguments.count);
    if arguments.launch {
        let driver = Driver::open()?;
        for sample in samples {
            let difference = launch(&driver, &sample).with_context(|| sample.name.clone())?;
            println!("{}: {}", sample.name, difference.as_deref().unwrap_or(SAME));
        }
        return Ok(ExitCode::SUCCESS);
    }
    if let Err(reason) = gpu::probe() {
        println!("{reason}");
        return Ok(ExitCode::from(SKIPPED));
    }

    let this = env::current_exe()?;
    let mut command = Command::new(
        arguments
            .gpusafectl
            .unwrap_or(this.with_file_name("gpusafectl")),
    );
    command.args("run --on-error continue --format json --print-limit 100000 --".split(' '));
    command.arg(this).arg("--launch");
    command.args([
        format!("--seed={}", arguments.seed),
        format!("--count={}", arguments.count),
    ]);
    let run = process::run(&mut command, TIME_LIMIT)?;

    let (mut wrong, mut buggy) = (0, 0);
    for sample in samples {
        let found = flagged_lines(&run.stderr, &sample.name);
        let prefix = format!("{}: ", sample.name);
        let memory = run
            .stdout
            .lines()
            .find_map(|line| line.strip_prefix(&prefix));
        let memory = memory.with_context(|| {
            format!(
                "{} did not finish ({}):\n{}{}",
                sample.name, run.end, sample.ptx, run.stderr
            )
        })?;
        buggy += usize::from(!sample.lines.is_empty());
        if found != sample.lines || memory != SAME {
            wrong += 1;
            println!(
                "{prefix}flagged lines {found:?} for {:?}; {memory}\n{:?}\n{}",
                sample.lines, sample.setup, sample.ptx
            );
        }
    }
    ensure!(
        wrong == 0,
        "{wrong} of {} kernels differ from the oracle",
        arguments.count
    );
    println!(
        "{} kernels, {buggy} of them with bugs, agree with the oracle",
        arguments.count
    );
    Ok(ExitCode::SUCCESS)
}

/// The source lines of the findings in `kernel`.
fn flagged_lines(json: &str, kernel: &str) -> BTreeSet<u32> {
    let file = format!("{kernel}.cu");
    let places = json
        .lines()
        .filter_map(|line| match serde_json::from_str(line).ok()? {
            Record::Finding(finding) => match finding.origin {
                Origin::Kernel(site) => site.lines.into_iter().next(),
                _ => None,
            },
            _ => None,
        });
    places
        .filter(|place| place.file == file)
        .map(|place| place.line)
        .collect()
}

/// Runs a sample, and tells how its memory differs from the oracle's.
fn launch(driver: &Driver, sample: &Sample) -> Result<Option<String>> {
    let mut bases = [0; 5];
    for (base, object) in bases.iter_mut().zip(&sample.objects) {
        *base = driver.alloc(&object.before)?;
    }
    let (call, table) = sample.setup.call(&sample.name, bases);
    driver.write(bases[Sample::TABLE], &table)?;
    for (&base, _) in bases
        .iter()
        .zip(&sample.objects)
        .filter(|(_, object)| object.freed)
    {
        driver.free(base)?;
    }
    driver.launch(&sample.ptx, &call)?;

    let mut difference = None;
    for (index, (base, object)) in bases
        .into_iter()
        .zip(&sample.objects)
        .enumerate()
        .filter(|(_, (_, object))| !object.freed)
    {
        let found = driver.read(base, object.after.len())?;
        driver.free(base)?;
        let wrong = found
            .iter()
            .zip(&object.after)
            .position(|(found, wanted)| found != wanted);
        if let Some(at) = wrong.filter(|_| index != Sample::TABLE) {
            difference = Some(format!(
                "byte {at} of object {index} is {:#x}, not {:#x}",
                found[at], object.after[at]
            ));
        }
    }
    Ok(difference)
}
