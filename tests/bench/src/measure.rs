//! Runs the parts of the benchmark on the GPU.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpusafe_suite::{parallel, process};
use tempfile::TempDir;

use crate::catalog::{Column, Experiment, Part};
use crate::programs::Programs;
use crate::results::{Run, Trial};
use crate::session::{Session, take_turns};
use crate::verdict;

/// Timed passes where one pass can take a good part of a second.
const SLOW_REPEATS: u32 = 1;
/// Starts with a warm cache, of which the quickest counts.
const WARM_STARTS: usize = 3;

/// An experiment in one column.
type Job<'a> = (&'a Experiment, Column);

/// What all parts of one run of the benchmark share.
pub struct Bench {
    pub programs: Programs,
    pub gpusafectl: PathBuf,
    pub sanitizer: PathBuf,
    /// Holds the caches of gpusafe and of the driver, which start empty.
    pub cache: TempDir,
    /// Processes that may be alive at once.
    pub jobs: NonZeroUsize,
    pub repeats: u32,
    pub timeout: Duration,
}

impl Bench {
    pub fn run(
        &self,
        part: Part,
        experiments: &[Experiment],
        columns: &[Column],
    ) -> Result<Vec<Trial>> {
        let jobs: Vec<Job> = experiments
            .iter()
            .flat_map(|experiment| columns.iter().map(move |&column| (experiment, column)))
            .collect();
        let mut runs = match part {
            Part::Bugs => self.find_bugs(&jobs),
            Part::Startup => self.time_starts(&jobs),
            // The driver tells only how much of the whole device is in use.
            Part::Memory => self.in_waves(&jobs, 1, self.repeats),
            Part::Heap => self.in_waves(&jobs, self.jobs.get(), self.repeats.min(3)),
            _ => self.in_waves(&jobs, self.jobs.get(), self.repeats),
        }?
        .into_iter();
        let trials = experiments.iter().map(|experiment| Trial {
            experiment: experiment.clone(),
            runs: columns.iter().copied().zip(&mut runs).collect(),
        });
        Ok(trials.collect())
    }

    fn in_waves(&self, jobs: &[Job], width: usize, repeats: u32) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for wave in jobs.chunks(width) {
            let commands = wave.iter().map(|&job| {
                let repeats = if job.1.is_sanitizer() {
                    SLOW_REPEATS
                } else {
                    repeats
                };
                self.command(job, repeats, self.cache.path())
            });
            let ends = take_turns(commands.collect(), self.timeout)?;
            runs.extend(wave.iter().zip(ends).map(|(job, end)| conclude(job.1, end)));
        }
        Ok(runs)
    }

    fn find_bugs(&self, jobs: &[Job]) -> Result<Vec<Run>> {
        let find = |&job: &Job| {
            let mut command = self.command(job, 1, self.cache.path());
            Ok(verdict::of_bug(&process::run(
                command.arg("--bug"),
                self.timeout,
            )?))
        };
        parallel::map(jobs, self.jobs, find).into_iter().collect()
    }

    /// Starts each job once with an empty cache, then in rounds with the cache that this left.
    fn time_starts(&self, jobs: &[Job]) -> Result<Vec<Run>> {
        let Some(&(first, _)) = jobs.first() else {
            return Ok(Vec::new());
        };
        // With no client the driver may shut the GPU down, and waking it would drown the rest.
        let mut idle = self.command((first, Column::Native), 1, self.cache.path());
        let mut idle = Session::start(&mut idle, self.timeout)?;
        idle.await_ready();

        let mut starts = Vec::new();
        for &job in jobs {
            let cache = TempDir::new_in(&self.cache)?;
            let (mut run, cold) = self.time_start(job, cache.path())?;
            run.figures = BTreeMap::from([("cold_ms".to_owned(), cold)]);
            starts.push((job, cache, run));
        }
        for _ in 0..WARM_STARTS {
            for (job, cache, run) in starts.iter_mut().filter(|start| start.2.error.is_none()) {
                let (again, warm) = self.time_start(*job, cache.path())?;
                let quickest = run.figures.entry("warm_ms".to_owned()).or_insert(warm);
                *quickest = quickest.min(warm);
                run.error = again.error;
            }
        }
        idle.finish()?;
        Ok(starts.into_iter().map(|(_, _, run)| run).collect())
    }

    /// Milliseconds from before the process exists to the end of its first pass.
    fn time_start(&self, job: Job, cache: &Path) -> Result<(Run, f64)> {
        let start = Instant::now();
        let mut session = Session::start(&mut self.command(job, 1, cache), self.timeout)?;
        session.await_ready();
        let ms = start.elapsed().as_secs_f64() * 1e3;
        session.measure();
        Ok((conclude(job.1, session.finish()?), ms))
    }

    /// gpusafe runs with its default options, but for the form of its output.
    fn command(&self, (experiment, column): Job, repeats: u32, cache: &Path) -> Command {
        let executable = self.programs.build_of(&experiment.program, column).output;
        let mut command;
        if column.is_gpusafe() {
            command = Command::new(&self.gpusafectl);
            command.args(["run", "--stats", "--format", "json"]);
            if column == Column::Guard {
                command.args(["--mode", "guard"]);
            }
            command.arg("--").arg(executable);
        } else if column.is_sanitizer() {
            command = Command::new(&self.sanitizer);
            command
                .args(["--tool", "memcheck", "--error-exitcode", "1"])
                .arg(executable);
        } else {
            command = Command::new(executable);
        }
        command
            .args(["--count", &experiment.count.to_string()])
            .args(experiment.is_tagged.then_some("--tagged"))
            .args(["--repeats", &repeats.to_string()])
            .env("XDG_CACHE_HOME", cache)
            .env("CUDA_CACHE_PATH", cache.join("driver"))
            .env_remove("GPUSAFE")
            .env_remove("GPUSAFE_OPTIONS");
        command
    }
}

fn conclude(column: Column, (mut run, stderr): (Run, String)) -> Run {
    if column.is_gpusafe() {
        verdict::add_coverage(&mut run, &stderr);
    }
    run
}

/// The GPU's name and its driver's version.
pub fn machine(limit: Duration) -> String {
    let mut command = Command::new("nvidia-smi");
    command.args(["--query-gpu=name,driver_version", "--format=csv,noheader"]);
    let stdout = process::run(&mut command, limit)
        .map(|outcome| outcome.stdout)
        .unwrap_or_default();
    match stdout.lines().next().and_then(|line| line.split_once(", ")) {
        Some((gpu, driver)) => format!("{gpu}, driver {driver}"),
        None => "a GPU that nvidia-smi did not name".to_owned(),
    }
}
