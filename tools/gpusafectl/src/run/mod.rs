//! `gpusafectl run`: starts a program with the runtime preloaded, and sums up its process tree.

pub mod library;
pub mod preload;
mod supervisor;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::Result;
use gpusafe_options::{OPTIONS_VARIABLE, SWITCH_VARIABLE, Settings};
use gpusafe_report::{Collector, SPOOL_VARIABLE, inherited_spool};

use crate::flags::Flags;
use preload::Preload;
use supervisor::Supervisor;

/// The statuses that shells give a program they cannot start.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(after_help = "\
Each option is also a key of GPUSAFE_OPTIONS, as in on_error=continue:leak_check=1; flags win.
The exit status is 86 after a finding, 87 if --require-checked is not met, else the program's.")]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    let status = protect(command, &arguments.flags.over_environment()?)?;
    if status.code() == Some(NOT_FOUND.into())
        && let Some(advice) = arguments.flags.stray_value(&arguments.command[0])
    {
        crate::print_error(advice);
    }
    if let Some(signal) = status.signal() {
        supervisor::die_by(signal);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code
        .and_then(|code| u8::try_from(code).ok())
        .unwrap_or(u8::MAX))
}

/// Runs `command` under gpusafe, prints the summary, and gives the status of the run.
pub fn protect(mut command: Command, settings: &Settings) -> Result<ExitStatus> {
    let exited = |code: u8| ExitStatus::from_raw(i32::from(code) << 8);
    let mut options = settings.options()?;
    options.report.spool = inherited_spool();
    let preload = Preload::find()?;
    let collector = Collector::new(options.report)?;
    command
        .env(preload::VARIABLE, preload.value())
        .envs(preload.nvtx())
        .env(SWITCH_VARIABLE, "1")
        .env(OPTIONS_VARIABLE, settings.encode())
        .env(SPOOL_VARIABLE, collector.spool());

    let mut supervisor = Supervisor::new()?;
    let child = match supervisor.spawn(&mut command) {
        Ok(child) => child,
        Err(error) => {
            let program = Path::new(command.get_program()).display();
            crate::print_error(format_args!("cannot run {program}: {error}"));
            let missing = error.kind() == ErrorKind::NotFound;
            return Ok(exited(if missing { NOT_FOUND } else { NOT_EXECUTABLE }));
        }
    };
    let status = supervisor.wait(child)?;
    if status.signal().is_none() {
        supervisor.wait_for_orphans(&collector)?;
    }
    Ok(collector.finish().map_or(status, exited))
}
