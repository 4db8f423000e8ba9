//! The command line of gpusafe.

mod closed;
mod demo;
mod flags;
mod instrument;
mod manual;
mod opt_in;
mod run;
mod server;
mod xid;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use gpusafe_report::{escape, exit};

/// Memory safety for CUDA programs, with no recompiling
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program, and all that it starts, under gpusafe
    Run(run::Arguments),
    /// Add the checks to a file's kernels and count them; needs no GPU
    Instrument(instrument::Arguments),
    /// Catch the bug in a built-in kernel; with no GPU, show its checks
    Demo(demo::Arguments),
    /// Show the GPUs, the daemon, the protected processes and the latest events
    Status(server::Arguments),
    /// List the findings and Xids that the daemon has logged
    Events(server::events::Arguments),
    /// Say what is wrong with this machine's set-up, and how to fix it
    Doctor(server::Arguments),
    /// Explain the GPU exceptions (Xids) in a kernel log; needs no GPU
    Xid(xid::Arguments),
    /// Make GPUSAFE=1 work in every shell and job of this machine, or undo that
    OptIn(opt_in::Arguments),
    /// Print a script that completes gpusafectl's arguments in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: std::path::PathBuf },
}

fn main() -> ExitCode {
    // `run` passes on the statuses of programs, of which 1 is the most common.
    let (outcome, failure) = match Cli::parse().command {
        Command::Run(arguments) => (run::main(&arguments), exit::USAGE),
        Command::Instrument(arguments) => (instrument::main(&arguments).map(|()| 0), 1),
        Command::Demo(arguments) => (demo::main(&arguments).map(|()| 0), 1),
        Command::Status(arguments) => (server::status::main(&arguments).map(|()| 0), 1),
        Command::Events(arguments) => (server::events::main(&arguments).map(|()| 0), 1),
        Command::Doctor(arguments) => (server::doctor::main(&arguments), 1),
        Command::Xid(arguments) => (xid::main(&arguments).map(|()| 0), 1),
        Command::OptIn(arguments) => (opt_in::main(&arguments).map(|()| 0), 1),
        Command::Completions { shell } => (manual::completions(shell).map(|()| 0), 1),
        Command::ManPages { folder } => (manual::pages(&folder).map(|()| 0), 1),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        print_error(format_args!("{error:#}"));
        failure
    }))
}

/// Writes to standard output. A reader that has seen enough, like `head`, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = io::stdout();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

fn print_error(message: impl std::fmt::Display) {
    remark(&format!("gpusafectl: {}\n", escape(&message.to_string())));
}

/// Writes to standard error. If that fails, `eprintln!` would panic and so change the exit status.
fn remark(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
