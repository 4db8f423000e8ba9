//! `gpusafectl demo`: a kernel with an off-by-one error, and what gpusafe makes of it.

mod driver;

use std::collections::HashSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpusafe_container::Embedded;
use gpusafe_options::Settings;
use gpusafe_report::exit;

use crate::{instrument, print, run};
use driver::Gpu;

const SOURCE: &str = include_str!("scale.cu");
const PTX: &str = include_str!("scale.ptx");
/// Floats in the buffer.
const COUNT: u32 = 1000;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, hide = true)]
    stage: Option<Stage>,
}

/// The parts that load CUDA. Each has a process of its own, since the driver starts threads.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Stage {
    /// Prints why there is no GPU, or nothing.
    Probe,
    /// Is the buggy program.
    Launch,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    match arguments.stage {
        Some(Stage::Probe) => Gpu::open()
            .map(drop)
            .or_else(|reason| print(&reason.to_string())),
        Some(Stage::Launch) => Gpu::open()?.scale(),
        None => present(),
    }
}

fn stage(name: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["demo", "--stage", name]);
    Ok(command)
}

fn present() -> Result<()> {
    let listing: String = (1..)
        .zip(SOURCE.lines())
        .map(|(n, line)| format!("{n:5}  {line}\n"))
        .collect();
    print(&format!(
        "This kernel, scale.cu, gets a buffer of {COUNT} floats and count = {COUNT}. Line 3 should say `<`.\n\n\
         {listing}\n"
    ))?;
    let probe = stage("probe")?.output().context("cannot look for a GPU")?;
    if !probe.stdout.is_empty() {
        return show_checks(&String::from_utf8_lossy(&probe.stdout));
    }
    print("Running it on the GPU under gpusafe:\n\n")?;
    let status = run::protect(stage("launch")?, &Settings::default())?;
    ensure!(
        status.code() == Some(exit::FINDING.into()),
        "the bug went unreported, and the run ended with {status}"
    );
    print(&format!(
        "\nThe bug was caught, and that run exited with {}. For your own program:\n\n    \
         gpusafectl run -- ./app\n",
        exit::FINDING
    ))
}

fn show_checks(no_gpu: &str) -> Result<()> {
    let image = Embedded {
        image: PTX.as_bytes(),
        unit: false,
    };
    let module = instrument::instrument(&image, 1, None)?;
    let kernel = module
        .plan
        .kernels
        .first()
        .context("the demo has no kernel")?;
    let checked = kernel.variants.iter().find(|variant| !variant.proved);
    let entry = checked.map_or(&kernel.name, |variant| &variant.name);
    print(&format!(
        "This is its PTX, with `+` on the lines that gpusafe adds or changes. A failed check branches\n\
         to a cold path, not shown, that reports the access and skips it.\n\n{}\n{}\n{}\n\
         Nothing was run: no GPU was found ({no_gpu}).\n\
         With a GPU, this command launches the kernel and reports the write on line 4.\n",
        marked_body(&module.ptx, entry),
        instrument::table(module.plan.kernels.iter().map(Into::into)),
        instrument::LEGEND,
    ))
}

/// The instructions of `entry` up to its first `ret`, with `+` before those that the original lacks.
fn marked_body(ptx: &str, entry: &str) -> String {
    let original: HashSet<_> = PTX.lines().map(str::trim).collect();
    let header = format!(".entry {entry}(");
    let lines = ptx
        .lines()
        .map(str::trim)
        .skip_while(|line| !line.contains(&header));
    let mut body = String::new();
    for line in lines
        .skip(1)
        .filter(|line| line.ends_with([';', ':']) && !line.starts_with('.'))
    {
        let mark = if original.contains(line) { ' ' } else { '+' };
        body += &format!("  {mark} {line}\n");
        if line == "ret;" {
            break;
        }
    }
    body
}
