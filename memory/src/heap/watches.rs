//! Writes and reads canaries in a launch's own stream, right before and behind it.
//!
//! A block that is reused in stream order may have its last user queued when its object is made, and
//! its next one when that is freed. The host alone then never finds a moment for the canary.

use gpusafe_mmu::{Gpu, Request, Vmm};
use gpusafe_stacks::StackId;
use rustc_hash::FxHashMap;

use super::Heap;
use super::canaries::{Caller, Canary, SIDE_BYTES};
use super::first_seen::FirstSeen;
use super::free::{After, Freed};
use crate::driver::{StreamId, StreamInfo};
use crate::objects::Object;
use crate::timeline::Point;

const SLOT_BYTES: u64 = 2 * SIDE_BYTES;
/// More than the copies that CUDA's queues hold.
const SLOTS: u64 = 1024;
/// Where few objects have canaries, each is read behind so many launches. One that is given to more lives
/// long, and is seldom freed while they are queued.
const MAX_WATCHED: u32 = 16;
/// Such reads are left out while so many are queued. Each takes room in its stream's queue, and a full queue would
/// block the program.
const MAX_QUEUED: u64 = 96;
const UNSEEN: &str = "an unchecked kernel may write just beside an object unseen";

/// An unchecked launch.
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

impl<V: Vmm> Heap<V> {
    /// Has the missing canaries written for `launch`, by its own stream where gpusafe's cannot. Gives the bases of those at
    /// `pointers` for [`Heap::read_behind`], if it is among the first, or the first of its `kind`. Unless its `operands_fit`,
    /// it also gives those that few launches have had.
    #[inline]
    pub fn before_unchecked_launch(
        &mut self,
        launch: Suspect,
        kind: (StackId, usize),
        (pointers, operands_fit): (impl Iterator<Item = u64>, bool),
    ) -> Vec<u64> {
        self.write_canaries(launch);
        let Some(key) = self.settings.canary_key else {
            return Vec::new();
        };
        let is_picked = self.watches.first.pick(kind);
        let most = if self.settings.tags { MAX_WATCHED } else { 0 };
        let is_moot = operands_fit || most == 0 && self.shortfalls.contains(UNSEEN);
        if !self.canaries.has_blocks || !is_picked && is_moot {
            return Vec::new();
        }
        if self.is_crowded(launch.gpu) {
            self.poll();
        }
        let most = if self.is_crowded(launch.gpu) { 0 } else { most };
        let objects = self.objects.read();
        let owners = pointers
            .filter(|&at| !objects.is_tagged(at))
            .filter_map(|at| objects.owner(at));
        let live = owners.filter(|object| object.is_live());
        let mut bases = Vec::from_iter(live.map(|object| object.base));
        drop(objects);
        bases.sort_unstable();
        bases.dedup();
        // A word may be one that the kernel ignores. Only the block's own stream is sure to come
        // after its last user and before its next.
        let is_watched = |canary: &Canary| {
            canary.owner == Some(launch.stream.id) && (is_picked || canary.watched < most)
        };
        let (canaries, mut lacks_one) = (&mut self.canaries, false);
        bases.retain(|&base| {
            if let Some(canary) = canaries
                .unwritten
                .get(&base)
                .filter(|own| own.born.is_some())
            {
                let runs = || Vec::from_iter(canary.contents(&key));
                if is_watched(canary) && self.driver.write_in(launch.stream, &runs()) {
                    canaries.note_written(base, launch.point.position - 1);
                } else {
                    lacks_one = true;
                }
            }
            let Some(canary) = canaries
                .written
                .get_mut(&base)
                .filter(|own| own.born.is_some())
            else {
                return false;
            };
            let is_watched = is_watched(canary);
            if is_watched {
                canary.queued = Some((launch.point, launch.stream.parent));
                canary.watched += 1;
                (canary.unwatched)
                    .take_if(|earlier| self.timeline.precedes(*earlier, launch.stream.id));
            } else if !operands_fit {
                canary.unwatched = Some(launch.point);
            }
            is_watched
        });
        if lacks_one && !operands_fit {
            self.may_miss_write();
        }
        bases
    }

    fn is_crowded(&self, gpu: Gpu) -> bool {
        let scratch = self.watches.scratch.get(&gpu.ordinal);
        scratch.is_some_and(|scratch| SLOTS - scratch.free.len() as u64 >= MAX_QUEUED)
    }

    /// Tells the user if the canary at `base` is about to go before a launch that may change it has run.
    pub(super) fn mind_end(&mut self, base: u64) {
        let unwatched = self
            .canaries
            .written
            .get(&base)
            .and_then(|own| own.unwatched);
        if unwatched.is_some_and(|launch| !self.timeline.has_passed_now(launch)) {
            self.may_miss_write();
        }
    }

    /// Tells the user that a canary is lost, since the host could have read it only by waiting.
    pub(super) fn cannot_read(&mut self) {
        self.shortfall(
            UNSEEN,
            "the driver does not let the host map its memory, and the GPU is busy",
            "--blocking-launches catches that",
        );
    }

    fn may_miss_write(&mut self) {
        self.shortfall(
            UNSEEN,
            "its memory is reused before the GPU catches up",
            "--blocking-launches catches that",
        );
    }

    /// Has the stream of `launch` copy the canaries at `bases`. They are judged when the launch is done.
    #[cold]
    pub fn read_behind(&mut self, launch: Suspect, bases: Vec<u64>) {
        for base in bases {
            let canary = self.canaries.written.get(&base).cloned();
            let object = self.objects.read().at(base).cloned();
            let Some((canary, object)) = canary.zip(object) else {
                continue;
            };
            // Without memory for it, the canary is still read at its object's free.
            let Some(slot) = self.take_slot(launch.gpu) else {
                let canary = self.canaries.written.get_mut(&base);
                canary
                    .into_iter()
                    .for_each(|own| own.unwatched = Some(launch.point));
                continue;
            };
            let mut sides = canary.sides.iter().zip([slot, slot + SIDE_BYTES]);
            let is_queued = sides.all(|(side, to)| {
                side.is_empty() || self.driver.copy_in(launch.stream, to, side.clone())
            });
            let reading = Reading {
                canary,
                object,
                slot,
            };
            if is_queued {
                self.defer(After::Stream(launch.point), Freed::Reading(reading.into()));
            } else {
                self.return_slot(&reading);
            }
        }
    }

    /// Forgets the canary at `base`, which the stream of `launch` is about to unmap. True if that stream
    /// first copies it away.
    pub(super) fn read_last(&mut self, launch: Suspect, base: u64) -> bool {
        self.canaries.unwritten.remove(&base);
        let Some(canary) = self.canaries.written.get_mut(&base) else {
            return false;
        };
        canary.queued = Some((launch.point, launch.stream.parent));
        self.read_behind(launch, vec![base]);
        self.canaries.written.remove(&base);
        true
    }

    /// Judges a copy that has been made.
    pub(super) fn finish_reading(&mut self, reading: &Reading) {
        let places = [reading.slot, reading.slot + SIDE_BYTES];
        match self.damage(&reading.canary, places, Caller::GoesOn) {
            Some(Some(address)) => {
                self.tell_damage(&reading.canary, Some(reading.object.clone()), address)
            }
            Some(None) => {}
            None => self.cannot_read(),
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
