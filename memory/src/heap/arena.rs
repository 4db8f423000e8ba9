//! The memory that gpusafe cuts into blocks itself: small allocations, and stream-ordered ones.
//!
//! An arena is a range of made-up addresses, and gets physical pieces where blocks need them. The
//! program sees a block only through a window or a guarded view.

use std::ops::Range;

use gpusafe_mmu::{Error, Gpu, Vmm};
use gpusafe_uapi::address::WINDOW_BYTES;

use super::free_ranges::FreeRanges;
use super::segments::Segment;
use super::{Heap, LARGEST_SMALL};
use crate::driver::StreamInfo;
use crate::objects::State;
use crate::timeline::Point;

/// The first made-up address, which is above all real ones.
const FIRST: u64 = 1 << 60;
/// Each arena has so many.
const BYTES: u64 = 1 << 40;
/// CUDA's own pools grow in these steps.
pub const LARGE_PIECE_BYTES: u64 = 32 << 20;

pub struct Arena {
    gpu: Gpu,
    start: u64,
    /// Each piece is then a segment of its own, which keeps the lists of its windows short.
    small: bool,
    free: FreeRanges,
    /// The bytes of its pieces, and of its blocks.
    held: u64,
    used: u64,
    /// Bytes freed since it was last trimmed.
    freed: u64,
}

impl Arena {
    fn piece_bytes(&self) -> u64 {
        if self.small {
            WINDOW_BYTES
        } else {
            LARGE_PIECE_BYTES
        }
    }

    pub fn awaits_the_gpu(&self) -> bool {
        self.free.owned().next().is_some()
    }

    /// The starts of the pieces that `range` touches.
    fn pieces(&self, range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
        let step = self.piece_bytes();
        (range.start / step..range.end.div_ceil(step)).map(move |index| index * step)
    }
}

pub fn is_in_arena(address: u64) -> bool {
    address >= FIRST
}

impl<V: Vmm> Heap<V> {
    fn arena_for(&mut self, gpu: Gpu, small: bool) -> usize {
        let known = (self.arenas.iter()).position(|arena| (arena.gpu, arena.small) == (gpu, small));
        known.unwrap_or_else(|| {
            let start = FIRST + self.arenas.len() as u64 * BYTES;
            let mut free = FreeRanges::default();
            if !small {
                free.insert(start..start + BYTES, None);
                (self.segments).insert(start, Segment::growing(start..start + BYTES));
            }
            self.arenas.push(Arena {
                gpu,
                start,
                small,
                free,
                held: 0,
                used: 0,
                freed: 0,
            });
            self.arenas.len() - 1
        })
    }

    /// Takes a block that no earlier work can be using by the time that `stream` gets to it, or
    /// without a stream, now.
    pub(super) fn take_block(
        &mut self,
        gpu: Gpu,
        bytes: u64,
        stream: Option<StreamInfo>,
    ) -> Result<Range<u64>, Error> {
        let index = self.arena_for(gpu, bytes <= LARGEST_SMALL);
        let arena = &self.arenas[index];
        let own = stream.and_then(|stream| arena.free.fitting(Some(stream.id), bytes).next());
        let is_backed = |range: &Range<u64>| {
            (arena.pieces(&(range.start..range.start + bytes)))
                .all(|at| self.pieces.contains_key(&at))
        };
        let ready = own.or_else(|| arena.free.fitting(None, bytes).next());
        let start = match ready.filter(|range| arena.small || is_backed(range)) {
            Some(range) => range.start,
            None => self.find_room(index, bytes, stream)?,
        };
        let arena = &mut self.arenas[index];
        arena.free.take(&(start..start + bytes));
        arena.used += bytes;
        Ok(start..start + bytes)
    }

    #[cold]
    fn find_room(
        &mut self,
        index: usize,
        bytes: u64,
        stream: Option<StreamInfo>,
    ) -> Result<u64, Error> {
        if self.arenas[index].awaits_the_gpu() {
            self.timeline.poll();
        }
        let error = match self.grow(index, bytes, stream) {
            Err(error @ (Error::OutOfMemory | Error::OverQuota)) => error,
            outcome => return outcome,
        };
        // As in CUDA, the stream waits for those that have yet to pass their frees.
        if let Some(stream) = stream {
            self.empty_quarantine();
            for (_, point) in self.arenas[index].free.owned() {
                if !self.timeline.precedes(point, stream.id) {
                    self.timeline.insert_dependency(point, stream);
                }
            }
        }
        self.trim(0);
        self.grow(index, bytes, stream).map_err(|_| error)
    }

