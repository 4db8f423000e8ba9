//! The thread that works while the program is busy, or hung.

use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::{Mutex, MutexGuard};

use crate::memory::Memory;
use crate::{findings, process, stop};

/// How often the watcher looks for findings of kernels that the program is not waiting for.
const TICK_MS: u8 = 20;
/// How often it verifies some canaries.
const SCAN_EVERY: Duration = Duration::from_millis(100);
/// How often it saves the summary, in case the process is killed.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(1);

/// The watcher holds this while it calls CUDA.
static MAY_CALL_CUDA: Mutex<bool> = Mutex::new(true);

/// Holds the watcher off CUDA while a context may be ending.
pub fn pause() -> MutexGuard<'static, bool> {
    MAY_CALL_CUDA.lock()
}

/// Likewise for good, before CUDA shuts down.
pub fn stop() {
    if let Some(mut allowed) = MAY_CALL_CUDA.try_lock_for(Duration::from_secs(1)) {
        *allowed = false;
    }
}

pub fn start(memory: &'static Memory) {
    let watching = process::spawn("gpusafe-watch", move || {
        let (mut scanned, mut saved, mut launches) = (Instant::now(), Instant::now(), 0);
        loop {
            let mut fds: Vec<_> = memory
                .findings
                .fault_descriptor()
                .into_iter()
                .map(|faults| PollFd::new(faults, PollFlags::POLLIN))
                .collect();
            let woken = poll(&mut fds, TICK_MS) != Ok(0);
            findings::collect(memory.findings);
            findings::collect_assertion(memory.findings);
            stop::interrupt_if_untold();
            // A program that closes every descriptor must not make this loop spin.
            if woken && !findings::collect_faults(memory.findings) {
                std::thread::sleep(Duration::from_millis(TICK_MS.into()));
            }
            let scans = scanned.elapsed() > SCAN_EVERY;
            if let allowed = MAY_CALL_CUDA.lock()
                && *allowed
                && !stop::has_begun()
            {
                memory.with_heap(|heap| {
                    // Guard pages must also come while the program is in one long wait.
                    heap.has_pending().then(|| heap.poll());
                    scans.then(|| heap.scan_canaries());
                });
            }
            if scans {
                scanned = Instant::now();
            }
            let position = memory.history.launches.lock().count();
            if position != launches && (launches == 0 || saved.elapsed() > CHECKPOINT_EVERY) {
                let activity = memory.findings.activity();
                memory.process.reporter.lock().checkpoint(&activity);
                (saved, launches) = (Instant::now(), position);
            }
        }
    });
    if let Err(error) = watching {
        memory.process.note(format!(
            "findings are noticed only when the program waits for the GPU: {error}"
        ));
    }
}
