//! `gpusafe-bench`: measures what gpusafe costs, beside compute-sanitizer.

mod catalog;
mod chart;
mod measure;
mod programs;
mod results;
mod session;
mod table;
mod verdict;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Parser, ValueEnum, value_parser};
use gpusafe_suite::{gpu, nvcc};

use crate::catalog::{Column, Experiment, PROGRAMS, Part};
use crate::measure::Bench;
use crate::programs::Programs;
use crate::results::Results;

/// Each waiting program holds up to about 1 GiB of GPU memory.
const MAX_JOBS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// Measures what gpusafe costs, and writes benchmark.json, benchmark.md and benchmark.svg.
///
/// Exits 1 if a run fails, an output differs from the native one, or a planted bug is missed.
#[derive(Parser)]
struct Arguments {
    /// Ways to run the programs; native is always among them [default: all]
    #[arg(long, value_delimiter = ',')]
    columns: Vec<Column>,
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    parts: Vec<Part>,
    /// Programs for the parts `kernels` and `bugs` [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(PROGRAMS.map(|p| p.0)))]
    programs: Vec<String>,
    /// Timed passes over each program's kernels, of which the median counts
    #[arg(long, default_value_t = 11, value_parser = value_parser!(u32).range(1..=10_000))]
    repeats: u32,
    /// Allocate-free pairs over which memory growth is measured
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(..=1_000_000_000))]
    pairs: u64,
    /// Compilers or programs alive at once; only one is timed at a time [default: one for each core, at most 16]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,
    /// Fail a program whose set-up or measurement takes longer
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// The tool under test [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    gpusafectl: Option<PathBuf>,
    /// The programs' sources
    #[arg(long, value_name = "DIR", default_value = "tests/bench/programs")]
    sources: PathBuf,
    /// Where the compiled programs are kept
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    build_dir: PathBuf,
    /// Where the results go
    #[arg(long, value_name = "DIR", default_value = "target/bench/results")]
    out: PathBuf,
    /// Compile the programs and stop; needs no GPU
    #[arg(long, group = "action")]
    build_only: bool,
    /// Measure nothing, and write out these earlier results; a later file's parts replace an earlier one's
    #[arg(long, value_name = "JSON", num_args = 1.., group = "action")]
    render: Vec<PathBuf>,
}

/// One part, as the command line has narrowed it.
struct Step {
    part: Part,
    experiments: Vec<Experiment>,
    columns: Vec<Column>,
}

impl Arguments {
    fn steps(&self) -> Vec<Step> {
        let programs = chosen(&self.programs, &PROGRAMS.map(|(name, _)| name.to_owned()));
        let columns = chosen(&self.columns, Column::value_variants());
        let steps = chosen(&self.parts, Part::value_variants())
            .into_iter()
            .map(|part| Step {
                part,
                experiments: part.experiments(&programs, self.pairs),
                columns: part.columns(&columns),
            });
        steps.filter(|step| !step.columns.is_empty()).collect()
    }

    fn jobs(&self) -> NonZeroUsize {
        let cores = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        self.jobs.unwrap_or(cores.min(MAX_JOBS))
    }

    fn programs(&self) -> Result<Programs> {
        ensure!(
            self.sources.is_dir(),
            "{} is not a folder; see --sources",
            self.sources.display()
        );
        Ok(Programs {
            sources: self.sources.clone(),
            executables: path::absolute(&self.build_dir)?,
        })
    }

    fn bench(&self, steps: &[Step]) -> Result<Bench> {
        gpu::probe().context("cannot measure here; --build-only and --render need no GPU")?;
        let needs = |tool: fn(Column) -> bool| {
            steps
                .iter()
                .any(|step| step.columns.iter().copied().any(tool))
        };
        let gpusafectl = match &self.gpusafectl {
            Some(path) => path::absolute(path)?,
            None => env::current_exe()?.with_file_name("gpusafectl"),
        };
        ensure!(
            gpusafectl.is_file() || !needs(Column::is_gpusafe),
            "{} does not exist; see --gpusafectl",
            gpusafectl.display()
        );
        let sanitizer = nvcc::find_tool("compute-sanitizer");
        ensure!(
            sanitizer.is_some() || !needs(Column::is_sanitizer),
            "cannot find compute-sanitizer: put it on PATH, or pass --columns guard,full"
        );
        Ok(Bench {
            programs: self.programs()?,
            gpusafectl,
            sanitizer: sanitizer.unwrap_or_default(),
            cache: tempfile::tempdir()?,
            jobs: self.jobs(),
            repeats: self.repeats,
            timeout: Duration::from_secs(self.timeout.into()),
        })
    }
}

/// Those of `all` that were `named`, or all of them if none was.
fn chosen<T: Clone + PartialEq>(named: &[T], all: &[T]) -> Vec<T> {
    let wanted = |item: &&T| named.is_empty() || named.contains(item);
    all.iter().filter(wanted).cloned().collect()
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let steps = arguments.steps();
    ensure!(!steps.is_empty(), "the part `bugs` needs the column `full`");
    if arguments.build_only {
        build(&arguments, &steps)?;
        return Ok(ExitCode::SUCCESS);
    }
    let results = if arguments.render.is_empty() {
        measure(&arguments, &steps)?
    } else {
        load(&arguments.render)?
    };
    save(&results, &arguments.out)?;
    print!("{}", table::page(&results));
    Ok(ExitCode::from(u8::from(!results.problems().is_empty())))
}

fn build(arguments: &Arguments, steps: &[Step]) -> Result<()> {
    let programs = arguments.programs()?;
    let mut builds = BTreeSet::new();
    for step in steps {
        for experiment in &step.experiments {
            builds.extend(
                step.columns
                    .iter()
                    .map(|&column| programs.build_of(&experiment.program, column)),
            );
        }
    }
    programs::refresh(builds, arguments.jobs())
}

fn measure(arguments: &Arguments, steps: &[Step]) -> Result<Results> {
    let bench = arguments.bench(steps)?;
    build(arguments, steps)?;
    let mut results = Results {
        machine: measure::machine(bench.timeout),
        ..Results::default()
    };
    for step in steps {
        // An interrupted run keeps the parts that it finished.
        save(&results, &arguments.out)?;
        let start = Instant::now();
        let trials = bench.run(step.part, &step.experiments, &step.columns)?;
        eprintln!("{:?} took {:.1?}", step.part, start.elapsed());
        results.parts.insert(step.part, trials);
    }
    Ok(results)
}

fn load(files: &[PathBuf]) -> Result<Results> {
    let mut results = Results::default();
    for file in files {
        let mut add = || results.merge(serde_json::from_slice(&fs::read(file)?)?);
        add().with_context(|| format!("cannot use {}", file.display()))?;
    }
    Ok(results)
}

fn save(results: &Results, folder: &Path) -> Result<()> {
    let write = || -> Result<()> {
        fs::create_dir_all(folder)?;
        let file = |extension| folder.join("benchmark").with_extension(extension);
        fs::write(file("json"), serde_json::to_string_pretty(results)? + "\n")?;
        fs::write(file("md"), table::page(results))?;
        match chart::svg(results.trials(Part::Kernels)) {
            Some(chart) => fs::write(file("svg"), chart)?,
            // An older chart would pass for one of these results.
            None if file("svg").exists() => fs::remove_file(file("svg"))?,
            None => {}
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write the results to {}", folder.display()))
}
