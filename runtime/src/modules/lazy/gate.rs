//! When a variant may be loaded.
//!
//! Loading a module can wait for all running kernels. A program expects that where it first uses a
//! kernel, and at no later launch: by then a running kernel may be waiting for this one. So a later
//! load first waits for the context's work itself, which it can give up if that stalls.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::KernelInstance;
use crate::contexts::Context;
use crate::cuda::driver::{cuCtxRecordEvent, cuEventCreate, cuEventQuery, cuEventRecord};
use crate::cuda::{ContextHandle, Event, Status, Stream, get};
use crate::modules::threads;
use crate::modules::{MODULES, Modules};

/// The most kernels that are compiled before one that may wait for them.
const MAX_PRELOADED: usize = 64;
/// How long a launch waits for [`Stake::Variant`].
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Gate {
    /// Written by a load, and read by the launch of a kernel that may wait for another.
    marker: RwLock<Marker>,
    /// The kernels that the program has had loaded, the latest last.
    preloaded: Mutex<Vec<Weak<KernelInstance>>>,
}

/// An event behind all the work that a context had at one time. It dies with the context.
#[derive(Default)]
pub struct Marker {
    event: Option<Event>,
    /// Of the last wait for it.
    stake: Stake,
}

/// While it lives, no variant is being loaded.
pub type Pass<'a> = RwLockReadGuard<'a, Marker>;

/// What a launch waits for.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stake {
    #[default]
    /// It has the lookup entry anyway, and the work before it may be waiting for it.
    Variant,
    /// The checks that it would get on an idle GPU.
    Checks,
}

impl Stake {
    /// Waits until `is_done`, for as long as that is worth.
    fn wait(self, modules: &Modules, mut is_done: impl FnMut() -> bool) -> bool {
        if self == Self::Checks {
            return modules.timeline.await_work(is_done);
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
}

impl Marker {
    /// Whether the work that `context` has now ends while a load with that `stake` waits. It is also true where
    /// there is no way to tell.
    fn drains(&mut self, modules: &Modules, context: ContextHandle, stake: Stake) -> bool {
        const WITHOUT_TIMING: u32 = 2;
        let is_pending = |event| cuEventQuery(event) == Err(Status::NOT_READY);
        // What an earlier load has given up on is not waited for again.
        if stake <= self.stake && self.event.is_some_and(is_pending) {
            return false;
        }
        self.stake = stake;
        let new = || get(|event| cuEventCreate(event, WITHOUT_TIMING)).ok();
        self.event = self.event.or_else(new);
        let Some(event) = self.event else {
            return true;
        };
        // Before driver 555, only the streams that the default stream waits for can be seen.
        let record = || {
            cuCtxRecordEvent(context, event).or_else(|_| cuEventRecord(event, Stream::default()))
        };
        modules.captures.exclude(record).is_err() || stake.wait(modules, || !is_pending(event))
    }
}

impl Gate {
    pub fn of(modules: &Modules, context: &Context) -> Arc<Self> {
        let known = modules.handles.read().gates.get(&context.id).cloned();
        known.unwrap_or_else(|| {
            let gates = &mut modules.handles.write().gates;
            gates.entry(context.id).or_default().clone()
        })
    }

    pub fn pass(&self) -> Pass<'_> {
        self.marker.read_recursive()
    }

    /// Runs `load` if the program expects a wait now, or if the work of `context`, which is current,
    /// ends while it waits.
    pub fn admit<T>(
        &self,
        modules: &Modules,
        context: ContextHandle,
        is_expected: impl FnOnce() -> bool,
        stake: Stake,
        load: impl FnOnce() -> T,
    ) -> Option<T> {
        let mut marker = None;
        stake.wait(modules, || {
            marker = self.marker.try_write_for(Duration::from_millis(1));
            marker.is_some()
        });
        let drains = |marker: &mut Marker| marker.drains(modules, context, stake);
        (is_expected() || marker.as_deref_mut().is_some_and(drains)).then(load)
    }

    pub(super) fn add_preloaded(&self, instance: &Arc<KernelInstance>) {
        let mut preloaded = self.preloaded.lock();
        preloaded.retain(|other| other.upgrade().is_some_and(|other| other.is_awaited()));
        if preloaded.len() == MAX_PRELOADED {
            preloaded.remove(0);
        }
        preloaded.push(Arc::downgrade(instance));
    }

    /// Before a kernel that may wait for others: those that the program has had loaded, and may
    /// launch while it runs, get the entry that serves any launch.
    #[inline]
    pub fn load_awaited(&self, modules: &Modules, context: &Context) {
        let preloaded = std::mem::take(&mut *self.preloaded.lock());
        let alive = preloaded.iter().filter_map(Weak::upgrade);
        let awaited: Vec<_> = alive.filter(|other| other.is_awaited()).collect();
        if awaited.is_empty() {
            return;
        }
        threads::map(awaited.clone(), |other| {
            MODULES
                .get()
                .inspect(|modules| other.compile_lookup(modules));
        });
        for other in awaited {
            other.lookup(modules, context);
        }
    }
}
