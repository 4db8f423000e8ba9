//! The tables as one launch should see them.
//!
//! The host's tables serve all queued launches at once. They keep a freed object until earlier work is
//! done, and gain later ones before a launch runs. A *snapshot* has the objects that are live now.

use std::mem::offset_of;
use std::ops::{Range, RangeInclusive};

use gpusafe_uapi::device::{Entry, ListHeader};

use super::{Registry, TableWriter};

/// The last positions at which the host's tables differed from a launch's snapshot.
#[derive(Default)]
pub(super) struct Changes {
    /// An object was made.
    born: u64,
    /// They had a freed one.
    freed: u64,
    /// The launches with lookups before this one may read them in place of a snapshot.
    inexact_end: u64,
    /// One of those may have found an object there that was made after it.
    has_shown_later: bool,
}

/// Puts `value` at `offset` of the tables, if that is in the `bytes` that stand for them from `start` on.
fn patch(bytes: &mut [u8], start: usize, offset: usize, value: &[u8]) {
    let place = (offset.checked_sub(start)).and_then(|at| bytes.get_mut(at..at + value.len()));
    if let Some(place) = place {
        place.copy_from_slice(value);
    }
}

fn entry_bytes(entry: Entry) -> [u8; size_of::<Entry>()] {
    (u128::from(entry.size) << 64 | u128::from(entry.base)).to_le_bytes()
}

impl Registry {
    /// Fills `bytes` with those of a snapshot, from `start` on. Both ends lie between entries.
    pub(crate) fn read_snapshot(&self, start: usize, bytes: &mut [u8]) {
        self.tables.read(start, bytes);
        let end = start + bytes.len();
        let meets = |list: Range<usize>| list.start < end && start < list.end;
        for window in self.unpruned().filter(|own| meets(own.list.bytes())) {
            let (header, entries) = (window.list.bytes().start, window.entries());
            let count = u32::try_from(entries.len()).expect("the tables hold it");
            let field = header + offset_of!(ListHeader, count);
            patch(bytes, start, field, &count.to_le_bytes());
            let offsets = (header + size_of::<ListHeader>()..).step_by(size_of::<Entry>());
            for (offset, entry) in offsets.zip(entries) {
                patch(bytes, start, offset, &entry_bytes(entry));
            }
        }
        for &base in &self.outdated {
            let offset = TableWriter::slot_offset(base);
            if (start..end).contains(&offset)
                && let Some(object) = self.at(base)
            {
                let size = object.size | if object.is_live() { 0 } else { Entry::DEAD };
                patch(bytes, start, offset, &entry_bytes(Entry { base, size }));
            }
        }
    }

    /// Counts as changed the bytes in which a snapshot differs from the host's tables.
    pub(crate) fn touch_differences(&mut self) {
        let lists = self.unpruned().map(|window| window.list.bytes());
        for bytes in lists.collect::<Vec<_>>() {
            self.tables.touch_all(bytes);
        }
        for &base in &self.outdated {
            self.tables.touch(TableWriter::slot_offset(base));
        }
    }

    /// Notes that the entry of the object with guard pages at `base` allows more than that does.
    pub(crate) fn outdate(&mut self, base: u64) {
        if self.outdated.insert(base) {
            self.tables.touch(TableWriter::slot_offset(base));
        }
    }

    /// Lets snapshots have that entry as it is.
    #[inline]
    pub(super) fn update(&mut self, base: u64) {
        if self.outdated.remove(&base) {
            self.changes.freed = self.positions.now();
            self.tables.touch(TableWriter::slot_offset(base));
        }
    }

    /// Before freed objects leave the lists.
    pub(super) fn note_pruning(&mut self) {
        if !self.unpruned.is_empty() {
            self.changes.freed = self.positions.now();
        }
    }

    fn has_freed(&self) -> bool {
        !self.unpruned.is_empty() || !self.outdated.is_empty()
    }

    /// Notes that an object is made at the position `now`.
    #[inline]
    pub(super) fn note_birth(&mut self, now: u64) {
        let changes = &mut self.changes;
        changes.born = now;
        changes.has_shown_later |= changes.inexact_end > self.positions.settled();
    }

    /// Notes that the last of these `launches` got no snapshot, and may spoil those of the others.
    pub(crate) fn note_inexact(&mut self, launches: RangeInclusive<u64>) {
        let changes = &mut self.changes;
        changes.inexact_end = changes.inexact_end.max(launches.end() + 1);
        changes.has_shown_later |= changes.born > self.positions.settled().max(*launches.start());
    }

    /// Whether such a launch may have been allowed an object that was made after it.
    pub fn has_shown_later(&self) -> bool {
        self.changes.has_shown_later
    }

    /// Likewise, or whether the one at `position` is such and may be allowed the bytes of freed objects.
    #[inline]
    pub fn misleads(&self, position: u64) -> bool {
        self.changes.has_shown_later || self.changes.inexact_end > position && self.has_freed()
    }

    /// Whether the host's tables may have allowed a launch from `position` on an object that was freed before it.
    pub fn has_kept_freed(&self, position: u64) -> bool {
        self.has_freed() || self.changes.freed > position
    }

    /// Likewise one that was made after it.
    pub fn has_gained_later(&self, position: u64) -> bool {
        self.changes.born > position
    }
}
