//! Has streams write and read the canaries in blocks.
//!
//! A block that is reused in stream order may have its last user queued when its object is made, and
//! its next one when that is freed. The host alone then never finds a moment for the canary.

use gpusafe_mmu::{Gpu, Request, Vmm};
use gpusafe_stacks::StackId;
use rustc_hash::FxHashMap;

use super::Heap;
use super::canaries::{Canary, SIDE_BYTES};
use super::first_seen::FirstSeen;
use super::free::{After, Freed};
use crate::driver::{Stream, StreamId, StreamInfo};
use crate::objects::Object;
use crate::timeline::{Point, Timeline};

const SLOT_BYTES: u64 = 2 * SIDE_BYTES;
/// More than the copies that CUDA's queues hold.
const SLOTS: u64 = 1024;

/// An unchecked launch, or a copy behind one.
#[derive(Clone, Copy, Debug)]
pub struct Suspect {
    /// Its GPU.
    pub gpu: Gpu,
    /// Its stream.
    pub stream: StreamInfo,
    /// What that has passed once it is done.
    pub point: Point,
}

/// A canary's bytes, as a stream copies them.
pub struct Reading {
    pub canary: Canary,
    object: Object,
    slot: u64,
}

/// The memory that a GPU's canaries are copied to.
struct Scratch {
    base: u64,
    free: Vec<u64>,
}

pub struct Watches {
    first: FirstSeen<(StackId, usize)>,
    /// By device.
    scratch: FxHashMap<i32, Scratch>,
}

impl Default for Watches {
    fn default() -> Self {
        Self {
            first: FirstSeen::new(256),
            scratch: FxHashMap::default(),
        }
    }
}

/// Whether all work before `position` is done, after asking the driver if need be.
fn has_passed(timeline: &Timeline, position: u64) -> bool {
    if position > timeline.positions().settled() {
        timeline.poll();
    }
    position <= timeline.positions().settled()
}

impl<V: Vmm> Heap<V> {
    /// Gives a canary to `object`, whose block is reused in the stream of `owner`. That writes it at once.
    pub(super) fn add_block_canary(&mut self, object: &Object, owner: Option<(Gpu, StreamInfo)>) {
        let Some(mut canary) = self.settings.canary_key.and_then(|_| Canary::of(object)) else {
            return;
        };
        (canary.owner, canary.is_in_block) = (owner, true);
        match owner.and_then(|(_, stream)| self.write_in(stream, [&canary].into_iter())) {
            Some(written) => (self.canaries).note_written(canary, written, written.0.position),
            None if self.canaries.suspects_end > 0 => self.may_miss_canary(),
            None => {}
        }
    }

    /// Has `stream`, or else its owner, copy away the canary of a block that is being freed, if queued
    /// launches may yet change that.
    pub(super) fn read_at_free(&mut self, base: u64, stream: Option<StreamInfo>) {
        let (timeline, suspects_end) = (self.timeline.clone(), self.canaries.suspects_end);
        let Some(canary) = (self.canaries.written.get(&base)).filter(|own| own.is_in_block) else {
            return;
        };
        if canary.written_at >= suspects_end || has_passed(&timeline, suspects_end) {
            return;
        }
        let read = canary.owner.and_then(|(gpu, owner)| {
            let stream = stream.unwrap_or(owner);
            let queuing = timeline.queue(stream);
            let point = queuing.point();
            self.read_in(Suspect { gpu, stream, point }, base)
        });
        match read {
            Some(()) => _ = self.canaries.written.remove(&base),
            None => self.may_miss_canary(),
        }
    }

    fn may_miss_canary(&mut self) {
        self.shortfall(
            "an unchecked kernel may write just beside an object unseen",
            "its stream has been destroyed, is being captured, or has too many copies queued",
            "--alignment 16 leaves less slack",
        );
    }

    /// Notes that the program is about to destroy `stream`.
    pub fn stream_ends(&mut self, stream: Stream) {
        self.disown_canaries(|owner| owner.handle == stream);
    }

    pub(super) fn disown_canaries(&mut self, has_ended: impl Fn(&StreamInfo) -> bool) {
        for canary in self.canaries.written.values_mut() {
            canary.owner.take_if(|(_, owner)| has_ended(owner));
        }
    }

