//! Keyed bytes in the slack at both ends of a placed object, where guard pages cannot reach.
//!
//! Exact checks protect the slack already, so canaries are written only when a kernel without
//! them is about to run. They are read while kernels run, at free, and when a context ends.
//! [`super::watches`] has streams do so where the host cannot.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use gpusafe_mmu::Vmm;
use rustc_hash::FxHashMap;

use super::free::Freed;
use super::watches::Suspect;
use super::{Heap, Notice};
use crate::driver::{ContextHandle, StreamId};
use crate::objects::Object;
use crate::timeline::{Point, Waits};

/// The most bytes on each side.
pub const SIDE_BYTES: u64 = 512;
/// Objects that one round of the background scan reads. The first read of a large one takes a millisecond.
const SCAN_STEP: usize = 4;

/// Whether the call in which a canary is read would wait for the GPU without gpusafe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Waits,
    GoesOn,
}

#[derive(Clone)]
pub struct Canary {
    base: u64,
    size: u64,
    pub sides: [Range<u64>; 2],
    pub device: i32,
    /// The stream in whose order its bytes are reused, if that is known.
    pub owner: Option<StreamId>,
    /// If it lies in a block, the work before this position may use its bytes for an earlier object.
    pub born: Option<u64>,
    /// The last work with which a stream writes or reads it, and the context of that.
    pub queued: Option<(Point, ContextHandle)>,
    /// Its write, if that is in gpusafe's own stream.
    write: Option<Point>,
    /// Around how many launches its owner has read it.
    pub watched: u32,
    /// The last that was given its object, and behind which none did.
    pub unwatched: Option<Point>,
    /// The position at which it was written.
    written_at: u64,
    /// The launches before this position were done when it was last seen whole.
    since: u64,
}

impl Canary {
    /// None if `object` has no slack.
    fn of(object: &Object) -> Option<Self> {
        let head = object
            .base
            .saturating_sub(SIDE_BYTES)
            .max(object.extent.start)..object.base;
        let tail = object.end()..(object.end() + SIDE_BYTES).min(object.extent.end);
        (!head.is_empty() || !tail.is_empty()).then_some(Self {
            base: object.base,
            size: object.size,
            sides: [head, tail],
            device: object.device,
            written_at: 0,
            since: 0,
            owner: None,
            born: None,
            write: None,
            watched: 0,
            unwatched: None,
            queued: None,
        })
    }

    /// Each side's first address and bytes. None is 0x00 or 0xff, the likeliest stray values.
    pub fn contents(&self, key: &[u8; 32]) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let mut hasher = blake3::Hasher::new_keyed(key);
        let mut stream = hasher
            .update(&self.base.to_le_bytes())
            .update(&self.size.to_le_bytes())
            .finalize_xof();
        self.sides
            .iter()
            .filter(|side| !side.is_empty())
            .map(move |side| {
                let mut bytes = vec![0; side.clone().count()];
                stream.fill(&mut bytes);
                bytes
                    .iter_mut()
                    .for_each(|byte| *byte = (*byte | 0x80) & 0xfe);
                (side.start, bytes)
            })
    }
}

/// A canary that was overwritten.
#[derive(Clone, Debug)]
pub struct Damage {
    /// Whose it is.
    pub object: Option<Object>,
    /// The changed byte nearest to that.
    pub address: u64,
    /// The launch that did it has this position or a later one.
    pub since: u64,
}

#[derive(Default)]
pub struct Canaries {
    pub unwritten: BTreeMap<u64, Canary>,
    pub written: BTreeMap<u64, Canary>,
    /// The bases of those whose damage has been told.
    told: BTreeSet<u64>,
    /// By device, the last writes in gpusafe's own stream, until they are known to be done.
    writes: FxHashMap<i32, Point>,
    /// Some have lain in blocks.
    pub has_blocks: bool,
    /// Where the background scan goes on.
    cursor: u64,
    /// The position after the last launch without exact checks.
    suspects_end: u64,
}

impl Canaries {
    pub fn note_written(&mut self, base: u64, position: u64) -> Option<&mut Canary> {
        let mut canary = self.unwritten.remove(&base)?;
        (canary.written_at, canary.since) = (position, position);
        self.written.insert(base, canary);
        self.written.get_mut(&base)
    }
}

impl<V: Vmm> Heap<V> {
    /// Gives `object` a canary. If it has a block, `owner` is the stream in which that is reused.
    pub(super) fn add_canary(&mut self, object: &Object, has_block: bool, owner: Option<StreamId>) {
        let Some(mut canary) = self.settings.canary_key.and_then(|_| Canary::of(object)) else {
            return;
        };
        let positions = self.timeline.positions();
        (canary.owner, canary.born) = (owner, has_block.then(|| positions.now()));
        if canary.born > Some(positions.settled()) {
            self.timeline.poll();
        }
        self.canaries.has_blocks |= has_block;
        self.canaries.told.remove(&object.base);
        self.canaries.unwritten.insert(object.base, canary);
    }

