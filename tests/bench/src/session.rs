//! A running benchmark program, and its side of the protocol in `programs/bench.cuh`.
//!
//! Starting CUDA takes far longer than measuring, so programs start together, wait, and are then
//! given the GPU one at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::results::Run;

/// The most that is read of each stream.
const MAX_OUTPUT_BYTES: u64 = 16 << 20;
/// How much of its other output explains a program's failure.
const SHOWN_CHARACTERS: usize = 1000;

/// A program that was started with `--wait`. Dropping it kills what is left of it.
pub struct Session {
    child: Child,
    lines: Receiver<String>,
    stderr: File,
    /// For each step.
    limit: Duration,
    /// Output that is not part of the protocol, such as compute-sanitizer's.
    remarks: String,
    run: Run,
}

impl Session {
    pub fn start(command: &mut Command, limit: Duration) -> Result<Self> {
        let stderr = tempfile::tempfile()?;
        let mut child = command
            .arg("--wait")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.try_clone()?)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let stdout = child.stdout.take().context("no pipe from the program")?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(stdout.take(MAX_OUTPUT_BYTES)).split(b'\n');
            while let Some(Ok(line)) = lines.next()
                && sender
                    .send(String::from_utf8_lossy(&line).into_owned())
                    .is_ok()
            {}
        });
        Ok(Self {
            child,
            lines,
            stderr,
            limit,
            remarks: String::new(),
            run: Run::default(),
        })
    }

    /// Waits until the program has set itself up, and leaves the GPU idle.
    pub fn await_ready(&mut self) {
        self.read_until(Some("ready"));
    }

    /// Lets the program measure, and waits until it leaves the GPU idle again.
    pub fn measure(&mut self) {
        if let Some(stdin) = &mut self.child.stdin {
            // A program that has gone shows as the end of its output.
            let _ = stdin.write_all(b"\n");
        }
        self.read_until(Some("done"));
    }

    /// Lets the program exit.
    pub fn release(&mut self) {
        self.child.stdin = None;
    }

    /// Waits for the exit, and gives what was measured and the program's standard error.
    pub fn finish(mut self) -> Result<(Run, String)> {
        self.release();
        self.read_until(None);
        let status = self.child.wait()?;
        let mut bytes = Vec::new();
        self.stderr.rewind()?;
        (&self.stderr)
            .take(MAX_OUTPUT_BYTES)
            .read_to_end(&mut bytes)?;
        let stderr = String::from_utf8_lossy(&bytes).into_owned();
        let mut run = std::mem::take(&mut self.run);
        if !status.success() || run.error.is_some() {
            let cause = run.error.as_deref().unwrap_or("failed");
            let output = excerpt(&format!("{}{stderr}", self.remarks));
            run.error = Some(format!("{cause} ({status}): {output}"));
        }
        Ok((run, stderr))
    }

    /// Reads up to the line that announces `state`, or with none, to the end.
    fn read_until(&mut self, state: Option<&str>) {
        let start = Instant::now();
        while self.run.error.is_none() {
            match self
                .lines
                .recv_timeout(self.limit.saturating_sub(start.elapsed()))
            {
                Ok(line) if state.is_some() && line.strip_prefix("bench ") == state => return,
                Ok(line) => self.note(&line),
                Err(RecvTimeoutError::Disconnected) => {
                    self.run.error = state.map(|state| format!("ended before it was {state}"));
                    return;
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.run.error = Some(format!("took over {:?}; see --timeout", self.limit));
                    self.kill();
                }
            }
        }
    }

    fn note(&mut self, line: &str) {
        let pair = line
            .strip_prefix("bench ")
            .and_then(|rest| rest.split_once(' '));
        match pair.map(|(name, text)| (name, text, text.parse::<f64>())) {
            Some(("hash", hash, _)) => self.run.hash = Some(hash.to_owned()),
            Some((name, _, Ok(value))) if value.is_finite() => {
                self.run.figures.insert(name.to_owned(), value);
            }
            _ => self.remarks.extend([line, "\n"]),
        }
    }

    /// Ends the program and its descendants. Only until it is reaped is the group's id ours.
    fn kill(&mut self) {
        if let (Ok(None), Ok(group)) = (self.child.try_wait(), self.child.id().try_into()) {
            let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The beginning of a program's output, on one line.
pub fn excerpt(output: &str) -> String {
    let words: Vec<&str> = output.split_whitespace().collect();
    words.join(" ").chars().take(SHOWN_CHARACTERS).collect()
}

/// Starts all `commands`, has each measure while the others are idle, and then lets all exit.
pub fn take_turns(commands: Vec<Command>, limit: Duration) -> Result<Vec<(Run, String)>> {
    let start = |mut command| Session::start(&mut command, limit);
    let mut sessions = commands
        .into_iter()
        .map(start)
        .collect::<Result<Vec<_>>>()?;
    sessions.iter_mut().for_each(Session::await_ready);
    sessions.iter_mut().for_each(Session::measure);
    sessions.iter_mut().for_each(Session::release);
    sessions.into_iter().map(Session::finish).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENT: Duration = Duration::from_secs(600);

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn all_start_before_one_measures_and_none_exits_until_all_have() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let program = |id: u32| {
            let mut command = shell(
                "echo start >>$LOG; echo bench ready; read go; echo measure$ID >>$LOG
                 echo bench ms $ID.5; echo bench hash 0$ID; echo bench done
                 cat; echo exit >>$LOG; echo aside >&2",
            );
            command.env("LOG", log.path()).env("ID", id.to_string());
            command
        };
        let runs = take_turns(vec![program(1), program(2)], PATIENT).unwrap();
        assert_eq!(
            excerpt(&std::fs::read_to_string(&log).unwrap()),
            "start start measure1 measure2 exit exit"
        );
        let (run, stderr) = &runs[1];
        assert_eq!((run.figures["ms"], run.hash.as_deref()), (2.5, Some("02")));
        assert_eq!((&run.error, stderr.as_str()), (&None, "aside\n"));
    }

    #[test]
    fn an_early_end_a_bad_status_and_a_hang_are_errors() {
        let error = |script, limit| {
            let mut runs = take_turns(vec![shell(script)], limit).unwrap();
            runs.remove(0).0.error.unwrap()
        };
        assert_eq!(
            error("echo no GPU", PATIENT),
            "ended before it was ready (exit status: 0): no GPU"
        );
        assert_eq!(
            error(
                "echo bench ready; echo bench done; echo oh >&2; exit 86",
                PATIENT
            ),
            "failed (exit status: 86): oh"
        );
        assert!(error("sleep 600", Duration::ZERO).contains("--timeout"));
    }
}
