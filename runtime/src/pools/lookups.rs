//! Launches that look pointers up on the device, and the shadow memory that they read.
//!
//! A pool reuses memory in the order of host calls, while earlier kernels are still queued. So the
//! shadow is painted in the stream, just before such a launch, which then sees the pools as they
//! were when the host made it. That works for one stream at a time. If kernels of another stream
//! may need the shadow as it is, it is paused until all of them have finished.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use gpusafe_memory::timeline::{Point, Queuing};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::Pools;
use super::arena::Arena;
use crate::contexts::Context;
use crate::cuda::{Entered, Relaxed, Result, Status, StreamId, StreamInfo};
use crate::modules::{Reads, Stake};

/// A stream whose launches may still be reading the shadow.
struct Reader {
    /// The end of the last of them.
    end: Point,
    /// The stream was given strokes, which may not have been painted yet.
    paints: bool,
}

/// The shadow, in the first context that needed it. Kernels of others see whole pools.
struct Home {
    /// [`Context::id`].
    context: u64,
    /// None once CUDA has refused something.
    arena: Option<Arena>,
    readers: FxHashMap<StreamId, Reader>,
    paused: bool,
}

#[derive(Default)]
pub struct Shadow {
    /// Some pool has handed out an object.
    wanted: AtomicBool,
    /// The position after the last launch with lookups that came before that.
    untracked: AtomicU64,
    home: Mutex<Option<Home>>,
}

impl Shadow {
    pub(super) fn want(&self) {
        self.wanted.store(true, Ordering::Relaxed);
    }

    /// Notices the readers that have finished. Never waits.
    pub fn catch_up(&self, pools: &Pools) {
        if self.wanted.load(Ordering::Relaxed)
            && let Some(mut home) = self.home.try_lock()
            && let Some(home) = home.as_mut().filter(|home| !home.readers.is_empty())
        {
            home.dismiss_readers(pools);
        }
    }

    pub fn context_ended(&self, pools: &Pools, context: &Context) {
        let mut home = self.home.lock();
        if home.take_if(|home| home.context == context.id).is_some() {
            pools.objects.write().lose_shadows();
        }
    }
}

impl Home {
    fn dismiss_readers(&mut self, pools: &Pools) {
        let dismiss = |readers: &mut FxHashMap<_, Reader>| {
            readers.retain(|_, reader| !pools.timeline.has_passed(reader.end))
        };
        dismiss(&mut self.readers);
        if !self.readers.is_empty() {
            pools.timeline.poll();
            dismiss(&mut self.readers);
        }
        if self.readers.is_empty() {
            let mut objects = pools.objects.write();
            objects.shadows.is_read = false;
            objects.settle_arrivals();
            objects.tables.pause_shadow(false);
        }
    }

    /// Readies the shadow for the launch in `stream` that has this `end`.
    fn prepare(
        &mut self,
        pools: &Pools,
        context: &Context,
        stream: StreamInfo,
        end: Point,
    ) -> Result<()> {
        let id = stream.id;
        self.dismiss_readers(pools);
        let idle = self.readers.is_empty();
        let reader = self
            .readers
            .entry(id)
            .or_insert(Reader { end, paints: false });
        reader.end.position = reader.end.position.max(end.position);
        let arena = self.arena.as_mut().ok_or(Status::NOT_FOUND)?;
        let untracked = pools.shadow.untracked.load(Ordering::Relaxed);
        let may_place =
            idle && (untracked == 0 || pools.timeline.positions().settled() >= untracked);
        let demand = pools.objects.read().shadow_demand();
        if let Some(bytes) = demand.filter(|_| may_place) {
            pools.shadow.untracked.store(0, Ordering::Relaxed);
            arena.grow(bytes)?;
        }
        let mirror = context.mirror()?;

        let mut objects = pools.objects.write();
        let all_fit = demand.is_none() || !may_place || objects.place_shadows(arena.bytes());
        let stale = objects.shadows.is_stale();
        let conflicts =
            |(&other, reader): (&StreamId, &Reader)| other != id && (stale || reader.paints);
        self.paused = !idle && (self.paused || self.readers.iter().any(conflicts));
        objects.shadows.is_read = true;
        objects.tables.pause_shadow(self.paused);
        let reader = if self.paused || arena.bytes() == 0 {
            0
        } else {
            mirror
        };
        objects.tables.set_shadow(arena.address(), reader);
        let strokes = if self.paused {
            Vec::new()
        } else {
            objects.take_strokes()
        };
        let arrivals = objects.tables.arrivals();
        drop(objects);

        if !all_fit {
            warn(pools, "there is no room for their shadow memory");
        } else if self.paused || demand.is_some() && !may_place {
            warn(
                pools,
                "the pools have changed beside earlier kernels that are still queued; --blocking-launches avoids that",
            );
        }
        // First, so that a stream which has painted has also brought the mirror up to date.
        context.refresh_mirror(pools.timeline, stream, end.position - 1);
        self.readers
            .entry(id)
            .and_modify(|reader| reader.paints |= !strokes.is_empty());
        arena.paint(&strokes, arrivals, stream.handle)
    }

