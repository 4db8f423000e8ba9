//! `gpusafe-kernels`: runs random kernels on the GPU under gpusafe, and holds findings and memory
//! against the interpreter's oracle. That tests the interpreter as much as the checks.

mod driver;
mod sample;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::Parser;
use gpusafe_report::{Origin, Record};
use gpusafe_suite::process::{self, Outcome};
use gpusafe_suite::{gpu, parallel};

use crate::driver::Driver;
use crate::sample::Sample;

const SKIPPED: u8 = 77;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Starting CUDA costs about as much as compiling this many.
const KERNELS_PER_PROCESS: usize = 4;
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
    /// Processes to run at once [default: one for each core]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,
    /// Be a protected process, which launches the kernels of these seeds
    #[arg(long, hide = true)]
    launch: Vec<u64>,
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    if !arguments.launch.is_empty() {
        let driver = Driver::open()?;
        for sample in arguments.launch.into_iter().filter_map(Sample::draw) {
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
    let gpusafectl = arguments
        .gpusafectl
        .unwrap_or(this.with_file_name("gpusafectl"));
    let samples = Vec::from_iter(
        (arguments.seed..)
            .filter_map(Sample::draw)
            .take(arguments.count),
    );
    let jobs = arguments
        .jobs
        .map_or_else(thread::available_parallelism, Ok)?;
    let batches = Vec::from_iter(samples.chunks(KERNELS_PER_PROCESS));
    let agreeing = parallel::map(&batches, jobs, |batch| -> Result<usize> {
        let mut command = Command::new(&gpusafectl);
        command.args("run --on-error continue --format json --print-limit 100000 --".split(' '));
        command.arg(&this).args(
            batch
                .iter()
                .map(|sample| format!("--launch={}", sample.seed)),
        );
        let run = process::run(&mut command, TIME_LIMIT)?;
        Ok(batch.iter().filter(|sample| judge(sample, &run)).count())
    });
    let agreeing: usize = agreeing.into_iter().sum::<Result<_>>()?;
    let buggy = samples
        .iter()
        .filter(|sample| !sample.lines.is_empty())
        .count();
    println!(
        "{agreeing} of {} kernels agree with the oracle; {buggy} have bugs",
        samples.len()
    );
    Ok(ExitCode::from(u8::from(agreeing != samples.len())))
}

/// Prints how a sample went, and tells whether it agrees with the oracle.
fn judge(sample: &Sample, run: &Outcome) -> bool {
    let Sample {
        name,
        lines,
        setup,
        ptx,
        ..
    } = sample;
    let prefix = format!("{name}: ");
    let Some(memory) = run
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix(&prefix))
    else {
        println!("FAILED {name}: not finished at {}\n{}", run.end, run.stderr);
        return false;
    };
    let found = flagged_lines(&run.stderr, name);
    let agrees = found == *lines && memory == SAME;
    if agrees {
        println!("ok     {name}: {} bad lines", lines.len());
    } else {
        println!(
            "FAILED {name}: flagged lines {found:?} for {lines:?}; {memory}\n{setup:?}\n{ptx}"
        );
    }
    agrees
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
