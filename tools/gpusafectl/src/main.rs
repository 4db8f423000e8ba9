//! The command line of gpusafe.

mod flags;
mod run;

use std::process::ExitCode;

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
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(arguments) => run::main(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        print_error(format_args!("{error:#}"));
        exit::USAGE.into()
    })
}

fn print_error(message: impl std::fmt::Display) {
    eprintln!("gpusafectl: {}", escape(&message.to_string()));
}
