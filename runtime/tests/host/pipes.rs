//! Programs whose output goes to a pipe that nobody reads any more.

use std::io::{self, PipeWriter};
use std::os::unix::process::ExitStatusExt;

use super::*;

fn broken_pipe() -> PipeWriter {
    io::pipe().unwrap().1
}

#[test]
fn nothing_that_the_runtime_writes_kills_the_program() {
    for (options, scenario, status) in [
        ("", "nothing", 3),
        ("verbose", "late-destroy", 3),
        ("log-file=/dev/stdout", "nothing", 3),
        ("leak-chek=1", "nothing", 2),
        ("", "double", 86),
        ("on-error=continue", "double", 86),
    ] {
        let mut program = program(scenario);
        preload(&mut program, "1", options).env("GPUSAFE_TRANSCRIPT", "/dev/stderr");
        let ended = program.stdout(broken_pipe()).stderr(broken_pipe()).status();
        assert_eq!(ended.unwrap().code(), Some(status), "{options} {scenario}");
    }
}

#[test]
fn a_blocked_sigpipe_stays_blocked_and_as_pending_as_it_was() {
    for (whom, pending) in [("nobody", 0), ("thread", 1), ("process", 1)] {
        let mut program = program(&format!("sigpipes {whom}"));
        let run = preloaded(program.stderr(broken_pipe()), "1", "on-error=continue");
        assert_eq!(run.out, format!("{pending} 1\n"), "{whom}");
    }
}

#[test]
fn the_programs_own_write_still_kills_it() {
    let mut program = program("own-sigpipe");
    preload(&mut program, "1", "on-error=continue").stderr(broken_pipe());
    assert_eq!(program.status().unwrap().signal(), Some(libc::SIGPIPE));
}