    /// Stops using the shadow for good.
    fn fail(&mut self, pools: &Pools, why: impl std::fmt::Display) {
        warn(pools, why);
        self.readers.clear();
        let mut objects = pools.objects.write();
        objects.shadows.is_read = false;
        objects.tables.pause_shadow(true);
        objects.tables.set_shadow(0, 0);
        // Running kernels may still read it.
        std::mem::forget(self.arena.take());
    }
}

fn warn(pools: &Pools, why: impl std::fmt::Display) {
    let what = "pointers that kernels load have only the bounds of some whole pools";
    pools.process.shortfall(format!("{what}: {why}"));
}

/// Brings what lookups read up to date, for the launch that is `queuing` in `stream`.
#[inline]
pub fn prepare_lookups(
    pools: &Pools,
    context: &Context,
    stream: StreamInfo,
    queuing: &mut Queuing<'_>,
    reads: Reads,
) {
    if reads == Reads::Nothing {
        return;
    }
    queuing.checked();
    let shared = pools.findings.shared;
    let stores = pools.memory.with_heap(|heap| {
        heap.poll();
        heap.announce_frees(queuing)
    });
    // With the heap unlocked, since a full queue blocks.
    for (offset, value) in stores {
        shared.store(stream.handle, offset, value);
    }
    let shadow = &pools.shadow;
    let is_wanted = shadow.wanted.load(Ordering::Relaxed);
    if !is_wanted {
        (shadow.untracked).fetch_max(queuing.point().position, Ordering::Relaxed);
    }
    if is_wanted && enter(pools, context, stream, queuing.point()).is_some() {
        queuing.watch();
    } else {
        context.refresh_mirror(pools.timeline, stream, queuing.position());
    }
    if pools.objects.read().misleads(queuing.position()) {
        (pools.memory).with_heap(|heap| heap.mind_snapshots(queuing.position()));
    }
}

/// Makes `stream` a reader until `end`.
#[cold]
fn enter(pools: &Pools, context: &Context, stream: StreamInfo, end: Point) -> Option<()> {
    let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
    let mut home = pools.shadow.home.lock();
    if home.is_none() {
        // The painter is code, whose load must not keep other launches from the shadow.
        let load = || Arena::new(context.gpu.ordinal);
        let modules = pools.memory.modules;
        let admit = || modules.admit(context, Stake::Checks, load);
        let Some(arena) = MutexGuard::unlocked(&mut home, admit) else {
            warn(pools, "its code cannot be loaded while another kernel runs");
            (pools.shadow.untracked).fetch_max(end.position, Ordering::Relaxed);
            return None;
        };
        home.get_or_insert_with(|| Home {
            context: context.id,
            arena: arena.map_err(|status| warn(pools, status)).ok(),
            readers: FxHashMap::default(),
            paused: false,
        });
    }
    let home = home.as_mut()?;
    if home.context != context.id || home.arena.is_none() {
        return None;
    }
    (home.prepare(pools, context, stream, end))
        .map_err(|status| home.fail(pools, status))
        .ok()
}
