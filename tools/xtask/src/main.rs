//! Development tasks of gpusafe.

#[cfg(feature = "bindgen")]
mod bindings;
mod corpus;
mod debian;
mod folders;
mod install;
mod machine_code;
mod package;
mod python;
mod shim;
mod test;
mod toolkit;

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Development tasks of gpusafe
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Regenerate the bindings to NVIDIA's kernel driver and to the shim
    Bindings,
    /// Build the Debian packages and the wheel, into target/dist
    Package(package::Arguments),
    /// Check formatting and lints, and run every test that this machine can
    Test,
    /// Instrument real GPU code from packages, and have ptxas compile the result
    TestCorpus(corpus::Arguments),
    /// Install gpusafe in each way, in scratch folders, and test what that gives
    TestInstall(install::Arguments),
    /// Rewrite the machine code of PyTorch's kernels, and hold the work against nvdisasm
    TestMachineCode(machine_code::Arguments),
    /// Build the kernel shim with DKMS for two Debian kernels, and test it in QEMU
    TestShim(shim::Arguments),
    /// Print the folder of nvcc and ptxas, fetching them if they are missing
    Toolkit,
}

fn main() -> Result<()> {
    let task = Task::parse();
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))?;
    match task {
        #[cfg(feature = "bindgen")]
        Task::Bindings => bindings::run(),
        // bindgen is too slow to build for every task.
        #[cfg(not(feature = "bindgen"))]
        Task::Bindings => succeed(&mut cargo(
            "run --package xtask --features bindgen -- bindings",
        )),
        Task::Package(arguments) => package::run(&arguments).map(|it| println!("{}", it.display())),
        Task::Test => test::run(),
        Task::TestCorpus(arguments) => corpus::run(&arguments),
        Task::TestInstall(arguments) => install::run(&arguments),
        Task::TestMachineCode(arguments) => machine_code::run(&arguments),
        Task::TestShim(arguments) => shim::run(&arguments),
        Task::Toolkit => toolkit::provide().map(|folder| println!("{}", folder.display())),
    }
}

/// Cargo with `arguments`, which are split at blanks.
fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(arguments.split(' '));
    command
}

/// Shows `command` and runs it.
fn succeed(command: &mut Command) -> Result<()> {
    eprintln!("+ {command:?}");
    let status = command
        .status()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// What `command` prints.
fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let status = output.status;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(String::from_utf8(output.stdout)?)
}
