//! Writing to a pipe whose reader may have gone, in a process that SIGPIPE would kill.
//!
//! The disposition is the host program's, so the signal is blocked in the writing thread instead,
//! and taken away before the program can see it.

use std::io::{self, Write};
use std::mem::MaybeUninit;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Runs `write` so that a broken pipe is only an error. The thread's signals stay as they were.
pub fn without_sigpipe<T>(write: impl FnOnce() -> T) -> T {
    let _blocked = Blocked::new();
    write()
}

/// Standard error, for text that is dropped if nobody is left to read it.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = without_sigpipe(|| io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Blocked {
    mask: SigSet,
    was_pending: bool,
}

impl Blocked {
    fn new() -> Option<Self> {
        let sigpipe = SigSet::from(Signal::SIGPIPE);
        let mask = sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK).ok()?;
        let was_pending = is_pending_for_thread();
        Some(Self { mask, was_pending })
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        if !self.was_pending && is_pending_for_thread() {
            let sigpipe = SigSet::from(Signal::SIGPIPE);
            let at_once = libc::timespec {
                tv_sec: 0,
                tv_nsec: 0,
            };
            // SAFETY: the set and the time are valid, and the details may be null.
            unsafe { libc::sigtimedwait(sigpipe.as_ref(), std::ptr::null_mut(), &at_once) };
        }
        let _ = self.mask.thread_set_mask();
    }
}

/// A write signals its own thread. One that was sent to the process is pending beside that, and
/// only `/proc` tells the two apart.
fn is_pending_for_thread() -> bool {
    let mut pending = MaybeUninit::uninit();
    // SAFETY: the set is read only if it was filled in.
    let for_either = unsafe {
        libc::sigpending(pending.as_mut_ptr()) == 0
            && libc::sigismember(pending.as_ptr(), libc::SIGPIPE) == 1
    };
    for_either && thread_signals().is_none_or(|bits| bits >> (libc::SIGPIPE - 1) & 1 == 1)
}

fn thread_signals() -> Option<u64> {
    let status = std::fs::read("/proc/thread-self/status").ok()?;
    // The thread's name may hold any bytes.
    let status = String::from_utf8_lossy(&status);
    let bits = status
        .lines()
        .find_map(|line| line.strip_prefix("SigPnd:"))?;
    u64::from_str_radix(bits.trim(), 16).ok()
}
