//! Rewrites the kernels in programs and libraries, and holds the work against nvdisasm.

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpusafe_container::{self as container, Cubin, Kind};
use gpusafe_machine_code_tests::survey::Survey;
use gpusafe_report::{closed_kernel, closed_library};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Rewrites the kernels in programs and libraries, and holds the work against nvdisasm.
#[derive(Parser)]
struct Arguments {
    /// Cubins, fatbins, programs or libraries
    files: Vec<PathBuf>,
    /// Take the code that these GPUs would run
    #[arg(
        long,
        value_name = "N,...",
        value_delimiter = ',',
        default_value = "90"
    )]
    sm: Vec<u32>,
    /// The share of the kernels to take
    #[arg(long, default_value_t = 1.0)]
    share: f64,
    /// The share of those whose whole cubin nvdisasm reads, which takes half a second each
    #[arg(long, default_value_t = 0.02)]
    as_files: f64,
    /// Picks the kernels
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Add the checks for unwritten memory too
    #[arg(long)]
    uninitialised: bool,
}

fn survey(arguments: &Arguments, sm: u32) -> Result<Survey> {
    let (mut survey, mut random) = (Survey::default(), StdRng::seed_from_u64(arguments.seed));
    survey.options.uninitialised = arguments.uninitialised;
    for path in &arguments.files {
        ensure!(
            closed_library(path).is_none(),
            "{} is NVIDIA's closed code",
            path.display()
        );
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        // SAFETY: nothing changes the file meanwhile.
        let bytes = unsafe { memmap2::Mmap::map(&file) }?;
        for embedded in container::embedded(&bytes)?
            .iter()
            .filter(|embedded| !embedded.unit)
        {
            let code = container::choose(embedded.image, sm)
                .ok()
                .filter(|code| code.kind == Kind::Cubin);
            if let Some(code) = code
                .filter(|code| Cubin::parse(&code.bytes).is_ok_and(|cubin| cubin.target().sm == sm))
            {
                survey.add(&code.bytes, |name| {
                    let is_taken =
                        closed_kernel(name).is_none() && random.random_bool(arguments.share);
                    is_taken.then(|| random.random_bool(arguments.as_files))
                })?;
            }
        }
    }
    survey.finish(sm)?;
    Ok(survey)
}

fn main() -> Result<ExitCode> {
    let (arguments, mut failed) = (Arguments::parse(), false);
    for &sm in &arguments.sm {
        let survey = survey(&arguments, sm)?;
        println!("sm_{sm}: {survey}");
        failed |= survey.rewritten == 0 || !survey.complaints.is_empty();
    }
    Ok(ExitCode::from(u8::from(failed)))
}
