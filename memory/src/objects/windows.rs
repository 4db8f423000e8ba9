//! The objects in a window: one more mapping of a whole segment, whose address serves as a tag.

use std::ops::Range;

use gpusafe_plan::{Gaps, Neighbours, Resolved};
use gpusafe_uapi::device::{Entry, TAG_REACH_BYTES};

use super::lists::{List, TablesFull, hull};
use super::registry::Slot;
use super::{Extents, Object, Registry, State, TableWriter};
use crate::timeline::Positions;

const REACH: u64 = TAG_REACH_BYTES as u64;

pub(super) struct Window {
    pub id: u64,
    entry: Entry,
    /// Where the segment's own allocator has the window's first byte.
    home: u64,
    /// Live objects, and the last that was freed in each place.
    pub records: Extents,
    /// The live ones again, in order and close together, for launches.
    live: Vec<Live>,
    pub list: List,
    /// Spans the freed objects that are still in the list. No work from this position on may use one.
    freed: Option<(Range<u64>, u64)>,
    /// Spans those of them that have no stamp.
    unstamped: Option<Range<u64>>,
}

struct Live {
    base: u64,
    end: u64,
    extent_end: u64,
}

fn surroundings(range: &Range<u64>) -> Range<u64> {
    range.start - 2 * REACH..range.end + 2 * REACH
}

impl Window {
    /// How many live objects lie below `address`, and the one that it is in or near.
    #[inline]
    fn locate(&self, address: u64) -> (usize, Option<&Live>) {
        let below = (self.live).partition_point(|own| own.extent_end + REACH <= address);
        let own = self.live.get(below);
        (below, own.filter(|own| own.base < address + REACH))
    }

    /// That live object, or else the freed one that `address` is in.
    #[inline]
    pub fn owner(&self, address: u64) -> Option<&Object> {
        let (_, own) = self.locate(address);
        own.map_or_else(
            || self.records.owner(address),
            |own| self.records.at(own.base),
        )
    }

    #[inline]
    pub fn resolve(&self, pointer: u64) -> Resolved {
        let (below, own) = self.locate(pointer);
        let (base, end, resolved) = match own {
            Some(&Live { base, end, .. }) => (base, end, Resolved::live(base, end - base)),
            None => {
                let Some(freed) = self.records.owner(pointer) else {
                    return Resolved::dead(0);
                };
                // Checks trust a root only near its base, and a view may start far from its object's.
                // No live object may be near, since the pointer may be a biased one to that.
                let clear =
                    (below.checked_sub(1)).map_or(0, |own| self.live[own].extent_end + REACH);
                let base = freed.base.max((pointer - 16) & !15).max(clear);
                (base, base, Resolved::dead(base))
            }
        };
        let before = below.checked_sub(1).map(|index| self.live[index].end);
        let after = (self.live.get(below + usize::from(own.is_some()))).map(|next| next.base);
        if (before, after, pointer) == (None, None, base) {
            return resolved.among(Neighbours::Chunks(Gaps::ENDLESS));
        }
        let first = before.unwrap_or(self.entry.base - REACH);
        let last = after.unwrap_or(self.entry.base + self.entry.size + REACH);
        resolved.among(Neighbours::Chunks(Gaps {
            below: Gaps::side(base - first),
            above: Gaps::side(last - end),
        }))
    }

