//! The memory that gpusafe cuts into blocks itself: small allocations, and stream-ordered ones.
//!
//! An arena is a range of made-up addresses, and gets physical pieces where blocks need them. The
//! program sees a block only through a window or a guarded view.

use std::ops::Range;

use gpusafe_mmu::{Error, Gpu, Vmm};
use gpusafe_uapi::address::{PAGE_BYTES, WINDOW_BYTES};

use super::Heap;
use super::free_ranges::FreeRanges;
use super::segments::Segment;
use crate::driver::StreamInfo;
use crate::objects::State;
use crate::timeline::Point;

/// The first made-up address, which is above all real ones.
const FIRST: u64 = 1 << 60;
/// Each arena has so many.
const BYTES: u64 = 1 << 40;
/// CUDA's own pools grow in these steps.
pub const LARGE_PIECE_BYTES: u64 = 32 << 20;

/// What an arena is for. But for large blocks, each piece is a slab: a segment of its own, which keeps
/// the lists of its windows short.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Small,
    Large,
    /// The small blocks that a framework cuts its tensors from.
    Framework,
}

pub struct Arena {
    pub gpu: Gpu,
    start: u64,
    kind: Kind,
    pub free: FreeRanges,
    /// The bytes of its pieces, and of its blocks.
    pub held: u64,
    used: u64,
    /// Bytes freed since it was last trimmed.
    freed: u64,
}

impl Arena {
    pub fn has_slabs(&self) -> bool {
        self.kind != Kind::Large
    }

    pub fn piece_bytes(&self) -> u64 {
        if self.has_slabs() {
            WINDOW_BYTES
        } else {
            LARGE_PIECE_BYTES
        }
    }

    fn awaits_the_gpu(&self) -> bool {
        self.free.owned().next().is_some()
    }

    /// The starts of the pieces that `range` touches.
    pub fn pieces(&self, range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
        let step = self.piece_bytes();
        (range.start / step..range.end.div_ceil(step)).map(move |index| index * step)
    }
}

pub fn is_in_arena(address: u64) -> bool {
    address >= FIRST
}

impl<V: Vmm> Heap<V> {
    pub(super) fn arena_for(&mut self, gpu: Gpu, kind: Kind) -> usize {
        let known = (self.arenas.iter()).position(|arena| (arena.gpu, arena.kind) == (gpu, kind));
        known.unwrap_or_else(|| {
            let start = FIRST + self.arenas.len() as u64 * BYTES;
            let mut free = FreeRanges::default();
            if kind == Kind::Large {
                free.insert(start..start + BYTES, None);
                (self.segments).insert(start, Segment::growing(start..start + BYTES));
            }
            self.arenas.push(Arena {
                gpu,
                start,
                kind,
                free,
                held: 0,
                used: 0,
                freed: 0,
            });
            self.arenas.len() - 1
        })
    }

    /// Whether some arena of `gpu` has bytes whose free a stream has yet to pass.
    pub(super) fn has_queued_blocks(&self, gpu: Gpu) -> bool {
        (self.arenas.iter()).any(|arena| arena.gpu == gpu && arena.awaits_the_gpu())
    }

