//! Segments: the memory that some allocator cuts into blocks, and the pieces that it is made of.

use std::collections::BTreeMap;
use std::ops::Range;

use gpusafe_mmu::{Allocator, Error, Piece, Vmm};
use rangemap::RangeSet;

use super::Heap;
use super::tag_map::{TAGS, TagMap};
use crate::objects::State;

/// A mapping of a segment from its first byte on. Its address is the tag of the objects in it.
pub struct Window {
    pub start: u64,
    /// The segment's addresses whose pieces it shows so far.
    pub shown: RangeSet<u64>,
    /// Those are all that the segment will ever have.
    pub is_whole: bool,
}

impl Window {
    /// Maps the `pieces` of `block` that it lacks, for a segment that starts at `home`.
    #[cold]
    pub fn show(
        &mut self,
        allocator: &mut Allocator<impl Vmm>,
        pieces: &BTreeMap<u64, Piece>,
        home: u64,
        block: &Range<u64>,
    ) -> Result<(), Error> {
        for (at, piece) in touching(pieces, block) {
            if !self.shown.contains(&at) {
                allocator.map_in_view(self.start, at - home + self.start, piece, None)?;
                self.shown.insert(at..at + piece.bytes);
            }
        }
        let is_shown = self.shown.gaps(block).next().is_none();
        is_shown
            .then_some(())
            .ok_or(Error::Unplaceable("its memory was mapped unseen"))
    }
}

fn touching(pieces: &BTreeMap<u64, Piece>, range: &Range<u64>) -> Vec<(u64, Piece)> {
    let below = pieces.range(..range.end).rev();
    let touched = below.take_while(|(at, piece)| **at + piece.bytes > range.start);
    let mut pieces: Vec<_> = touched.map(|(&at, &piece)| (at, piece)).collect();
    pieces.reverse();
    pieces
}

pub struct Segment {
    /// Where its own allocator has it.
    pub addresses: Range<u64>,
    /// Its pieces come and go.
    pub grows: bool,
    /// By tag. A growing segment has several sets.
    pub windows: Vec<Option<Window>>,
    pub tags: TagMap,
    first_tag: usize,
    /// The address of each permanent object, by the start of its block and its size.
    pub permanent: BTreeMap<(u64, u64), u64>,
}

impl Segment {
    /// A segment of one piece.
    pub fn whole(addresses: Range<u64>) -> Self {
        Self {
            addresses,
            grows: false,
            windows: Vec::new(),
            tags: TagMap::default(),
            first_tag: 0,
            permanent: BTreeMap::new(),
        }
    }

    pub fn growing(addresses: Range<u64>) -> Self {
        Self {
            grows: true,
            ..Self::whole(addresses)
        }
    }

    /// Each tag in turn.
    pub fn next_first_tag(&mut self) -> usize {
        self.first_tag = self.first_tag.wrapping_add(1);
        self.first_tag % TAGS
    }
}

impl<V: Vmm> Heap<V> {
    /// The start of the segment that holds `block`.
    #[inline]
    pub(super) fn segment_of(&self, block: &Range<u64>) -> Option<u64> {
        let (&start, segment) = self.segments.range(..=block.start).next_back()?;
        (block.end <= segment.addresses.end).then_some(start)
    }

    /// Makes a segment of the allocation that holds `block`, if it has its memory to itself.
    #[cold]
    pub(super) fn adopt_segment(&mut self, block: &Range<u64>) -> Option<u64> {
        let base = self.objects.read().owner(block.start)?.base;
        let backing = self
            .allocator
            .backing(base)
            .filter(|backing| backing.exclusive)?;
        let (start, piece) = (backing.start, backing.piece);
        self.pieces.insert(start, piece);
        (self.segments).insert(start, Segment::whole(start..start + piece.bytes));
        self.segment_of(block)
    }

    /// The pieces that `range` touches, by their first address.
    pub(super) fn pieces_of(&self, range: &Range<u64>) -> Vec<(u64, Piece)> {
        touching(&self.pieces, range)
    }

    /// Notes that the program has mapped `piece` at `address`, in a `reservation` that its caching
    /// allocator grows in.
    pub fn mapped(&mut self, reservation: Range<u64>, address: u64, piece: Piece) {
        self.pieces.insert(address, piece);
        (self.segments.entry(reservation.start)).or_insert_with(|| Segment::growing(reservation));
    }

    /// The device of the piece at `address`, if a segment has one there.
    pub fn device_of(&self, address: u64) -> Option<i32> {
        Some(
            self.pieces_of(&(address..address + 1))
                .first()?
                .1
                .gpu
                .ordinal,
        )
    }

    /// Notes that the program is giving up its reservation at `start`, in which nothing is mapped.
    pub fn unreserved(&mut self, start: u64) {
        let is_empty =
            |segment: &Segment| segment.grows && self.pieces_of(&segment.addresses).is_empty();
        if self.segments.get(&start).is_some_and(is_empty) {
            self.close_segment(start, State::Freed(Default::default()));
        }
    }

    /// Notes that the program is unmapping `addresses`.
    pub fn unmapped(&mut self, addresses: Range<u64>, state: State) {
        for piece in self.unmap_pieces(addresses, state) {
            self.allocator.forget(piece);
        }
    }

    /// Takes the pieces at `addresses` from all windows and views, and ends the objects in them.
    pub(super) fn unmap_pieces(&mut self, addresses: Range<u64>, state: State) -> Vec<Piece> {
        let pieces = self.pieces_of(&addresses);
        let Some(home) = self.segment_of(&addresses).filter(|_| !pieces.is_empty()) else {
            return Vec::new();
        };
        self.end_graphed(&addresses);
        self.close_views_of(&addresses, state);
        let Some(segment) = self.segments.get_mut(&home) else {
            return Vec::new();
        };
        segment
            .tags
            .release(&(addresses.start - home..addresses.end - home));
        segment
            .permanent
            .retain(|&(start, size), _| start + size <= addresses.start || addresses.end <= start);
        for window in segment.windows.iter_mut().flatten() {
            if window.shown.overlaps(&addresses) {
                window.shown.remove(addresses.clone());
                let shown =
                    addresses.start - home + window.start..addresses.end - home + window.start;
                self.objects.write().vacate(shown.clone(), state);
                self.allocator.unmap_in_view(window.start, shown);
            }
        }
        (pieces.into_iter())
            .filter_map(|(at, _)| self.pieces.remove(&at))
            .collect()
    }

    /// Ends the segment that starts at `home`, if there is one. No queued work may use it.
    pub(super) fn close_segment(&mut self, home: u64, state: State) {
        let Some(addresses) = self
            .segments
            .get(&home)
            .map(|segment| segment.addresses.clone())
        else {
            return;
        };
        self.unmap_pieces(addresses, state);
        for window in self
            .segments
            .remove(&home)
            .into_iter()
            .flat_map(|segment| segment.windows)
            .flatten()
        {
            self.objects.write().close_window(window.start, state);
            self.allocator.close_view(window.start);
        }
    }

    /// The one piece that holds the placed object at `base`, and the object's offset in it.
    pub fn backing(&self, base: u64) -> Option<(Piece, u64)> {
        let Some(loan) = self.loan(base) else {
            let backing = self.allocator.backing(base)?;
            return Some((backing.piece, base - backing.start));
        };
        match self.pieces_of(&loan.block)[..] {
            [(at, piece)] => Some((piece, loan.block.start + loan.offset - at)),
            _ => None,
        }
    }
}