    /// Has the missing canaries on its GPU written before `launch`, if no queued work uses their bytes.
    #[inline]
    pub(super) fn write_canaries(&mut self, launch: Suspect) {
        let (device, position) = (launch.gpu.ordinal, launch.point.position - 1);
        self.canaries.suspects_end = self.canaries.suspects_end.max(position + 1);
        if let Some(key) = self.settings.canary_key
            && !self.canaries.unwritten.is_empty()
        {
            self.write_in_blocks(device, position, &key);
            self.queue_writes(device, position, &key);
        }
        if self.has_queued_writes()
            && let Some(&point) = self.canaries.writes.get(&device)
            && !self.timeline.precedes(point, launch.stream.id)
        {
            self.timeline.insert_dependency(point, launch.stream);
        }
    }

    /// The host writes these itself, since a block may go to any stream right after its free.
    fn write_in_blocks(&mut self, device: i32, position: u64, key: &[u8; 32]) -> Option<()> {
        let settled = self.timeline.positions().settled();
        let due = (self.canaries.unwritten.values()).filter(|canary| {
            canary.device == device && canary.born.is_some_and(|born| born <= settled)
        });
        for base in Vec::from_iter(due.map(|canary| canary.base)) {
            for (address, bytes) in self.canaries.unwritten[&base].contents(key) {
                self.allocator.write(address, &bytes).ok()?;
            }
            self.canaries.note_written(base, position);
        }
        Some(())
    }

    /// Has gpusafe's own stream write the others, which spares their memory an export. Their frees can wait for that.
    fn queue_writes(&mut self, device: i32, position: u64, key: &[u8; 32]) -> Option<()> {
        let due = (self.canaries.unwritten.values())
            .filter(|canary| canary.device == device && canary.born.is_none());
        due.clone().next()?;
        let stream = self.driver.own_stream(device)?;
        let runs = Vec::from_iter(due.clone().flat_map(|own| own.contents(key)));
        let queuing = self.timeline.queue(stream);
        self.driver.write_in(stream, &runs).then_some(())?;
        self.canaries.writes.insert(device, queuing.point());
        for base in Vec::from_iter(due.map(|canary| canary.base)) {
            let canary = self.canaries.note_written(base, position)?;
            canary.write = Some(queuing.point());
            canary.queued = Some((queuing.point(), stream.parent));
        }
        Some(())
    }

    /// Whether gpusafe's own stream may have canaries yet to write, after asking the driver.
    #[inline]
    pub(super) fn has_queued_writes(&mut self) -> bool {
        if !self.canaries.writes.is_empty() {
            (self.canaries.writes).retain(|_, point| !self.timeline.has_passed_now(*point));
        }
        !self.canaries.writes.is_empty()
    }

    /// Whether that of the object at `base` may be among those.
    #[inline]
    pub(super) fn is_being_written(&self, base: u64) -> bool {
        !self.canaries.writes.is_empty()
            && (self.canaries.written.get(&base).and_then(|own| own.write))
                .is_some_and(|write| !self.timeline.has_passed(write))
    }

    /// Before the framework has the block of the tensor at `address` back, and may hand it to any stream.
    pub(super) fn end_canary(&mut self, address: u64) {
        self.poll_canary(address);
        self.remove_canary(address, Caller::GoesOn);
    }

    /// Before a free: asks whether the streams are done with the canary at `base`.
    #[inline]
    pub(super) fn poll_canary(&self, base: u64) {
        let queued = self.canaries.written.get(&base).and_then(|own| own.queued);
        if let Some((point, _)) = queued {
            self.timeline.has_passed_now(point);
        }
    }

    /// Tells that the byte at `address` of `canary` has changed, unless another has been told of.
    pub(super) fn tell_damage(&mut self, canary: &Canary, object: Option<Object>, address: u64) {
        self.canaries.written.remove(&canary.base);
        if self.canaries.told.insert(canary.base) {
            self.notices.push(Notice::Damage(Damage {
                object,
                address,
                since: canary.since,
            }));
        }
    }

    /// Fills `bytes` from `address` on `device`. False if that could only be done by waiting for the program's work.
    ///
    /// CUDA's copy may stand behind that work, in a hardware queue that they share. But it needs no export.
    fn read(&mut self, device: i32, address: u64, bytes: &mut [u8], caller: Caller) -> bool {
        let bearable = (caller == Caller::Waits).then_some(Waits::Unknown);
        let copy = |bytes: &mut [u8]| {
            self.timeline.unfinished() <= bearable && self.driver.read(device, address, bytes)
        };
        match caller {
            Caller::Waits => copy(bytes) || self.allocator.read(address, bytes).is_ok(),
            Caller::GoesOn => self.allocator.read(address, bytes).is_ok() || copy(bytes),
        }
    }

