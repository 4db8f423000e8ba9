//! The stop after a finding. As after a CUDA fault, the program's calls fail from then on, and it
//! ends by its own means.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, sigaction};
use nix::unistd::Pid;

use crate::cuda::Status;

/// A program that makes no CUDA call for so long may be waiting for a kernel that was stopped.
const PATIENCE: Duration = Duration::from_secs(15);

struct Stop {
    /// What the calls fail with.
    status: Status,
    exit_status: Option<u8>,
    since: Instant,
    is_told: AtomicBool,
}

static STOP: OnceLock<Stop> = OnceLock::new();

#[inline]
pub fn has_begun() -> bool {
    STOP.get().is_some()
}

/// Fails the program's calls with `status`. It ends with `exit_status`, if that is not its own.
pub fn begin(status: Status, exit_status: Option<u8>) {
    STOP.get_or_init(|| Stop {
        status,
        exit_status,
        since: Instant::now(),
        is_told: AtomicBool::new(false),
    });
    crate::process::flush_stdout();
    // These are how programs die of an error that they do not expect.
    for signal in [Signal::SIGABRT, Signal::SIGSEGV] {
        take_over(signal);
    }
}

/// Whether the driver function `name` is one that destructors call. C++ ends the program if they throw.
/// PyTorch's ask about a capture, and make and record an event, for a block that a stream has used.
fn releases(name: &str) -> bool {
    const VERBS: [&str; 12] = [
        "Close",
        "Destroy",
        "Detach",
        "EndCapture",
        "Free",
        "IsCapturing",
        "Record",
        "Release",
        "Reset",
        "Unload",
        "Unmap",
        "Unregister",
    ];
    name == "cuEventCreate"
        || !name.starts_with("cuGraphAdd") && VERBS.iter().any(|verb| name.contains(verb))
}

/// Whether a failure of the call `name` would end the process before the program has cleaned up.
fn must_succeed(name: &str) -> bool {
    // PyTorch's watchdog for NCCL aborts at any error.
    let is_watchdog = || rustix::thread::name().is_ok_and(|thread| thread == c"pt_nccl_watchdg");
    releases(name) || name == "cuEventQuery" && is_watchdog()
}

/// Whether the call `name` must not reach the driver.
#[inline]
pub fn refuses(name: &str) -> bool {
    has_begun() && !releases(name)
}

/// What the program hears of its call `name`, for which the driver gave `status`.
#[inline]
pub fn outcome(name: &str, status: Status) -> Status {
    match STOP.get() {
        None => status,
        Some(_) if must_succeed(name) => Status::SUCCESS,
        Some(stop) => {
            stop.is_told.store(true, Ordering::Relaxed);
            stop.status
        }
    }
}

/// Interrupts the program once, if no call has told it of the stop for long. Python still cleans up.
pub fn interrupt_if_untold() {
    let is_due = |stop: &&Stop| stop.since.elapsed() > PATIENCE;
    if STOP
        .get()
        .filter(is_due)
        .is_some_and(|stop| !stop.is_told.swap(true, Ordering::Relaxed))
    {
        take_over(Signal::SIGINT);
        let _ = kill(Pid::this(), Signal::SIGINT);
    }
}

/// Makes `signal` end the process with its files flushed, unless the program handles it.
fn take_over(signal: Signal) {
    let action = SigAction::new(
        SigHandler::Handler(end),
        SaFlags::SA_RESETHAND,
        SigSet::empty(),
    );
    // SAFETY: `end` is this library's, which is never unloaded. The other is the program's own.
    unsafe {
        if let Ok(own) = sigaction(signal, &action)
            && !matches!(own.handler(), SigHandler::SigDfl | SigHandler::SigIgn)
        {
            let _ = sigaction(signal, &own);
        }
    }
}

extern "C" fn end(signal: c_int) {
    unsafe extern "C" {
        fn fcloseall() -> c_int;
    }
    // SAFETY: glibc's `fcloseall` flushes as `exit` does, without waiting for a lock. The process
    // ends either way, since the signal has its default action again.
    unsafe {
        gpusafe_report::without_sigpipe(|| fcloseall());
        match STOP.get().and_then(|stop| stop.exit_status) {
            Some(status) => libc::_exit(status.into()),
            None => libc::raise(signal),
        };
    }
}