    /// Takes a block that no earlier work can be using by the time that `stream` gets to it, or
    /// without a stream, now.
    pub(super) fn take_block(
        &mut self,
        gpu: Gpu,
        kind: Kind,
        bytes: u64,
        stream: Option<StreamInfo>,
    ) -> Result<Range<u64>, Error> {
        let index = self.arena_for(gpu, kind);
        let arena = &self.arenas[index];
        let own = stream.and_then(|stream| arena.free.fitting(Some(stream.id), bytes).next());
        let is_backed = |range: &Range<u64>| {
            (arena.pieces(&(range.start..range.start + bytes)))
                .all(|at| self.pieces.contains_key(&at))
        };
        let ready = own.or_else(|| arena.free.fitting(None, bytes).next());
        let ready = ready.filter(|range| arena.has_slabs() || is_backed(range));
        let start = match ready.map_or_else(
            || self.find_room(index, bytes, stream),
            |range| Ok(range.start),
        ) {
            // The memory may all be in large blocks that have been freed in streams.
            Err(_) if kind == Kind::Small && stream.is_some() && self.has_queued_blocks(gpu) => {
                return self.take_block(
                    gpu,
                    Kind::Large,
                    bytes.next_multiple_of(PAGE_BYTES),
                    stream,
                );
            }
            outcome => outcome?,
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
        let timeline = self.timeline.clone();
        if self.arenas[index].awaits_the_gpu() {
            timeline.poll();
        }
        let precedes = |point| stream.is_some_and(|stream| timeline.precedes(point, stream.id));
        match self.grow(index, bytes, precedes, false) {
            Err(Error::OutOfMemory | Error::OverQuota) => {}
            outcome => return outcome,
        }
        self.empty_quarantine();
        self.trim(0);
        self.grow(index, bytes, precedes, false).or_else(|why| {
            let Some(stream) = stream else {
                return Err(why);
            };
            // As in CUDA, the stream waits for those that have yet to pass their frees.
            let start = self.grow(index, bytes, |_| true, true)?;
            let parts = self.arenas[index].free.within(&(start..start + bytes));
            let mut points = parts.into_iter().filter_map(|(_, point)| point);
            self.lacked_event =
                !points.all(|point| precedes(point) || timeline.insert_dependency(point, stream));
            if self.lacked_event {
                Err(why)
            } else {
                Ok(start)
            }
        })
    }

    /// Finds free addresses whose frees are `usable`, and gives them the pieces that they lack. Where
    /// the GPU has none, it `may_move` others there, whose frees the stream must then wait for.
    fn grow(
        &mut self,
        index: usize,
        bytes: u64,
        usable: impl Fn(Point) -> bool,
        may_move: bool,
    ) -> Result<u64, Error> {
        let (arena, timeline) = (&mut self.arenas[index], &self.timeline);
        arena.free.disown(|point| timeline.has_passed(point));
        let found = (arena.free.joined(bytes, usable))
            .or_else(|| Some(arena.free.fitting(None, bytes).next()?.start));
        let (gpu, step, has_slabs) = (arena.gpu, arena.piece_bytes(), arena.has_slabs());
        // Slabs lie apart, so that their free ranges never merge.
        let next_slab = || {
            let last = self
                .pieces
                .range(arena.start..arena.start + BYTES)
                .next_back();
            last.map_or(arena.start, |(&last, _)| last + 2 * step)
        };
        let start = found.or_else(|| has_slabs.then(next_slab));
        let start = start
            .filter(|start| start + bytes <= arena.start + BYTES)
            .ok_or(Error::OutOfMemory)?;
        for at in arena.pieces(&(start..start + bytes)) {
            if self.pieces.contains_key(&at) {
                continue;
            }
            match self.allocator.create(gpu, step) {
                Ok(piece) => _ = self.pieces.insert(at, piece),
                Err(_)
                    if may_move
                        && !has_slabs
                        && self.move_to(index, at, &(start..start + bytes)) => {}
                Err(why) => {
                    self.trim(0);
                    return Err(why);
                }
            }
            let arena = &mut self.arenas[index];
            arena.held += step;
            if has_slabs {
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
                let spared = if arena.has_slabs() {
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
        // After `disown`, so that no piece is held back for a point which that has seen pass.
        self.finish_moves();
        let arena = &self.arenas[index];
        let (step, state) = (arena.piece_bytes(), State::Freed(Default::default()));
        let free = arena.free.fitting(None, step);
        let unused = free.flat_map(|range| self.pieces.range(range.start..=range.end - step));
        let surplus = usize::try_from((arena.held - keep).div_ceil(step)).unwrap_or(usize::MAX);
        let starts = unused.map(|(&at, _)| at);
        let starts = starts.filter(|&at| at % step == 0 && !self.is_moving(&(at..at + step)));
        for at in starts.take(surplus).collect::<Vec<_>>() {
            let pieces = self.unmap_pieces(at..at + step, state);
            let arena = &mut self.arenas[index];
            arena.held -= step;
            if arena.has_slabs() {
                arena.free.take(&(at..at + step));
                self.close_segment(at, state);
            }
            (pieces.into_iter()).for_each(|piece| self.allocator.release(piece));
        }
    }
}
