//! Launches that look pointers up on the device, and the shadow memory that they read.
//!
//! A pool reuses memory in the order of host calls, while earlier kernels are still queued. So the
//! shadow is painted in the stream, just before such a launch, which then sees the pools as they
//! were when the host made it. That works for one stream at a time. If kernels of another stream
//! may need the shadow as it is, it is paused until all of them have finished.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::arena::Arena;
use crate::contexts::Context;
use crate::cuda::driver::*;
use crate::cuda::{Entered, Relaxed, Result, Status, Stream, get};
use crate::process::Runtime;

/// A stream whose launches may still be reading the shadow.
struct Reader {
    /// Follows the last of them.
    event: usize,
    /// Launch calls that have not returned, and that the event does not cover yet.
    unrecorded: usize,
    /// The stream was given strokes, which may not have been painted yet.
    paints: bool,
}

/// The shadow, in the first context that needed it. Kernels of others see whole pools.
struct Home {
    /// [`Context::id`].
    context: u64,
    /// None once CUDA has refused something.
    arena: Option<Arena>,
    /// By the stream's id.
    readers: FxHashMap<u64, Reader>,
    spare_events: Vec<usize>,
    paused: bool,
}

#[derive(Default)]
pub struct Shadow {
    /// Some pool has handed out an object.
    wanted: AtomicBool,
    /// The history's position after the last launch with lookups that came before that.
    untracked: AtomicU64,
    home: Mutex<Option<Home>>,
}

impl Shadow {
    pub(super) fn want(&self) {
        self.wanted.store(true, Ordering::Relaxed);
    }

    /// Notices the readers that have finished. Never waits.
    pub fn catch_up(&self, runtime: &Runtime) {
        if self.wanted.load(Ordering::Relaxed)
            && let Some(mut home) = self.home.try_lock()
            && let Some(home) = home.as_mut().filter(|home| !home.readers.is_empty())
        {
            let _relaxed = Relaxed::new();
            home.dismiss_readers(runtime);
        }
    }

    pub fn context_ended(&self, runtime: &Runtime, context: &Context) {
        let mut home = self.home.lock();
        if home.take_if(|home| home.context == context.id).is_some() {
            runtime.objects.write().lose_shadows();
        }
    }
}

impl Home {
    fn dismiss_readers(&mut self, runtime: &Runtime) {
        let done = |_: &u64, reader: &mut Reader| {
            reader.unrecorded == 0 && cuEventQuery(reader.event).is_ok()
        };
        let events = self.readers.extract_if(done).map(|(_, done)| done.event);
        self.spare_events.extend(events);
        if self.readers.is_empty() {
            let mut objects = runtime.objects.write();
            objects.shadows.is_read = false;
            objects.tables.settle_arrivals();
            objects.tables.pause_shadow(false);
        }
    }