    /// The entries of its live objects.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = Entry> {
        self.live.iter().map(|own| Entry::from(own.base..own.end))
    }

    /// Notes that the object at `extent` has just ended. True if the list had no other freed one.
    #[inline]
    pub fn ended(
        &mut self,
        tables: &mut TableWriter,
        extent: Range<u64>,
        positions: &Positions,
    ) -> bool {
        if let Ok(index) = (self.live).binary_search_by_key(&extent.start, |own| own.base) {
            self.live.remove(index);
        }
        self.list.touch(tables);
        let is_first = self.freed.is_none();
        let now = positions.now();
        // Earlier frees need not wait for this one, whose entry must stay.
        if self
            .freed
            .as_ref()
            .is_some_and(|&(_, position)| position < now)
        {
            self.prune(tables, positions.settled(), Some(extent.start));
        }
        self.unstamped = Some(self.unstamped.take().into_iter().fold(extent.clone(), hull));
        let earlier = self.freed.take().map(|(span, _)| span);
        self.freed = Some((earlier.into_iter().fold(extent, hull), now));
        is_first
    }

    /// Takes the freed objects out of the list, but the one at `kept`, if all work before their
    /// frees is `settled`. True if none is left.
    fn prune(&mut self, tables: &mut TableWriter, settled: u64, kept: Option<u64>) -> bool {
        if let Some((range, _)) = self.freed.take_if(|(_, position)| *position <= settled) {
            self.unstamped = None;
            self.list.prune(tables, &range, |span| {
                let live = self
                    .records
                    .within(&span)
                    .filter(|object| object.is_live() || Some(object.base) == kept);
                let bytes = live.map(|object| object.base..object.end());
                bytes.filter(|bytes| bytes.end > span.start).collect()
            });
        }
        self.freed.is_none()
    }
}

impl Registry {
    #[inline]
    fn window(&self, address: u64) -> Option<&Window> {
        match self.slots.get(&self.slot(address)?)? {
            Slot::Window(window) => Some(window),
            Slot::Object(_) => None,
        }
    }

    #[inline]
    fn window_mut(&mut self, address: u64) -> Option<(&mut Window, &mut TableWriter)> {
        match self.slots.get_mut(&self.slot(address)?)? {
            Slot::Window(window) => Some((window, &mut self.tables)),
            Slot::Object(_) => None,
        }
    }

    /// Whether `address` is in the slot of a window.
    pub fn is_tagged(&self, address: u64) -> bool {
        self.window(address).is_some()
    }

    /// The block that the tagged object at `base` has, and its record, unless that is permanent.
    #[inline]
    pub(crate) fn tagged_block(&self, base: u64) -> Option<(Range<u64>, &Object)> {
        let window = self.window(base)?;
        let object = window.records.at(base).filter(|object| !object.permanent)?;
        let start = base - window.entry.base + window.home;
        Some((start..start + (object.extent.end - base), object))
    }

    /// Adds a window at `addresses`, for a segment that starts at `home`. If it `is_whole`, all of it
    /// is mapped before it gets an object.
    pub fn open_window(&mut self, addresses: Range<u64>, home: u64, is_whole: bool) {
        let Some(slot) = self.slot(addresses.start) else {
            return;
        };
        let window = Window {
            id: self.new_id(),
            entry: addresses.into(),
            home,
            records: Extents::default(),
            live: Vec::new(),
            list: List::new(is_whole),
            freed: None,
            unstamped: None,
        };
        self.occupy(slot, Slot::Window(Box::new(window)));
    }

    /// The start of the window whose slot holds `address`, and that of its segment.
    pub(crate) fn window_at(&self, address: u64) -> Option<(u64, u64)> {
        self.window(address)
            .map(|window| (window.entry.base, window.home))
    }

    /// Makes room for one more object in the list of the window at `address`.
    #[inline]
    pub fn reserve_entry(&mut self, address: u64) -> Result<(), TablesFull> {
        self.window_mut(address).map_or(Ok(()), |(window, tables)| {
            window.list.reserve(tables, window.entry, window.live.len())
        })
    }

