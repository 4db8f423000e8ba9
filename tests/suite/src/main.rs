//! `gpusafe-suite`: builds the CUDA test programs and runs them under gpusafe.

mod judge;
mod runner;
mod sanitizer;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::{self, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpusafe_suite::catalog::{self, Role, Test};
use gpusafe_suite::nvcc::{Build, Nvcc};
use gpusafe_suite::{gpu, parallel};

use crate::runner::{Runner, Verdict};
use crate::sanitizer::Table;

/// Builds the CUDA test programs and runs them under gpusafe.
#[derive(Parser)]
struct Arguments {
    /// Run only tests whose name holds one of these; a final `$` matches the end of the name
    filters: Vec<String>,
    /// Leave out tests whose name holds this
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Run only the first fixed twin of each bug program
    #[arg(long)]
    quick: bool,
    /// Build the programs without PTX, and leave out those that need it and the scripts
    #[arg(long)]
    machine_code: bool,
    /// The tool under test [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    gpusafectl: Option<PathBuf>,
    /// The folder that holds bugs/, legal/, tool/ and frameworks/
    #[arg(long, value_name = "DIR", default_value = "tests")]
    tests: PathBuf,
    /// Where the compiled programs are kept
    #[arg(long, value_name = "DIR", default_value = "target/suite")]
    build_dir: PathBuf,
    /// Compilers or tests to run at once [default: one for each core]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,
    /// Fail a process that takes longer
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    timeout: u64,
    /// Skip the tests that have not started after this long
    #[arg(long, value_name = "SECONDS")]
    budget: Option<u64>,
    /// Keep the output of every process in DIR, in a file for each test
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    /// Print the names of the tests and stop
    #[arg(long, group = "action")]
    list: bool,
    /// Compile the programs and stop; needs no GPU
    #[arg(long, group = "action")]
    build_only: bool,
    /// Run only the correct programs, without gpusafe
    #[arg(long, group = "action")]
    native: bool,
    /// Run only the bugs, also under compute-sanitizer, and write a Markdown table of both to FILE
    #[arg(long, value_name = "FILE", group = "action")]
    sanitizer: Option<PathBuf>,
}

impl Arguments {
    fn selects(&self, test: &Test) -> bool {
        let name = format!("{}$", test.name);
        let matches = |patterns: &[String]| patterns.iter().any(|text| name.contains(text));
        (self.filters.is_empty() || matches(&self.filters))
            && !matches(&self.skip)
            && (self.sanitizer.is_none() || test.is_primary_bug())
            && (!self.native || matches!(test.role, Role::Twin | Role::Legal))
    }

    fn jobs(&self) -> NonZeroUsize {
        self.jobs
            .or_else(|| thread::available_parallelism().ok())
            .unwrap_or(NonZeroUsize::MIN)
    }

    fn runner(&self) -> Result<Runner> {
        let gpusafectl = match &self.gpusafectl {
            Some(path) => path::absolute(path)?,
            None => env::current_exe()?.with_file_name("gpusafectl"),
        };
        ensure!(
            self.native || gpusafectl.is_file(),
            "{} does not exist; see --gpusafectl",
            gpusafectl.display()
        );
        if let Some(logs) = &self.logs {
            fs::create_dir_all(logs).with_context(|| format!("cannot make {}", logs.display()))?;
        }
        Ok(Runner {
            bytecode: path::absolute(self.build_dir.join("bytecode"))?,
            logs: self.logs.clone(),
            gpusafectl,
            library_path: Nvcc::find().and_then(|nvcc| nvcc.library_path()).ok(),
            modules: path::absolute(self.tests.join("frameworks"))?,
            timeout: Duration::from_secs(self.timeout),
            scratch: tempfile::tempdir()?,
        })
    }
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let mut tests = catalog::load(&arguments.tests, &path::absolute(&arguments.build_dir)?)?;
    if arguments.machine_code {
        tests = tests
            .iter()
            .filter_map(Test::as_machine_code)
            .collect::<Result<_>>()?;
    }
    tests.retain(|test| arguments.selects(test));
    if arguments.quick {
        let mut seen = BTreeSet::new();
        tests.retain(|test| test.role != Role::Twin || seen.insert(test.build.sources.clone()));
    }
    // The slow tests start first, so that the others fill the time beside them.
    tests.sort_by_key(|test| {
        (
            test.case.alone.is_some(),
            Reverse(test.case.extra_seconds),
            test.role != Role::Legal,
        )
    });
    ensure!(!tests.is_empty(), "no test matches");

