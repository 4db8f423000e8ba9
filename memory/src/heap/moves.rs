//! When the GPU is full, a large block is made of pieces whose frees are still queued, wherever those lie.
//!
//! Such a piece is at both addresses until the earlier work is done. Its new ones inherit the points of
//! its frees, so only a stream that comes after those gets them.

use std::collections::BTreeSet;
use std::ops::Range;

use gpusafe_mmu::{Piece, Vmm};

use super::Heap;
use super::arena::{Kind, LARGE_PIECE_BYTES};
use crate::objects::State;
use crate::timeline::Point;

/// The former addresses of some pieces, which earlier work may use until it has passed the `points`.
pub struct Move {
    arena: usize,
    from: Range<u64>,
    pieces: Vec<Piece>,
    points: Vec<Point>,
}

impl<V: Vmm> Heap<V> {
    /// Fills the step `at` of a `large` arena, which is part of the new `block`. False if nothing can move.
    pub(super) fn move_to(&mut self, large: usize, at: u64, block: &Range<u64>) -> bool {
        let small = self.arena_for(self.arenas[large].gpu, Kind::Small);
        let mut sources = [large, small].into_iter();
        let Some((index, starts)) =
            sources.find_map(|index| Some((index, self.movable(index, block)?)))
        else {
            return false;
        };
        let step = self.arenas[index].piece_bytes();
        for (number, start) in (0..).zip(starts) {
            let (from, to) = (start..start + step, at + number * step);
            let (pieces, parts) = (self.pieces_of(&from), self.arenas[index].free.within(&from));
            self.arenas[index].free.take(&from);
            self.arenas[index].held -= step;
            (self.pieces).extend(pieces.iter().map(|&(at, piece)| (at - start + to, piece)));
            let free = &mut self.arenas[large].free;
            free.take(&(to..to + step));
            for (part, point) in &parts {
                free.insert(part.start - start + to..part.end - start + to, *point);
            }
            self.moves.push(Move {
                arena: index,
                from,
                pieces: pieces.into_iter().map(|(_, piece)| piece).collect(),
                points: parts.into_iter().filter_map(|(_, point)| point).collect(),
            });
        }
        true
    }

    /// Steps of an arena that are all free, lie outside `block`, and together make a large piece.
    fn movable(&self, index: usize, block: &Range<u64>) -> Option<BTreeSet<u64>> {
        let (arena, mut starts) = (&self.arenas[index], BTreeSet::new());
        let step = arena.piece_bytes();
        let touched = arena
            .free
            .owned()
            .flat_map(|(range, _)| arena.pieces(&range));
        for at in touched.filter(|&at| at + step <= block.start || block.end <= at) {
            let parts = arena.free.within(&(at..at + step));
            if parts
                .iter()
                .map(|(part, _)| part.end - part.start)
                .sum::<u64>()
                == step
            {
                starts.insert(at);
            }
            if starts.len() as u64 * step == LARGE_PIECE_BYTES {
                return Some(starts);
            }
        }
        None
    }

    /// Whether a piece at `addresses` is still mapped at former ones too.
    pub(super) fn is_moving(&self, addresses: &Range<u64>) -> bool {
        let mut moving = self.moves.iter().flat_map(|one| &one.pieces).peekable();
        moving.peek().is_some() && {
            let own = self.pieces_of(addresses);
            moving.any(|piece| own.iter().any(|(_, own)| own.handle == piece.handle))
        }
    }

    /// Gives up the former addresses that no work can use any more.
    pub(super) fn finish_moves(&mut self) {
        let has_passed =
            |one: &mut Move| (one.points.iter()).all(|&point| self.timeline.has_passed(point));
        let state = State::Freed(Default::default());
        for Move { arena, from, .. } in Vec::from_iter(self.moves.extract_if(.., has_passed)) {
            if self.arenas[arena].has_slabs() {
                self.close_segment(from.start, state);
            } else {
                self.unmap_pieces(from.clone(), state);
                self.arenas[arena].free.insert(from, None);
            }
        }
    }
}
