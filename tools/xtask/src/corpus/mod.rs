//! Instruments code that others wrote or generated, and has ptxas judge the result.

mod growth;
mod sources;
mod trial;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use crate::folders::{empty_folder, target_folder};
use crate::{cargo, succeed, toolkit};
use sources::Sample;
use trial::Tally;

/// The share of memory instructions that may go unchecked, in percent.
const MAX_UNCHECKED: u64 = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// Take only samples whose name or row holds one of these words
    words: Vec<String>,
    /// Take the whole corpus, and not just a slice
    #[arg(long)]
    all: bool,
    /// Have ptxas check syntax and types only, which is 30 times as fast as making machine code
    #[arg(long)]
    no_code: bool,
    /// Instead, measure time and memory on inputs of 1, 10 and 100 times a size
    #[arg(long, conflicts_with_all = ["all", "no_code"])]
    growth: bool,
    /// Test this gpusafectl instead of building one
    #[arg(long, value_name = "PATH")]
    ctl: Option<PathBuf>,
}

/// The programs under test, and where their output goes.
struct Bench {
    ctl: PathBuf,
    toolkit: PathBuf,
    scratch: PathBuf,
    makes_code: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let ctl = match &arguments.ctl {
        Some(path) => path.clone(),
        None => build(arguments.all || arguments.growth)?,
    };
    let bench = Bench {
        ctl,
        toolkit: toolkit::provide()?,
        scratch: target_folder()?.join("corpus/scratch"),
        makes_code: !arguments.no_code,
    };
    empty_folder(&bench.scratch)?;
    if arguments.growth {
        return growth::measure(&bench);
    }
    let mut samples = sources::gather(arguments.all)?;
    let words = &arguments.words;
    samples.retain(|Sample { group, name, .. }| {
        words.is_empty()
            || words
                .iter()
                .any(|word| group.contains(word) || name.contains(word))
    });
    ensure!(!samples.is_empty(), "no sample has such a name");
    let mut groups = BTreeMap::<&str, Tally>::new();
    let (mut total, mut failed) = (Tally::default(), 0);
    for (sample, outcome) in try_each(&bench, &samples) {
        let Some(tally) = outcome else {
            failed += 1;
            continue;
        };
        total.add(&tally);
        groups.entry(sample.group).or_default().add(&tally);
    }
    println!("| Code | Targets | MB of PTX | Kernels | Memory instructions | Unchecked |");
    println!("|---|---|---|---|---|---|");
    for (group, tally) in groups.iter().chain([(&"All", &total)]) {
        println!("| {group} | {tally} |");
    }
    println!("corpus: {} passed, {failed} failed", samples.len() - failed);
    ensure!(
        failed == 0,
        "what failed is kept in {}",
        bench.scratch.display()
    );
    // The slice is mostly tensor-core kernels, whose share says nothing of the rest.
    let is_whole = arguments.all && words.is_empty();
    ensure!(
        !is_whole || total.unchecked * 100 < total.accesses * MAX_UNCHECKED,
        "{MAX_UNCHECKED}% or more of the memory instructions are unchecked"
    );
    Ok(())
}

/// A debug build also catches overflows, but is too slow for more than the slice.
fn build(optimised: bool) -> Result<PathBuf> {
    let (flags, folder) = if optimised {
        ("build --release", "release")
    } else {
        ("build --workspace", "debug")
    };
    succeed(&mut cargo(flags))?;
    Ok(target_folder()?.join(folder).join("gpusafectl"))
}

/// Tries the samples on all cores, and tells how each fares.
fn try_each<'s>(bench: &Bench, samples: &'s [Sample]) -> Vec<(&'s Sample, Option<Tally>)> {
    let outcome = |sample: &'s Sample| {
        let outcome = trial::run(bench, sample);
        match &outcome {
            Ok(tally) => eprintln!("ok     {}: {tally}", sample.name),
            Err(error) => eprintln!("FAILED {}: {error:#}", sample.name),
        }
        (sample, outcome.ok())
    };
    // The bridge starts them in their order, one at a time.
    samples.iter().par_bridge().map(outcome).collect()
}