    /// Readies the shadow for a launch in `stream`, and gives that stream's id.
    fn prepare(&mut self, runtime: &Runtime, context: &Context, stream: Stream) -> Result<u64> {
        const WITHOUT_TIMING: u32 = 2;
        let id = get(|id| cuStreamGetId(stream, id))?;
        self.dismiss_readers(runtime);
        let idle = self.readers.is_empty();
        if !self.readers.contains_key(&id) {
            let new = || get(|event| cuEventCreate(event, WITHOUT_TIMING));
            let event = self.spare_events.pop().map_or_else(new, Ok)?;
            let reader = Reader {
                event,
                unrecorded: 0,
                paints: false,
            };
            self.readers.insert(id, reader);
        }
        let arena = self.arena.as_mut().ok_or(Status::NOT_FOUND)?;
        let untracked = runtime.memory.shadow.untracked.load(Ordering::Relaxed);
        let may_place = idle && (untracked == 0 || runtime.history.lock().settled() >= untracked);
        let demand = runtime.objects.read().shadow_demand().filter(|_| may_place);
        if let Some(bytes) = demand {
            runtime.memory.shadow.untracked.store(0, Ordering::Relaxed);
            arena.grow(bytes)?;
        }
        let mirror = context.mirror(runtime)?;

        let mut objects = runtime.objects.write();
        let all_fit = demand.is_none() || objects.place_shadows(arena.bytes());
        let stale = objects.shadows.is_stale();
        let conflicts = |(&other, reader): (&u64, &Reader)| other != id && (stale || reader.paints);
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
            runtime.note(format!(
                "{UNSHADOWED}: there is no room for their shadow memory"
            ));
        }
        // First, so that a stream which has painted has also brought the mirror up to date.
        context.refresh_mirror(runtime, stream);
        self.readers
            .entry(id)
            .and_modify(|reader| reader.paints |= !strokes.is_empty());
        arena.paint(&strokes, arrivals, stream).map(|()| id)
    }

    /// Stops using the shadow for good.
    fn fail(&mut self, runtime: &Runtime, why: impl std::fmt::Display) {
        runtime.note(format!("{UNSHADOWED}: {why}"));
        self.readers.clear();
        let mut objects = runtime.objects.write();
        objects.shadows.is_read = false;
        objects.tables.pause_shadow(true);
        objects.tables.set_shadow(0, 0);
        // Running kernels may still read it.
        std::mem::forget(self.arena.take());
    }
}

const UNSHADOWED: &str = "pointers that kernels load have only the bounds of some whole pools";

/// What a launch looks pointers up in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reads {
    Nothing,
    /// The GPU's copy of the tables, and the shadow of the pools.
    Shadow,
}

/// Lives across the driver call for a launch that looks pointers up.
pub struct Lookups<'a> {
    runtime: &'a Runtime,
    /// The stream, and its id, if it reads the shadow.
    reader: Option<(Stream, u64)>,
}

impl<'a> Lookups<'a> {
    /// Brings what lookups read up to date, for the launch that is queued in `stream` next.
    #[inline]
    pub fn begin(runtime: &'a Runtime, context: &Context, stream: Stream, reads: Reads) -> Self {
        let shadow = &runtime.memory.shadow;
        let reader = if reads != Reads::Shadow {
            None
        } else if shadow.wanted.load(Ordering::Relaxed) {
            enter(runtime, context, stream).map(|id| (stream, id))
        } else {
            let position = runtime.history.lock().position();
            shadow.untracked.fetch_max(position, Ordering::Relaxed);
            None
        };
        if reader.is_none() && reads != Reads::Nothing {
            context.refresh_mirror(runtime, stream);
        }
        Self { runtime, reader }
    }
}

/// Makes `stream` a reader, and gives its id.
#[cold]
fn enter(runtime: &Runtime, context: &Context, stream: Stream) -> Option<u64> {
    let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
    let mut home = runtime.memory.shadow.home.lock();
    let home = home.get_or_insert_with(|| Home {
        context: context.id,
        arena: Arena::new(context.gpu.ordinal)
            .map_err(|status| runtime.note(format!("{UNSHADOWED}: {status}")))
            .ok(),
        readers: FxHashMap::default(),
        spare_events: Vec::new(),
        paused: false,
    });
    if home.context != context.id || home.arena.is_none() {
        return None;
    }
    let id = (home.prepare(runtime, context, stream))
        .map_err(|status| home.fail(runtime, status))
        .ok()?;
    home.readers.get_mut(&id)?.unrecorded += 1;
    Some(id)
}

impl Drop for Lookups<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((stream, id)) = self.reader
            && let Some(home) = &mut *self.runtime.memory.shadow.home.lock()
            && let Some(reader) = home.readers.get_mut(&id)
        {
            reader.unrecorded = reader.unrecorded.saturating_sub(1);
            if let Err(status) = cuEventRecord(reader.event, stream) {
                home.fail(self.runtime, status);
            }
        }
    }
}