    /// The changed byte nearest to the object of `canary`, whose sides lie at `places`. None if it cannot be read.
    pub(super) fn damage(
        &mut self,
        canary: &Canary,
        places: [u64; 2],
        caller: Caller,
    ) -> Option<Option<u64>> {
        for (address, expected) in canary.contents(&self.settings.canary_key?) {
            let mut found = vec![0; expected.len()];
            let start = places[usize::from(address >= canary.base)];
            (self.read(canary.device, start, &mut found, caller)).then_some(())?;
            let changed = (address..)
                .zip(found.iter().zip(&expected))
                .filter(|(_, (found, expected))| found != expected);
            if let Some(nearest) = changed
                .map(|(address, _)| address)
                .min_by_key(|address| address.abs_diff(canary.base))
            {
                return Some(Some(nearest));
            }
        }
        Some(None)
    }

    /// Reads the written canary at `base`, if some launch may have changed it. The `last` reading does not rely
    /// on the earlier ones. False if it cannot be read.
    fn verify(&mut self, base: u64, last: bool, caller: Caller) -> bool {
        let settled = self.timeline.positions().settled();
        let suspect = self.canaries.written.get(&base).filter(|canary| {
            let since = if last {
                canary.written_at
            } else {
                canary.since
            };
            since < self.canaries.suspects_end
                && (canary.queued).is_none_or(|(point, _)| self.timeline.has_passed(point))
        });
        let Some(canary) = suspect.cloned() else {
            return true;
        };
        let places = canary.sides.clone().map(|side| side.start);
        match self.damage(&canary, places, caller) {
            Some(Some(address)) => {
                let object = self.objects.read().at(base).cloned();
                self.tell_damage(&canary, object, address);
            }
            Some(None) => {
                let own = self.canaries.written.entry(base);
                own.and_modify(|own| own.since = own.since.max(settled));
            }
            None => return false,
        }
        true
    }

    /// Verifies and forgets the canary of an object whose slack is about to be another's, or unmapped.
    pub(super) fn remove_canary(&mut self, base: u64, caller: Caller) {
        if self.canaries.unwritten.remove(&base).is_none() {
            self.mind_end(base);
            if !self.verify(base, true, caller) {
                self.cannot_read();
            }
            self.canaries.written.remove(&base);
        }
    }

    /// Verifies all canaries on `device`, which the caller has waited for.
    pub fn verify_canaries(&mut self, device: i32) {
        self.timeline.poll();
        self.poll();
        // Those that are done outlast the context that they were made in.
        for canary in self.canaries.written.values_mut() {
            (canary.queued).take_if(|(point, _)| self.timeline.has_passed(*point));
        }
        let here = self
            .canaries
            .written
            .values()
            .filter(|canary| canary.device == device);
        for base in Vec::from_iter(here.map(|canary| canary.base)) {
            self.verify(base, true, Caller::Waits);
        }
    }

    /// Ends the work of `context` on the timeline. What its streams were to do with canaries is forgotten first,
    /// since after a fault they never did.
    pub fn end_work(&mut self, context: ContextHandle) {
        let is_lost = |canary: &Canary| canary.queued.is_some_and(|(_, own)| own == context);
        self.canaries.written.retain(|_, canary| !is_lost(canary));
        for pending in std::mem::take(&mut self.pending) {
            match &pending.freed {
                Freed::Reading(reading) if is_lost(&reading.canary) => self.return_slot(reading),
                _ => self.pending.push_back(pending),
            }
        }
        self.timeline.context_ended(context);
    }

    /// Verifies the next few canaries, in the background. Those in blocks are too many for that.
    pub fn scan_canaries(&mut self) {
        self.has_queued_writes();
        let rest = self.canaries.written.range(self.canaries.cursor..);
        let scanned = rest.filter(|(_, canary)| canary.born.is_none());
        let next: Vec<u64> = scanned.map(|(&base, _)| base).take(SCAN_STEP).collect();
        self.canaries.cursor = next.get(SCAN_STEP - 1).map_or(0, |last| last + 1);
        for base in next {
            self.verify(base, false, Caller::GoesOn);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Source;

    fn canary(base: u64, size: u64) -> Canary {
        let object = Object::new(base, size, Source::Device, Default::default());
        Canary::of(&Object {
            extent: 4096..8192,
            ..object
        })
        .unwrap()
    }

    #[test]
    fn sides_stay_within_the_slack() {
        assert_eq!(canary(4096, 4000).sides, [4096..4096, 8096..8192]);
        assert_eq!(canary(7680, 512).sides, [7168..7680, 8192..8192]);
    }

    #[test]
    fn contents_depend_on_key_address_and_size() {
        let tail = |key, base, size| {
            canary(base, size).contents(&[key; 32]).last().unwrap().1[..16].to_vec()
        };
        let plain = tail(1, 4096, 100);
        assert!(plain.iter().all(|&byte| byte != 0 && byte != 0xff));
        for other in [tail(2, 4096, 100), tail(1, 4608, 100), tail(1, 4096, 101)] {
            assert_ne!(plain, other);
        }
    }
}
