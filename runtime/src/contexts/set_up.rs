//! Work of gpusafe's own that readies a context's memory for launches.
//!
//! The host does not wait for it, since its stream may share a hardware queue with work that waits for the program.
//! Launches are ordered after it on the GPU.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Context;
use crate::cuda::driver::*;
use crate::cuda::{self, Entered, Event, Relaxed, Result, Stream};

#[derive(Default)]
pub struct SetUp {
    /// It follows that work, and dies with the context.
    event: Mutex<Option<Event>>,
    /// That may not have fired. It changes under the lock.
    is_queued: AtomicBool,
}

impl Context {
    /// Queues `work` for all later launches.
    pub(super) fn set_up<T>(&self, work: impl FnOnce(Stream) -> Result<T>) -> Result<T> {
        let stream = self.background()?;
        let (_entered, _relaxed) = (Entered::new(self.handle)?, Relaxed::new());
        let mut own = self.set_up.event.lock();
        let event = own.map_or_else(cuda::new_event, Ok)?;
        *own = Some(event);
        let result = work(stream);
        self.set_up.is_queued.store(true, Ordering::Release);
        cuEventRecord(event, stream).and(result)
    }

    /// Has `bytes` copied so to memory of gpusafe's own, which holds them.
    pub fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: `bytes` has this length. CUDA has taken pageable bytes when it returns.
        self.set_up(|stream| unsafe {
            cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), stream)
        })
    }

    /// Orders what `stream` is given next after all such work so far.
    #[inline]
    pub fn follow_set_up(&self, stream: Stream) {
        if self.set_up.is_queued.load(Ordering::Acquire)
            && let Some(event) = *self.set_up.event.lock()
        {
            let _relaxed = Relaxed::new();
            if cuda::is_pending(event) {
                let _ = cuStreamWaitEvent(stream, event, 0);
            } else {
                self.set_up.is_queued.store(false, Ordering::Release);
            }
        }
    }
}