    /// Writes the missing canaries for `launch`. If it is among the first, or the first of its `kind`, gives
    /// the bases of those at `pointers`, for [`Heap::read_behind`].
    #[inline]
    pub fn before_unchecked_launch(
        &mut self,
        launch: Suspect,
        kind: (StackId, usize),
        pointers: impl Iterator<Item = u64>,
    ) -> Vec<u64> {
        self.write_canaries(launch);
        if self.settings.canary_key.is_none() || !self.watches.first.pick(kind) {
            return Vec::new();
        }
        let objects = self.objects.read();
        let owners = pointers.filter_map(|pointer| objects.owner(pointer));
        let live = owners.filter(|object| object.is_live());
        let mut bases = Vec::from_iter(live.map(|object| object.base));
        bases.sort_unstable();
        bases.dedup();
        // A word may be one that the kernel ignores. Only the block's own stream is sure to come
        // after its last user and before its next.
        let is_own =
            |canary: &&mut Canary| (canary.owner).is_some_and(|own| own.1.id == launch.stream.id);
        let queued = Some((launch.point, launch.stream.parent));
        bases.retain(|base| {
            let canary = self.canaries.written.get_mut(base).filter(is_own);
            canary.map(|canary| canary.queued = queued).is_some()
        });
        bases
    }

    /// Has the stream of `launch` copy the canaries at `bases`. They are judged when the launch is done.
    #[cold]
    pub fn read_behind(&mut self, launch: Suspect, bases: Vec<u64>) {
        for base in bases {
            // If this fails, the canary is still read at its object's free.
            self.read_in(launch, base);
        }
    }

    fn read_in(&mut self, work: Suspect, base: u64) -> Option<()> {
        let mut canary = self.canaries.written.get(&base)?.clone();
        canary.queued = Some((work.point, work.stream.parent));
        let object = self.objects.read().at(base)?.clone();
        let slot = self.take_slot(work.gpu)?;
        let mut sides = canary.sides.iter().zip([slot, slot + SIDE_BYTES]);
        let is_queued = sides.all(|(side, to)| {
            side.is_empty() || self.driver.copy_in(work.stream, to, side.clone())
        });
        let reading = Reading {
            canary,
            object,
            slot,
        };
        if !is_queued {
            self.return_slot(&reading);
            return None;
        }
        self.defer(After::Stream(work.point), Freed::Reading(reading.into()));
        Some(())
    }

    /// Forgets the canary at `base`, whose bytes are another's or unmapped after `work`. True if the stream
    /// of that first copies it away.
    pub(super) fn read_last(&mut self, work: Suspect, base: u64) -> bool {
        let is_queued = self.read_in(work, base).is_some();
        self.canaries.unwritten.remove(&base);
        self.canaries.written.remove(&base);
        is_queued
    }

    /// Judges a copy that has been made.
    pub(super) fn finish_reading(&mut self, reading: &Reading) {
        let places = [reading.slot, reading.slot + SIDE_BYTES];
        let damage = (self.settings.canary_key)
            .and_then(|key| reading.canary.damage(&key, &*self.driver, places));
        if let Some(Some(address)) = damage {
            self.tell_damage(&reading.canary, Some(reading.object.clone()), address);
        }
        self.return_slot(reading);
    }

    /// Whether `stream` comes after all that streams do with the canary at `base`.
    #[inline]
    pub(super) fn follows_canary(&self, base: u64, stream: StreamId) -> bool {
        let queued = self.canaries.written.get(&base).and_then(|own| own.queued);
        queued.is_none_or(|(point, _)| self.timeline.precedes(point, stream))
    }

    fn take_slot(&mut self, gpu: Gpu) -> Option<u64> {
        if !self.watches.scratch.contains_key(&gpu.ordinal) {
            let request = Request::new(SLOTS * SLOT_BYTES);
            let base = self.allocator.allocate(gpu, request).ok()?.base;
            let free = (0..SLOTS).map(|slot| base + slot * SLOT_BYTES).collect();
            (self.watches.scratch).insert(gpu.ordinal, Scratch { base, free });
        }
        self.watches.scratch.get_mut(&gpu.ordinal)?.free.pop()
    }

    pub(super) fn return_slot(&mut self, reading: &Reading) {
        if let Some(scratch) = self.watches.scratch.get_mut(&reading.canary.device) {
            scratch.free.push(reading.slot);
        }
    }

    /// Gives back the scratch memory that no copy goes to.
    pub(super) fn release_scratch(&mut self) {
        self.watches.scratch.retain(|_, scratch| {
            (scratch.free.len() as u64) < SLOTS || self.allocator.free(scratch.base).is_err()
        });
    }
}
