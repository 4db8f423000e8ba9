//! The lists that tell kernels which bytes of a window are in use.

use std::ops::Range;

use gpusafe_uapi::device::shadow::UNIT_BYTES;
use gpusafe_uapi::device::{Entry, LISTS, ListHeader};
use smallvec::SmallVec;

use super::TableWriter;

/// Some bytes of the tables: a header, and room for entries.
#[derive(Clone, Copy, Debug)]
struct Place {
    offset: u64,
    /// It has `UNIT_BYTES << order` bytes.
    order: usize,
}

impl Place {
    fn capacity(self) -> usize {
        (self.bytes().len() - size_of::<ListHeader>()) / size_of::<Entry>()
    }

    #[expect(clippy::cast_possible_truncation, reason = "it lies in the tables")]
    fn bytes(self) -> Range<usize> {
        self.offset as usize..(self.offset + (UNIT_BYTES << self.order)) as usize
    }

    fn entry(self, index: usize) -> usize {
        self.bytes().start + size_of::<ListHeader>() + index * size_of::<Entry>()
    }
}

/// Deals out places. A header stays a header of the same capacity for good, so a kernel that follows
/// an old entry still reads within the tables.
pub(super) struct Places {
    /// By order.
    free: Vec<Vec<u64>>,
    end: u64,
    /// Kernels can read the tables up to here.
    readable: u64,
}

impl Default for Places {
    fn default() -> Self {
        Self {
            free: Vec::new(),
            end: LISTS.start,
            readable: super::INITIAL_TABLE_BYTES,
        }
    }
}

/// The tables must first be made readable up to so many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TablesFull(pub u64);

impl Places {
    fn take(&mut self, order: usize) -> Result<Place, TablesFull> {
        if let Some(offset) = self.free.get_mut(order).and_then(Vec::pop) {
            return Ok(Place { offset, order });
        }
        let (offset, end) = (self.end, self.end + (UNIT_BYTES << order));
        if end > self.readable {
            return Err(TablesFull(end.next_power_of_two()));
        }
        self.end = end;
        Ok(Place { offset, order })
    }

    pub fn grown(&mut self, bytes: u64) {
        self.readable = bytes;
    }
}

/// The least range that holds both.
pub(super) fn hull(one: Range<u64>, other: Range<u64>) -> Range<u64> {
    one.start.min(other.start)..one.end.max(other.end)
}

fn end_of(entry: &Entry) -> u64 {
    entry.base + (entry.size & Entry::UNSTAMPED)
}

/// One window's list.
#[derive(Default)]
pub(super) struct List {
    entries: Vec<Entry>,
    version: u32,
    is_whole: bool,
    /// The last is in use. Running kernels may still read the others.
    places: SmallVec<[Place; 2]>,
}

impl List {
    /// See [`ListHeader::is_whole`].
    pub fn new(is_whole: bool) -> Self {
        Self {
            is_whole,
            ..Self::default()
        }
    }

    /// Makes room for one more entry than it has, and than `live`. `window` is its slot's entry.
    pub fn reserve(
        &mut self,
        tables: &mut TableWriter,
        window: Entry,
        live: usize,
    ) -> Result<(), TablesFull> {
        let old = self.places.last().copied();
        let most = self.entries.len().max(live) + 1;
        if old.is_some_and(|old| old.capacity() >= most) {
            return Ok(());
        }
        let place = tables.places.take(old.map_or(0, |old| old.order + 2))?;
        self.places.push(place);
        self.publish(tables, 0..self.entries.len());
        tables.set_entry(window.base, window.with_list(place.offset));
        Ok(())
    }

    /// Adds `range`, as one entry with those that it overlaps.
    pub fn add(&mut self, tables: &mut TableWriter, range: Range<u64>) {
        let indexes = self.overlapping(&range);
        let others = self.entries[indexes.clone()].iter();
        let whole = others.map(|own| own.base..end_of(own)).fold(range, hull);
        self.replace(tables, indexes, &[whole.into()]);
        // The entry may be the same, but a snapshot lacks it.
        self.touch(tables);
    }

    /// Replaces the entries that overlap `range` with what `live` gives for the bytes that they span.
    pub fn prune(
        &mut self,
        tables: &mut TableWriter,
        range: &Range<u64>,
        live: impl FnOnce(Range<u64>) -> Vec<Range<u64>>,
    ) {
        let indexes = self.overlapping(range);
        if !indexes.is_empty() {
            let span = self.entries[indexes.start].base..end_of(&self.entries[indexes.end - 1]);
            let live = Vec::from_iter(live(span).into_iter().map(Entry::from));
            self.replace(tables, indexes, &live);
        }
    }

    /// Gives `stamp` to the entries in `range` that have none, and whose bytes are `unused`.
    pub fn stamp(
        &mut self,
        tables: &mut TableWriter,
        range: &Range<u64>,
        stamp: u64,
        unused: impl Fn(Range<u64>) -> bool,
    ) {
        for index in self.overlapping(range) {
            let entry = &mut self.entries[index];
            if entry.size <= Entry::UNSTAMPED && unused(entry.base..end_of(entry)) {
                entry.size |= stamp;
                self.publish(tables, index..index + 1);
            }
        }
    }

    /// Removes the entries that lie wholly in `range`.
    pub fn drop_within(&mut self, tables: &mut TableWriter, range: &Range<u64>) {
        let first = (self.entries).partition_point(|entry| entry.base < range.start);
        let end = (self.entries).partition_point(|entry| end_of(entry) <= range.end);
        self.replace(tables, first..end.max(first), &[]);
    }

    /// Gives its places back. No kernel may be using its window.
    pub fn release(&mut self, tables: &mut TableWriter) {
        for Place { offset, order } in std::mem::take(self).places {
            let free = &mut tables.places.free;
            free.resize(free.len().max(order + 1), Vec::new());
            free[order].push(offset);
        }
    }

    fn overlapping(&self, range: &Range<u64>) -> Range<usize> {
        let first = (self.entries).partition_point(|entry| end_of(entry) <= range.start);
        let rest = self.entries[first..].iter();
        first..first + rest.take_while(|entry| entry.base < range.end).count()
    }

    fn replace(&mut self, tables: &mut TableWriter, indexes: Range<usize>, new: &[Entry]) {
        if self.entries[indexes.clone()] != *new {
            let moves_the_rest = indexes.len() != new.len();
            self.entries.splice(indexes.clone(), new.iter().copied());
            let end = if moves_the_rest {
                self.entries.len()
            } else {
                indexes.end
            };
            self.publish(tables, indexes.start..end);
        }
    }

    fn publish(&mut self, tables: &mut TableWriter, indexes: Range<usize>) {
        let Some(&place) = self.places.last() else {
            return;
        };
        assert!(self.entries.len() <= place.capacity(), "room is reserved");
        let count = u32::try_from(self.entries.len()).expect("the tables hold it");
        let entries = self.entries[indexes.clone()].iter().copied();
        self.version = self.version.wrapping_add(2);
        let header = ListHeader {
            version: self.version,
            count,
            is_whole: self.is_whole.into(),
        };
        let first = place.entry(indexes.start);
        tables.store_list(place.bytes().start, header, first, entries);
        self.touch(tables);
    }

    /// The part of the tables that it or a snapshot of it takes.
    pub fn bytes(&self) -> Range<usize> {
        (self.places.last()).map_or(0..0, |place| place.bytes())
    }

    /// Has all of it copied again, since a snapshot's entries need not lie where its own do.
    #[inline]
    pub fn touch(&self, tables: &mut TableWriter) {
        tables.touch_all(self.bytes());
    }
}
