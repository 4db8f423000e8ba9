//! Standing between a program and whoever started it, without either noticing.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use gpusafe_report::{Collector, counted};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

/// Signals that ask a run to end.
const ENDING: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
const ALSO_FORWARDED: [Signal; 7] = [
    SIGABRT, SIGALRM, SIGPWR, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU,
];
/// A terminal sends these to the program too.
const FROM_TERMINAL: [Signal; 3] = [SIGINT, SIGQUIT, SIGWINCH];
/// How long a process that outlives the program has for its first CUDA call.
const GRACE: Duration = Duration::from_secs(2);
const ORPHAN_POLL_MS: u8 = 100;

/// Whether this process was started with SIGPIPE ignored, as systemd starts its services.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main` and resets it in children, so only a constructor can tell.
#[used]
// SAFETY: the section holds functions for the loader to call, and this one needs nothing set up.
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed, and Rust is about to do the same.
        let inherited = unsafe { signal(SIGPIPE, SigHandler::SigIgn) };
        SIGPIPE_WAS_IGNORED.store(matches!(inherited, Ok(SigHandler::SigIgn)), Relaxed);
    }
    note
};

/// Receives this process's signals in line, and adopts the orphans of its descendants.
pub struct Supervisor {
    signals: SignalFd,
    inherited_mask: SigSet,
    inherited_sigchld: SigHandler,
    asked_to_end: bool,
}

impl Supervisor {
    /// Must be called while the process has one thread.
    pub fn new() -> Result<Self> {
        let handled: SigSet = ENDING
            .into_iter()
            .chain(ALSO_FORWARDED)
            .chain([SIGCHLD])
            .collect();
        prctl::set_child_subreaper(true)?;
        Ok(Self {
            inherited_mask: handled.thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            // SAFETY: no handler is installed. Were the signal ignored, children would leave no status.
            inherited_sigchld: unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?,
            signals: SignalFd::with_flags(
                &handled,
                SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
            )?,
            asked_to_end: false,
        })
    }

    /// Starts `command` with the signal state that this process was started with.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Pid> {
        let (mask, sigchld) = (self.inherited_mask, self.inherited_sigchld);
        let restore = move || {
            // SAFETY: what survives an `exec` is the default or to ignore, never a handler.
            unsafe { signal(SIGCHLD, sigchld) }?;
            if SIGPIPE_WAS_IGNORED.load(Relaxed) {
                // SAFETY: no handler is installed.
                unsafe { signal(SIGPIPE, SigHandler::SigIgn) }?;
            }
            mask.thread_set_mask()?;
            // SIGKILL cannot be forwarded, so the kernel does it.
            Ok(prctl::set_pdeathsig(SIGKILL)?)
        };
        // SAFETY: `restore` makes only system calls.
        let child = unsafe { command.pre_exec(restore) }.spawn()?;
        Ok(Pid::from_raw(child.id().cast_signed()))
    }

    /// Forwards signals to `child` until it ends.
    pub fn wait(&mut self, child: Pid) -> Result<ExitStatus> {
        loop {
            while let Some((pid, status)) = reap()? {
                if pid == child {
                    return Ok(status);
                }
            }
            if let Some((signal, info)) = self.receive(PollTimeout::NONE)? {
                let has_it = info.ssi_pid.cast_signed() == child.as_raw()
                    || (info.ssi_code == libc::SI_KERNEL && FROM_TERMINAL.contains(&signal));
                if signal != SIGCHLD && !has_it {
                    // This fails only for a child that has become another user.
                    let _ = kill(child, signal);
                }
            }
        }
    }

    /// Waits for the descendants that outlive the program and use CUDA, and briefly for the rest.
    pub fn wait_for_orphans(&mut self, collector: &Collector) -> Result<()> {
        let start = Instant::now();
        let mut announced = false;
        while !self.asked_to_end {
            match reap() {
                Err(Errno::ECHILD) => break,
                Ok(Some(_)) => continue,
                other => other?,
            };
            if start.elapsed() > GRACE {
                let mut running = collector.unfinished();
                running.retain(|pid| {
                    kill(Pid::from_raw(pid.cast_signed()), None) != Err(Errno::ESRCH)
                });
                if running.is_empty() {
                    break;
                }
                if !std::mem::replace(&mut announced, true) {
                    let count = counted(running.len() as u64, "process");
                    collector.warn(format_args!(
                        "the program has ended; waiting for {count} still using CUDA \
                         {running:?}; interrupt to stop waiting"
                    ));
                }
            }
            self.receive(ORPHAN_POLL_MS.into())?;
        }
        Ok(())
    }

    fn receive(
        &mut self,
        timeout: PollTimeout,
    ) -> Result<Option<(Signal, libc::signalfd_siginfo)>> {
        match poll(
            &mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)],
            timeout,
        ) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let Some(info) = self.signals.read_signal()? else {
            return Ok(None);
        };
        let signal = Signal::try_from(info.ssi_signo.cast_signed())?;
        self.asked_to_end |= ENDING.contains(&signal);
        Ok(Some((signal, info)))
    }
}

/// A child that has ended, if any. The `waitpid` of nix loses one that a real-time signal killed.
fn reap() -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) })?;
    Ok((pid != 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

/// Ends this process by the signal `number`, with no core dump to replace the program's.
pub fn die_by(number: i32) {
    // If a step fails the caller exits with 128 + `number`, which shells show the same way.
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let _ = prctl::set_dumpable(false);
    let mut others = SigSet::all();
    match Signal::try_from(number) {
        Ok(signal) => others.remove(signal),
        Err(_) => others.clear(),
    }
    // SAFETY: the default action is no handler.
    unsafe { libc::signal(number, libc::SIG_DFL) };
    let _ = others.thread_set_mask();
    // SAFETY: raising a signal that has no handler touches no memory.
    unsafe { libc::raise(number) };
}
