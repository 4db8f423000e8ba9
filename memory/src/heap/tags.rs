//! Hands a block out in one of the windows of its segment.
//!
//! It is never that of a live neighbour, so an overrun lands in no object. Of the others it is the one
//! that has gone longest without an object in that place, so a stale pointer finds none either.

use std::ops::Range;

use gpusafe_mmu::{Error, Vmm};
use gpusafe_uapi::device::LISTS;
use rangemap::RangeSet;

use super::segments::{Segment, Window};
use super::tag_map::{MAX_TAGS, TAGS};
use super::{Heap, LARGEST_SMALL};
use crate::objects::{Object, TablesFull};

/// A growing segment has a set of windows for its first GiB, one that reaches four times as far for
/// the blocks beyond, and so on. Windows of all its addresses would be too large to have many.
const FIRST_REACH: u64 = 1 << 30;

/// The windows that a block can be in.
#[derive(Clone, Copy)]
struct WindowSet {
    /// Where they start in [`Segment::windows`].
    first: usize,
    bytes: u64,
}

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
        let segment = self.segments.get_mut(&home).ok_or(Error::UnknownObject)?;
        let (offsets, key) = (
            block.start - home..block.end - home,
            (block.start, object.size),
        );
        if let Some(&base) = object
            .permanent
            .then(|| segment.permanent.get(&key))
            .flatten()
        {
            return Ok((base, false));
        }
        let mut set = WindowSet {
            first: 0,
            bytes: segment.addresses.end - home,
        };
        if segment.grows {
            let last = self.pieces.range(..block.end).next_back();
            let end = last
                .map_or(0, |(at, piece)| at + piece.bytes)
                .max(block.end)
                - home;
            let level = ((end - 1) / FIRST_REACH)
                .checked_ilog(4)
                .map_or(0, |level| level + 1);
            set = WindowSet {
                first: level as usize * MAX_TAGS,
                bytes: set.bytes.min(FIRST_REACH << (2 * level)),
            };
        }
        // Small objects share as few windows as they can, for the TLB's sake. Large ones keep apart,
        // since an offset that strays from one goes far.
        let first = match object.size > LARGEST_SMALL {
            true => segment.next_first_tag(),
            false => 0,
        };
        let mut allowed = if object.permanent {
            u32::MAX
        } else {
            (1 << TAGS) - 1
        };
        let mut error = Error::Unplaceable("all tags are taken");
        let (tag, window) = loop {
            let tag = segment.tags.choose(&offsets, allowed, first).ok_or(error)?;
            let index = set.first + tag;
            if segment.windows.get(index).is_none_or(Option::is_none) {
                match self.allocator.open_view(set.bytes) {
                    Ok(start) => {
                        self.objects.write().open_window(
                            start..start + set.bytes,
                            home,
                            !segment.grows,
                        );
                        segment
                            .windows
                            .resize_with(segment.windows.len().max(index + 1), || None);
                        segment.windows[index] = Some(Window {
                            start,
                            shown: RangeSet::new(),
                            is_whole: false,
                        });
                    }
                    Err(why) => {
                        (allowed, error) = (allowed & !(1 << tag), why);
                        continue;
                    }
                }
            }
            break (
                tag,
                segment.windows[index]
                    .as_mut()
                    .ok_or(Error::UnknownObject)?,
            );
        };
        if !window.is_whole
            && window
                .shown
                .get(&block.start)
                .is_none_or(|shown| shown.end < block.end)
        {
            window.show(&mut self.allocator, &self.pieces, home, block)?;
            window.is_whole = !segment.grows;
        }
        let extent = offsets.start + window.start..offsets.end + window.start;
        let (base, permanent) = (extent.start, object.permanent);
        segment.tags.assign(&offsets, tag);
        if permanent {
            segment.tags.reserve(&offsets, tag);
            segment.permanent.insert(key, base);
        }
        let merged = self.record_tagged(Object {
            base,
            extent,
            placed: true,
            ..object
        })?;
        if merged {
            self.reserve_tag(base);
            self.shortfall(
                "some tensors in graphs' pools share their bounds with others",
                "too many have had the same bytes",
                "capture fewer graphs into one pool to tell them apart",
            );
        }
        Ok((base, !permanent && !merged))
    }

    /// True if its record became one with others.
    #[inline]
    fn record_tagged(&mut self, object: Object) -> Result<bool, Error> {
        let mut objects = self.objects.write();
        while let Err(TablesFull(bytes)) = objects.reserve_entry(object.base) {
            drop(objects);
            if bytes > LISTS.end || !self.driver.grow_tables(bytes) {
                return Err(Error::Unplaceable("the kernels' tables are full"));
            }
            objects = self.objects.write();
            objects.tables_grown(bytes);
        }
        Ok(objects.insert_tagged(object))
    }

    /// Keeps later blocks from the tag that the object at `address` has in its place, since a graph
    /// may still hold that address.
    #[cold]
    pub(super) fn reserve_tag(&mut self, address: u64) -> Option<()> {
        let objects = self.objects.read();
        let (extent, (start, home)) = (
            objects.owner(address)?.extent.clone(),
            objects.window_at(address)?,
        );
        let segment: &mut Segment = self.segments.get_mut(&home)?;
        let is_its =
            |window: &Option<Window>| window.as_ref().is_some_and(|window| window.start == start);
        let tag = segment.windows.iter().position(is_its)? % MAX_TAGS;
        segment
            .tags
            .reserve(&(extent.start - start..extent.end - start), tag);
        Some(())
    }
}