    let success = if arguments.list {
        tests.iter().for_each(|test| println!("{}", test.name));
        true
    } else if arguments.build_only {
        let broken = build(&tests, arguments.jobs())?;
        for (build, error) in &broken {
            eprintln!("{}: {error}", build.output.display());
        }
        broken.is_empty()
    } else if let Err(reason) = gpu::probe() {
        println!("nothing was run: {reason}");
        summarise(&vec![Verdict::Skipped(reason.to_string()); tests.len()])
    } else {
        summarise(&run(&tests, &arguments)?)
    };
    Ok(ExitCode::from(u8::from(!success)))
}

/// Brings the programs of `tests` up to date, and gives the error of each that does not compile.
fn build(tests: &[Test], jobs: NonZeroUsize) -> Result<BTreeMap<&Build, String>> {
    let builds = BTreeSet::from_iter(tests.iter().map(|test| &test.build));
    let stale = Vec::from_iter(builds.into_iter().filter(|build| !build.is_fresh()));
    if stale.is_empty() {
        return Ok(BTreeMap::new());
    }
    let nvcc = Nvcc::find()?;
    println!("compiling {} programs", stale.len());
    let errors = parallel::map(&stale, jobs, |&build| {
        let error = nvcc.build(build).err()?;
        Some((build, format!("{error:#}")))
    });
    Ok(errors.into_iter().flatten().collect())
}

/// Runs `tests`, of which those that must run alone come last.
fn run(tests: &[Test], arguments: &Arguments) -> Result<Vec<Verdict>> {
    let runner = arguments.runner()?;
    let broken = build(tests, arguments.jobs())?;
    let table = arguments.sanitizer.as_deref().map(Table::new).transpose()?;
    let budget = arguments.budget.map_or(Duration::MAX, Duration::from_secs);
    let start = Instant::now();
    let judge = |test: &Test| {
        let began = Instant::now();
        if start.elapsed() > budget {
            return Verdict::Skipped("out of time".to_owned());
        }
        let verdict = match broken.get(&test.build) {
            Some(error) => Ok(Verdict::Failed(error.clone())),
            None if arguments.native => runner.native(test),
            None => runner.protected(test),
        };
        let verdict = verdict.unwrap_or_else(|error| Verdict::Failed(format!("{error:#}")));
        println!("{}", describe(test, &verdict, began.elapsed()));
        if let Some(Err(error)) = table
            .as_ref()
            .map(|table| table.add(test, &verdict, &runner))
        {
            eprintln!("{}: {error:#}", test.name);
        }
        verdict
    };
    let (together, alone) = tests.split_at(tests.partition_point(|test| test.case.alone.is_none()));
    let mut verdicts = parallel::map(together, arguments.jobs(), judge);
    verdicts.extend(alone.iter().map(judge));
    Ok(verdicts)
}

fn describe(test: &Test, verdict: &Verdict, took: Duration) -> String {
    let (word, detail) = match (verdict, &test.case.missed) {
        (Verdict::Passed, None) => ("ok  ", String::new()),
        (Verdict::Passed, Some(why)) => ("ok  ", format!(", a known miss: {why}")),
        (Verdict::Skipped(why), _) => ("skip", format!(": {why}")),
        (Verdict::Failed(text), _) => ("FAIL", format!("\n{text}").replace('\n', "\n     ")),
    };
    format!("{word} {} ({took:.1?}){detail}", test.name)
}

/// Prints the totals, and tells whether nothing failed.
fn summarise(verdicts: &[Verdict]) -> bool {
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for verdict in verdicts {
        match verdict {
            Verdict::Passed => passed += 1,
            Verdict::Failed(_) => failed += 1,
            Verdict::Skipped(_) => skipped += 1,
        }
    }
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    failed == 0
}
