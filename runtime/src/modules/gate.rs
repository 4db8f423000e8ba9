//! When code may be loaded.
//!
//! Loading a module waits for all running kernels, and one of those may be waiting for the launch
//! that needs it. So a load first waits for the context's work itself, which it can give up if that stalls.

use std::time::{Duration, Instant};

use gpusafe_memory::timeline::Waits;
use parking_lot::RwLockReadGuard;

use super::{Modules, ahead};
use crate::contexts::{Context, Drain};
use crate::cuda::driver::{cuCtxRecordEvent, cuEventRecord};
use crate::cuda::{Entered, Relaxed, Stream, is_pending, new_event};

/// How long a launch waits for [`Stake::Speed`].
const PATIENCE: Duration = Duration::from_millis(100);

/// What a launch waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stake {
    /// It has slower code anyway, and the work before it may be waiting for it.
    Speed,
    /// The checks that it would get on an idle GPU.
    Checks,
}

/// Whether the work that a load has given up on still stands, so that any other would be refused at once.
pub(super) fn is_stalled(context: &Context) -> bool {
    let drain = context.loads.try_read();
    drain.is_some_and(|drain| drain.has_stalled && drain.event.is_some_and(is_pending))
}

impl Modules {
    /// Waits until `is_done`, for as long as `stake` is worth.
    fn wait(&self, stake: Stake, mut is_done: impl FnMut() -> bool) -> bool {
        if stake == Stake::Checks {
            return self.timeline.await_work(is_done);
        }
        let deadline = Instant::now() + PATIENCE;
        while !is_done() {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        true
    }

    /// Whether the work that `context` has now ends while a load with that `stake` waits. It is also true where
    /// there is no way to tell.
    fn drains(&self, drain: &mut Drain, context: &Context, stake: Stake) -> bool {
        // What an earlier load has given up on is not waited for again.
        if (drain.has_stalled || stake == Stake::Speed) && drain.event.is_some_and(is_pending) {
            return false;
        }
        drain.event = drain.event.or_else(|| new_event().ok());
        let Some(event) = drain.event else {
            return true;
        };
        // Before driver 555, only the streams that the default stream waits for can be seen.
        let record = || {
            cuCtxRecordEvent(context.handle, event)
                .or_else(|_| cuEventRecord(event, Stream::default()))
        };
        let ends =
            self.captures.exclude(record).is_err() || self.wait(stake, || !is_pending(event));
        drain.has_stalled = !ends && stake == Stake::Checks;
        ends
    }

    /// Runs `load` in `context`, if the work of that ends while it waits.
    pub fn admit<T>(&self, context: &Context, stake: Stake, load: impl FnOnce() -> T) -> Option<T> {
        let (_entered, _relaxed) = (Entered::new(context.handle).ok()?, Relaxed::new());
        let mut drain = None;
        self.wait(stake, || {
            drain = context.loads.try_write_for(Duration::from_millis(1));
            drain.is_some()
        });
        let drains = |drain: &mut Drain| self.drains(drain, context, stake);
        drain.as_deref_mut().is_some_and(drains).then(load)
    }

    /// Tells the user that a launch goes without the checks that [`Modules::admit`] has refused.
    pub(super) fn not_admitted(&self) {
        self.process.shortfall("a launch runs unchecked, since its checks cannot be loaded while another kernel runs; CUDA_MODULE_LOADING=EAGER loads them ahead".into());
    }

    /// Runs `submit`, which has `stream` wait for the program: for a host function, a word or a semaphore.
    pub fn with_waiting_stream<T>(&self, stream: Stream, submit: impl FnOnce() -> T) -> T {
        let Ok((context, stream)) = self.contexts.stream(stream) else {
            return submit();
        };
        // Most host functions wait for nothing, and their call must not.
        ahead::likely_kernels(self, &context, None);
        let _pass = pass(&context, Waits::Likely);
        let mut queuing = self.timeline.queue(stream);
        queuing.waits(Waits::Likely);
        submit()
    }
}

/// To be held while work that `waits` is queued, which a load that has found `context` idle would wait for.
#[inline]
pub fn pass(context: &Context, waits: Waits) -> Option<RwLockReadGuard<'_, Drain>> {
    (waits == Waits::Likely).then(|| context.loads.read_recursive())
}
