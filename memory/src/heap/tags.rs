//! Chooses the window in which a block is handed out.
//!
//! It is never that of a live neighbour, so an overrun lands in no object. Of the others it is the one
//! that has gone longest without an object in that place, so a stale pointer finds none either.

use std::ops::Range;

use gpusafe_mmu::{Error, Vmm};
use gpusafe_uapi::device::LISTS;
use rangemap::RangeSet;

use super::segments::Window;
use super::{Heap, LARGEST_SMALL};
use crate::objects::{Fit, Object, TablesFull};

/// The windows that a place cycles through.
const TAGS: usize = 8;
/// Likewise in a growing segment, where each piece must be mapped into each window.
const TAGS_WHILE_GROWING: usize = 4;
/// Permanent objects overlap and never end, so they may take more.
const MAX_WINDOWS: usize = 48;
/// A growing segment has a set of windows for its first GiB, one that reaches four times as far for
/// the blocks beyond, and so on. Windows of all its addresses would be too large to have many.
const FIRST_REACH: u64 = 1 << 30;

impl<V: Vmm> Heap<V> {
    /// Records `object` in a window of the segment at `home`, which holds `block`. Gives its address,
    /// and whether the record is its own.
    #[inline]
    pub(super) fn tag(
        &mut self,
        home: u64,
        block: &Range<u64>,
        object: Object,
    ) -> Result<(u64, bool), Error> {
        let segment = &self.segments[&home];
        let all = segment.addresses.end - home;
        let (bytes, tags) = if segment.grows {
            let last = self.pieces.range(..block.end).next_back();
            let reach = last
                .map_or(0, |(at, piece)| at + piece.bytes)
                .max(block.end)
                - home;
            let mut reaches = std::iter::successors(Some(FIRST_REACH), |bytes| Some(bytes * 4));
            (
                reaches
                    .find(|&bytes| bytes >= reach)
                    .map_or(all, |bytes| bytes.min(all)),
                TAGS_WHILE_GROWING,
            )
        } else {
            (all, TAGS)
        };
        // Large objects keep apart, since an offset that strays from one goes far.
        let enough = if object.permanent {
            Fit::Same
        } else if object.size > LARGEST_SMALL {
            Fit::Empty
        } else {
            Fit::Unused
        };
        let in_window =
            |window: &Window| block.start - home + window.start..block.end - home + window.start;
        let (mut best, mut count) = ((Fit::Taken, 0), 0);
        let objects = self.objects.read();
        for (index, window) in segment
            .windows
            .iter()
            .enumerate()
            .filter(|(_, window)| window.bytes == bytes)
        {
            count += 1;
            best = best.min((
                objects.fit(&in_window(window), object.size, object.permanent),
                index,
            ));
            if best.0 <= enough {
                break;
            }
        }
        drop(objects);
        let wants_another = match best.0 {
            Fit::Shared | Fit::Taken => count < MAX_WINDOWS,
            fit => fit > enough && !object.permanent && count < tags,
        };
        if wants_another {
            match self.open_window(home, bytes) {
                Ok(index) => best = (Fit::Empty, index),
                Err(error) if best.0 == Fit::Taken => return Err(error),
                Err(error) => tracing::debug!("a segment has only {count} tags: {error}"),
            }
        }
        let window = self.segments[&home].windows.get(best.1);
        let window = window
            .filter(|_| best.0 != Fit::Taken)
            .ok_or(Error::Unplaceable("all tags are taken"))?;
        let extent = in_window(window);
        if window
            .shown
            .get(&block.start)
            .is_none_or(|shown| shown.end < block.end)
        {
            self.show(home, best.1, block)?;
        }
        let base = extent.start;
        match best.0 {
            Fit::Same => return Ok((base, false)),
            Fit::Shared => self.shortfall(
                "some tensors in graphs' pools share their bounds with others",
                "too many have had the same bytes",
                "capture fewer graphs into one pool to tell them apart",
            ),
            _ => {}
        }
        let is_own = !object.permanent && best.0 != Fit::Shared;
        self.record_tagged(Object {
            base,
            extent,
            placed: true,
            ..object
        })?;
        Ok((base, is_own))
    }

    #[inline]
    fn record_tagged(&mut self, object: Object) -> Result<(), Error> {
        let mut objects = self.objects.write();
        while let Err(TablesFull(bytes)) = objects.reserve_entry(object.base) {
            drop(objects);
            if bytes > LISTS.end || !self.driver.grow_tables(bytes) {
                return Err(Error::Unplaceable("the kernels' tables are full"));
            }
            objects = self.objects.write();
            objects.tables_grown(bytes);
        }
        objects.insert_tagged(object);
        Ok(())
    }

    #[cold]
    fn open_window(&mut self, home: u64, bytes: u64) -> Result<usize, Error> {
        let segment = self.segments.get_mut(&home).ok_or(Error::UnknownObject)?;
        let start = self.allocator.open_view(bytes)?;
        self.objects.write().open_window(start..start + bytes, home);
        segment.windows.push(Window {
            start,
            bytes,
            shown: RangeSet::new(),
        });
        Ok(segment.windows.len() - 1)
    }

    /// Maps the pieces of `block` that a window lacks.
    #[cold]
    fn show(&mut self, home: u64, index: usize, block: &Range<u64>) -> Result<(), Error> {
        let pieces = self.pieces_of(block);
        let window = &mut self
            .segments
            .get_mut(&home)
            .ok_or(Error::UnknownObject)?
            .windows[index];
        for (at, piece) in pieces {
            if !window.shown.contains(&at) {
                (self.allocator).map_in_view(
                    window.start,
                    at - home + window.start,
                    piece,
                    None,
                )?;
                window.shown.insert(at..at + piece.bytes);
            }
        }
        let is_whole = window.shown.gaps(block).next().is_none();
        is_whole
            .then_some(())
            .ok_or(Error::Unplaceable("its memory was mapped unseen"))
    }
}
