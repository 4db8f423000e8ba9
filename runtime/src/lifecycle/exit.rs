//! `fork` and exit.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use gpusafe_report::without_sigpipe;

use super::context_ends;
use crate::findings::FINDINGS;
use crate::memory::{MEMORY, Memory};
use crate::process::{self, spawn, terminate};

/// How long exit waits for running kernels. One that never ends must not hang it.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

pub fn register() {
    // SAFETY: both handlers are plain functions of this library, which is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(forked));
        libc::atexit(begin_exit);
    }
}

extern "C" fn forked() {
    process::set_active(false);
}

/// Registered after `cuInit`, so it runs while CUDA is still whole.
extern "C" fn begin_exit() {
    let _ = std::panic::catch_unwind(|| MEMORY.get().map(wind_down));
}

/// Waits for every context's work and reports what it found. False if that outlasts `patience`,
/// or if an earlier wait is still not over.
fn settle(memory: &'static Memory, patience: Duration) -> bool {
    static WAITING: AtomicBool = AtomicBool::new(false);
    if WAITING.swap(true, Ordering::Acquire) {
        return false;
    }
    let (done, wait) = mpsc::channel();
    let waiter = spawn("gpusafe-settle", move || {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for context in memory.contexts.all() {
                context_ends::settle(memory, &context);
            }
        }));
        WAITING.store(false, Ordering::Release);
        let _ = done.send(());
    });
    if waiter.is_err() {
        WAITING.store(false, Ordering::Release);
        return true;
    }
    wait.recv_timeout(patience).is_ok()
}

/// For test harnesses, between tests. False if a kernel is still running after `patience_ms`.
#[unsafe(no_mangle)]
extern "C" fn gpusafe_settle_v1(patience_ms: u64) -> bool {
    let patience = Duration::from_millis(patience_ms);
    std::panic::catch_unwind(|| MEMORY.get().is_none_or(|memory| settle(memory, patience)))
        .unwrap_or(true)
}

fn wind_down(memory: &'static Memory) {
    if !settle(memory, EXIT_PATIENCE) {
        memory
            .process
            .note("a kernel was still running at exit".into());
    }
    memory.process.begin_exit();
    super::watcher::stop();
}

/// Destructors may free memory, or misuse it, so the summary waits for the last of them: a
/// handler that is registered while libraries are being finalised runs after them all.
extern "C" fn finalise() {
    unsafe extern "C" {
        fn __cxa_atexit(
            handler: extern "C" fn(*mut c_void),
            argument: *mut c_void,
            owner: *mut c_void,
        ) -> c_int;
    }
    let null = std::ptr::null_mut();
    // SAFETY: without an owner, the handler is not tied to this library's own finalisation.
    if MEMORY.get().is_some() && unsafe { __cxa_atexit(finish_exit, null, null) } != 0 {
        finish_exit(null);
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static FINALISE: extern "C" fn() = finalise;

extern "C" fn finish_exit(_: *mut c_void) {
    let status = std::panic::catch_unwind(|| FINDINGS.get()?.conclude());
    process::leave_service();
    if let Ok(Some(status)) = status {
        // SAFETY: a null stream means all, as `exit` would flush next.
        without_sigpipe(|| unsafe { libc::fflush(std::ptr::null_mut()) });
        terminate(status);
    }
}
