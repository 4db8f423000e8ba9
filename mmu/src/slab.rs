//! Packs small objects into one piece of physical memory, and spreads them over its windows.
//!
//! Objects touch in physical memory. The gaps come from mapping the slab at several windows and
//! leaving neighbours in different ones. A cursor only moves forward, so no address of a window is
//! used twice; to go back to freed pages, the slab starts a new lap with new windows.

use crate::request::{BIG_PAGE_BYTES, SLAB_BYTES};
use crate::space::Space;
use gpusafe_uapi::address::{PAGE_BYTES, class_of, slot_bytes};
use std::ops::Range;

/// An anchor costs about what it saves on this many objects.
const SLOTS_WORTH_AN_ANCHOR: u64 = 3;

/// The bytes and the alignment that an object needs in a slab, both in whole pages.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub bytes: u64,
    pub alignment: u64,
}

impl Shape {
    /// An object that fills whole 64 KiB pages is aligned to them, so that it needs no others.
    pub fn new(extent: u64, alignment: u64) -> Self {
        let bytes = extent.next_multiple_of(PAGE_BYTES);
        let page = if bytes.is_multiple_of(BIG_PAGE_BYTES) {
            BIG_PAGE_BYTES
        } else {
            PAGE_BYTES
        };
        Self {
            bytes,
            alignment: alignment.max(page),
        }
    }
}

/// A window that still takes objects.
struct OpenWindow {
    start: u64,
    /// The offset of the first slot that has had no object.
    fresh_from: u64,
    anchored: bool,
}

/// The window that is to show some pages of a slab.
pub(crate) enum Choice {
    /// One that is mapped already.
    Open(u64),
    /// A new one, which will take further objects.
    Shared(u64),
    /// A new one for this object alone.
    Lone(u64),
}

pub(crate) struct Slab {
    /// Free offsets: sorted, and no two runs touch.
    free: Vec<Range<u64>>,
    cursor: u64,
    open: Vec<OpenWindow>,
}

impl Slab {
    pub fn new() -> Self {
        Self {
            free: std::iter::once(0..SLAB_BYTES).collect(),
            cursor: 0,
            open: Vec::new(),
        }
    }

    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    pub fn free_bytes(&self) -> u64 {
        self.free.iter().map(|run| run.end - run.start).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.free.first() == Some(&(0..SLAB_BYTES))
    }

    /// The longest free run at or after the offset `from`.
    pub fn longest_run(&self, from: u64) -> u64 {
        let lengths = self
            .free
            .iter()
            .map(|run| run.end.saturating_sub(run.start.max(from)));
        lengths.max().unwrap_or(0)
    }

    /// The first free offsets of this shape at or after `from`.
    pub fn find(&self, shape: Shape, from: u64) -> Option<Range<u64>> {
        self.free.iter().find_map(|run| {
            let start = run.start.max(from).next_multiple_of(shape.alignment);
            (start + shape.bytes <= run.end).then_some(start..start + shape.bytes)
        })
    }

    /// Takes offsets that [`Self::find`] gave from the cursor.
    pub fn take(&mut self, offsets: &Range<u64>) {
        let index = self.free.partition_point(|run| run.end < offsets.end);
        let run = &self.free[index];
        let rest = [run.start..offsets.start, offsets.end..run.end];
        self.free.splice(
            index..=index,
            rest.into_iter().filter(|run| !run.is_empty()),
        );
        self.cursor = offsets.end;
    }

    pub fn give_back(&mut self, offsets: &Range<u64>) {
        let first = self.free.partition_point(|run| run.end < offsets.start);
        let after = self.free.partition_point(|run| run.start <= offsets.end);
        let touching = &self.free[first..after];
        let start = touching
            .first()
            .map_or(offsets.start, |run| run.start.min(offsets.start));
        let end = touching
            .last()
            .map_or(offsets.end, |run| run.end.max(offsets.end));
        self.free.splice(first..after, std::iter::once(start..end));
    }

    /// Starts a new lap. Returns the windows of the last one, which take no more objects.
    pub fn rewind(&mut self) -> Vec<u64> {
        self.cursor = 0;
        self.open.drain(..).map(|window| window.start).collect()
    }

    /// Finds a window in which `offsets`, and a page on each side, lie in a fresh slot. An open one
    /// must be `allowed`.
    pub fn choose_window(
        &self,
        offsets: &Range<u64>,
        space: &mut Space,
        allowed: impl Fn(u64) -> bool,
    ) -> Option<Choice> {
        let Some(class) = space.shared_class(offsets) else {
            return space.lone_window(SLAB_BYTES, usize::MAX).map(Choice::Lone);
        };
        let usable: Vec<u64> = self
            .open
            .iter()
            .filter(|window| {
                class_of(window.start) == Some(class) && window.fresh_from <= offsets.start
            })
            .map(|window| window.start)
            .filter(|&start| allowed(start) && space.entry_is_free(start + offsets.start))
            .collect();
        match space.pick(&usable) {
            Some(start) => Some(Choice::Open(start)),
            None => space.shared_window(offsets).map(Choice::Shared),
        }
    }

    /// Whether the window at `start`, about to lose its last object, should get an anchor.
    /// Says yes at most once for each window.
    pub fn claim_anchor(&mut self, start: u64) -> bool {
        let slot = class_of(start).map_or(SLAB_BYTES, slot_bytes);
        let window = self.open.iter_mut().find(|window| window.start == start);
        window.is_some_and(|window| {
            let fresh_slots = (SLAB_BYTES - window.fresh_from) / slot;
            fresh_slots > SLOTS_WORTH_AN_ANCHOR && !std::mem::replace(&mut window.anchored, true)
        })
    }

    /// Notes that the shared window at `start` now has an object at `offsets`.
    pub fn use_window(&mut self, start: u64, offsets: &Range<u64>) {
        let slot = class_of(start).map_or(SLAB_BYTES, slot_bytes);
        let fresh_from = offsets.end.next_multiple_of(slot);
        match self.open.iter_mut().find(|window| window.start == start) {
            Some(window) => window.fresh_from = fresh_from,
            None => self.open.push(OpenWindow {
                start,
                fresh_from,
                anchored: false,
            }),
        }
    }
}