    /// Finds free addresses, and gives them the pieces that they lack.
    fn grow(&mut self, index: usize, bytes: u64, stream: Option<StreamInfo>) -> Result<u64, Error> {
        let (arena, timeline) = (&mut self.arenas[index], &self.timeline);
        arena.free.disown(|point| timeline.has_passed(point));
        let usable = |point| stream.is_some_and(|stream| timeline.precedes(point, stream.id));
        let found = (arena.free.joined(bytes, usable))
            .or_else(|| Some(arena.free.fitting(None, bytes).next()?.start));
        let (gpu, step, small) = (arena.gpu, arena.piece_bytes(), arena.small);
        // Slabs lie apart, so that their free ranges never merge.
        let next_slab = || {
            let last = self
                .pieces
                .range(arena.start..arena.start + BYTES)
                .next_back();
            last.map_or(arena.start, |(&last, _)| last + 2 * step)
        };
        let start = found.or_else(|| small.then(next_slab));
        let start = start
            .filter(|start| start + bytes <= arena.start + BYTES)
            .ok_or(Error::OutOfMemory)?;
        for at in arena.pieces(&(start..start + bytes)) {
            if self.pieces.contains_key(&at) {
                continue;
            }
            let piece = self
                .allocator
                .create(gpu, step)
                .inspect_err(|_| self.trim(0))?;
            self.pieces.insert(at, piece);
            let arena = &mut self.arenas[index];
            arena.held += step;
            if small {
                arena.free.insert(at..at + step, None);
                self.segments.insert(at, Segment::whole(at..at + step));
            }
        }
        let held = self.allocator.statistics().physical_bytes;
        self.objects.write().note_held(held.saturating_sub(bytes));
        Ok(start)
    }

    /// Frees a block, which earlier work may use until `point`.
    pub(super) fn return_block(&mut self, block: Range<u64>, point: Option<Point>) {
        let arena =
            &mut self.arenas[usize::try_from((block.start - FIRST) / BYTES).unwrap_or(usize::MAX)];
        arena.used -= block.end - block.start;
        arena.freed += block.end - block.start;
        arena.free.insert(block, point);
    }

    /// Gives back the pieces that nothing uses, down to what the pools are set to keep. If it is to
    /// `spare` ioctls, it keeps a little more, and looks only after enough frees.
    pub fn trim_to_thresholds(&mut self, spare: bool) {
        const SPARE_SLABS: u64 = 4;
        const SPARE_WHILE_BUSY: u64 = 256 << 20;
        let positions = self.timeline.positions();
        let is_idle = positions.settled() == positions.now();
        for index in 0..self.arenas.len() {
            let arena = &self.arenas[index];
            let (step, threshold) = (arena.piece_bytes(), self.release_threshold(arena.gpu));
            if !spare {
                self.trim_arena(index, threshold);
            } else if arena.freed >= step {
                let spared = if arena.small {
                    SPARE_SLABS * step
                } else {
                    step
                };
                // Streams that are still at work will want more.
                let spared = if is_idle { spared } else { SPARE_WHILE_BUSY };
                self.trim_arena(index, threshold.max(arena.used + spared));
            }
        }
    }

    /// Gives back the pieces that nothing uses, down to the bytes that each arena may `keep`.
    pub fn trim(&mut self, keep: u64) {
        for index in 0..self.arenas.len() {
            self.trim_arena(index, keep);
        }
    }

    fn trim_arena(&mut self, index: usize, keep: u64) {
        let (arena, timeline) = (&mut self.arenas[index], &self.timeline);
        if arena.held <= keep {
            return;
        }
        arena.free.disown(|point| timeline.has_passed(point));
        if !arena.awaits_the_gpu() {
            arena.freed = 0;
        }
        let (step, small) = (arena.piece_bytes(), arena.small);
        let free = arena.free.fitting(None, step);
        let unused = free.flat_map(|range| self.pieces.range(range.start..=range.end - step));
        let surplus = usize::try_from((arena.held - keep).div_ceil(step)).unwrap_or(usize::MAX);
        let unused: Vec<_> = unused
            .map(|(&at, &piece)| (at, piece))
            .take(surplus)
            .collect();
        for (at, piece) in unused {
            self.arenas[index].held -= step;
            self.unmap_pieces(at..at + step, State::Freed(Default::default()));
            if small {
                self.arenas[index].free.take(&(at..at + step));
                self.close_segment(at, State::Freed(Default::default()));
            }
            self.allocator.release(piece);
        }
    }
}