    /// Adds a live object to a window that has room. True if permanent objects were there or beside it,
    /// whose record it now shares.
    #[inline]
    pub fn insert_tagged(&mut self, mut object: Object) -> bool {
        self.admit(&mut object);
        let slot = self
            .slot(object.base)
            .and_then(|slot| self.slots.get_mut(&slot));
        let Some(Slot::Window(window)) = slot else {
            return false;
        };
        let mut displaced = smallvec::SmallVec::<[u64; 4]>::new();
        let (near, mut merged) = (surroundings(&object.extent), 0);
        for other in window.records.overlapping_from_last(near) {
            if other.is_live() {
                let (base, end) = (object.base.min(other.base), object.end().max(other.end()));
                object.extent = base..object.extent.end.max(other.extent.end);
                (object.base, object.size, object.permanent) = (base, end - base, true);
                merged += 1;
            }
            displaced.push(other.base);
        }
        // A loop's tensors come back to the same places, and the map keeps its shape for those.
        for base in displaced.into_iter().filter(|&base| base != object.base) {
            let overlaps =
                |other: &Object| other.base < object.extent.end && object.base < other.extent.end;
            if let Some(old) = window.records.remove_if(base, overlaps) {
                self.former.remember(old);
            }
        }
        let first = window.live.partition_point(|own| own.base < object.base);
        window.live.drain(first..first + merged);
        let live = Live {
            base: object.base,
            end: object.end(),
            extent_end: object.extent.end,
        };
        window.live.insert(first, live);
        window.list.add(&mut self.tables, object.base..object.end());
        if let Some(old) = window.records.replace(object) {
            self.former.remember(old);
        }
        merged != 0
    }

    /// Lets the lists have the first `bytes` of the tables.
    pub(crate) fn tables_grown(&mut self, bytes: u64) {
        self.tables.places.grown(bytes);
    }

    /// Ends the objects at `addresses` of a window, whose memory has gone.
    pub(crate) fn vacate(&mut self, addresses: Range<u64>, state: State) {
        let records = self.window(addresses.start).map(|window| &window.records);
        let within = records
            .iter()
            .flat_map(|records| records.within(&addresses));
        let live = within.filter(|object| object.is_live());
        for base in live.map(|object| object.base).collect::<Vec<_>>() {
            self.end(base, state);
        }
        if let Some((window, tables)) = self.window_mut(addresses.start) {
            // An entry that reaches out of these addresses may stand for other objects too.
            window.list.drop_within(tables, &addresses);
        }
    }

    /// Ends the window at `start`. Its records stay for a while, for reports.
    pub(crate) fn close_window(&mut self, start: u64, state: State) {
        self.vacate(start..u64::MAX, state);
        let Some((window, tables)) = self.window_mut(start) else {
            return;
        };
        tables.set_entry(start, Entry::default());
        window.list.release(tables);
        let (id, records) = (window.id, window.records.len());
        self.remember(start, id, 1 + records);
    }

    /// The windows whose lists still have freed objects.
    pub(super) fn unpruned(&self) -> impl Iterator<Item = &Window> {
        self.unpruned.iter().filter_map(|&at| self.window(at))
    }

    /// Whether some freed objects in a list have no stamp.
    pub(crate) fn has_unstamped(&self) -> bool {
        self.unpruned().any(|window| window.unstamped.is_some())
    }

    /// Gives `stamp` to the listed objects that were freed before the work at `position` was queued.
    pub(crate) fn stamp(&mut self, position: u64, stamp: u64) {
        for index in 0..self.unpruned.len() {
            if let Some((window, tables)) = self.window_mut(self.unpruned[index])
                && (window.freed.as_ref()).is_some_and(|&(_, last)| last <= position)
                && let Some(span) = window.unstamped.take()
            {
                let unused = |bytes| !window.records.within(&bytes).any(Object::is_live);
                window.list.stamp(tables, &span, stamp, unused);
            }
        }
    }

    /// Whether kernels may still be allowed objects that the program has freed.
    #[inline]
    pub fn has_unsettled(&self) -> bool {
        !self.unpruned.is_empty() || !self.freed_nodes.is_empty()
    }

    /// Takes from kernels the freed objects that no queued work may use any more.
    pub fn settle(&mut self) {
        let settled = self.positions.settled();
        self.note_pruning();
        let mut unpruned = std::mem::take(&mut self.unpruned);
        unpruned.retain(|&address| {
            (self.window_mut(address))
                .is_some_and(|(window, tables)| !window.prune(tables, settled, None))
        });
        self.unpruned = unpruned;
        self.settle_nodes(settled);
    }
}
