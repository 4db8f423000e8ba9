//! Guard pages for a block of a segment: a view that shows the block's pages alone.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use gpusafe_mmu::{Error, Guard, Vmm};
use gpusafe_uapi::address::PAGE_BYTES;

use super::canaries::Caller;
use super::free::{After, Freed};
use super::{BLOCK_BYTES, Heap, LARGEST_SMALL};
use crate::driver::StreamId;
use crate::objects::{Object, State};

/// A view is not used again until so many more have become idle.
const REST: u64 = 16;
/// Each view has page tables of its own, so with more than these the older half is given up.
const MAX_IDLE: usize = 8192;
/// Blocks in these steps need none of the smallest pages, which slow kernels down.
const LARGEST_STEP: u64 = 64 << 10;

/// A guarded mapping of one block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub start: u64,
    /// The segment's address that `start` stands for.
    pub origin: u64,
    pub block: Range<u64>,
}

impl View {
    /// An address in its slot, by which the registry finds its object.
    pub fn address(&self) -> u64 {
        self.block.start - self.origin + self.start
    }
}

struct Idle {
    view: View,
    /// How many had become idle before it.
    age: u64,
    /// Of its last object's free.
    position: u64,
}

/// The views that stay mapped without a tensor, where every tensor needs one: a loop meets the same
/// blocks again.
#[derive(Default)]
pub struct IdleViews {
    /// By the start and the end of their block, the oldest first.
    views: BTreeMap<(u64, u64), VecDeque<Idle>>,
    count: usize,
    ever: u64,
    /// Those of permanent objects, by the start of the block and the object's size.
    permanent: BTreeMap<(u64, u64), (View, u64)>,
}

impl IdleViews {
    fn take(&mut self, block: &Range<u64>) -> Option<Idle> {
        let queue = self.views.get_mut(&(block.start, block.end))?;
        queue.front().filter(|idle| self.ever - idle.age > REST)?;
        self.count -= 1;
        queue.pop_front()
    }

    fn remove(&mut self, unwanted: impl Fn(&Idle) -> bool) -> Vec<Idle> {
        let mut removed = Vec::new();
        self.views.retain(|_, queue| {
            let (gone, kept): (VecDeque<_>, _) =
                std::mem::take(queue).into_iter().partition(&unwanted);
            *queue = kept;
            removed.extend(gone);
            !queue.is_empty()
        });
        self.count -= removed.len();
        removed
    }
}

pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl<V: Vmm> Heap<V> {
    /// The bytes of a block that holds whole pages for `size`.
    pub(super) fn padded(&self, size: u64) -> Option<u64> {
        if !self.settings.tags {
            // All blocks are then whole pages. Small ones come in four steps to each doubling, so a
            // tensor that grows a little in every round meets the same views for many rounds.
            let step = (1 << size.checked_ilog2()?) / 4;
            return size.checked_next_multiple_of(step.clamp(PAGE_BYTES, LARGEST_STEP));
        }
        // The block may start anywhere in a page. But more than a round size would take a larger segment.
        let pages = size.checked_next_multiple_of(PAGE_BYTES)?;
        let is_round = pages.is_multiple_of(LARGEST_SMALL);
        pages.checked_add(if is_round {
            0
        } else {
            PAGE_BYTES - BLOCK_BYTES
        })
    }

    /// Records `object`, whose block is reused in `stream`, behind guard pages. Gives the view, and the object's address.
    pub(super) fn guard(
        &mut self,
        block: &Range<u64>,
        object: Object,
        stream: Option<StreamId>,
    ) -> Result<(View, u64), Error> {
        let key = (block.start, object.size);
        if let Some(known) = self
            .idle_views
            .permanent
            .get(&key)
            .filter(|_| object.permanent)
        {
            return Ok(known.clone());
        }
        // A framework's blocks start anywhere.
        let most = if object.source.is_tensor() {
            PAGE_BYTES
        } else {
            u64::MAX
        };
        let rounded = (object.size).next_multiple_of(self.settings.alignment.min(most));
        let inner = block.start.next_multiple_of(PAGE_BYTES)..block.end - block.end % PAGE_BYTES;
        let (pages, start) = match self.settings.guard {
            _ if inner.start + rounded > inner.end => {
                let outer =
                    block.start - block.start % PAGE_BYTES..block.end.next_multiple_of(PAGE_BYTES);
                (outer, block.start)
            }
            Guard::End => (inner.clone(), inner.end - rounded),
            Guard::Start => (inner.clone(), inner.start),
        };
        let idle = (!object.permanent)
            .then(|| self.idle_views.take(block))
            .flatten();
        let view = match &idle {
            Some(idle) => idle.view.clone(),
            None => self.open_view(block, &pages)?,
        };
        let shown = |address: u64| address - view.origin + view.start;
        let object = Object {
            base: shown(start),
            extent: shown(pages.start.max(block.start))..shown(pages.end.min(block.end)),
            placed: true,
            ..object
        };
        let placed = (view, object.base);
        if let Some(idle) = idle {
            self.objects.write().succeed(object, idle.position);
            return Ok(placed);
        }
        if object.permanent {
            self.idle_views.permanent.insert(key, placed.clone());
        } else {
            self.add_canary(&object, true, stream);
        }
        self.objects.write().insert(object);
        Ok(placed)
    }

    fn open_view(&mut self, block: &Range<u64>, pages: &Range<u64>) -> Result<View, Error> {
        let pieces = self.pieces_of(pages);
        let (Some(&(origin, _)), Some(&(last, piece))) = (pieces.first(), pieces.last()) else {
            return Err(Error::Unplaceable("its memory was mapped unseen"));
        };
        let start = self.allocator.open_view(last + piece.bytes - origin)?;
        let shown = pages.start - origin + start..pages.end - origin + start;
        (pieces.into_iter())
            .try_for_each(|(at, piece)| {
                (self.allocator).map_in_view(start, at - origin + start, piece, Some(shown.clone()))
            })
            .inspect_err(|_| self.allocator.close_view(start))?;
        Ok(View {
            start,
            origin,
            block: block.clone(),
        })
    }

    /// Keeps the view of a freed tensor mapped, for a later one in the same block.
    pub(super) fn keep_view(&mut self, view: View) {
        let (idle, position) = (&mut self.idle_views, self.timeline.positions().now());
        let queue = idle
            .views
            .entry((view.block.start, view.block.end))
            .or_default();
        queue.push_back(Idle {
            view,
            age: idle.ever,
            position,
        });
        idle.ever += 1;
        idle.count += 1;
        if idle.count > MAX_IDLE {
            let recent = idle.ever - MAX_IDLE as u64 / 2;
            for Idle { view, position, .. } in idle.remove(|idle| idle.age < recent) {
                self.defer(After::All(position), Freed::View(view));
            }
        }
    }

    /// Unmaps a view that no queued work uses. If its object is live, that ends in `state`.
    pub(super) fn close_view(&mut self, view: &View, state: State) {
        let mut objects = self.objects.write();
        let base = objects.owner(view.address()).map(|object| object.base);
        if let Some(base) = base {
            objects.end(base, state);
            objects.withdraw(base);
        }
        drop(objects);
        base.inspect(|&base| self.remove_canary(base, Caller::GoesOn));
        self.allocator.close_view(view.start);
    }

    /// Unmaps the views of `addresses`, whose memory is going.
    pub(super) fn close_views_of(&mut self, addresses: &Range<u64>, state: State) {
        let is_there = |view: &View| overlap(&view.block, addresses);
        let idle = self.idle_views.remove(|idle| is_there(&idle.view));
        let mut views: Vec<View> = idle.into_iter().map(|idle| idle.view).collect();
        self.idle_views.permanent.retain(|_, (view, _)| {
            views.extend(is_there(view).then(|| view.clone()));
            !is_there(view)
        });
        self.pending
            .retain_mut(|pending| match (&pending.freed, pending.announced) {
                // A stream has yet to write its entry, which no other object may get until then.
                (Freed::View(view), Some(_)) if is_there(view) => {
                    pending.unmapping = None;
                    self.allocator
                        .unmap_in_view(view.start, view.start..u64::MAX);
                    true
                }
                (Freed::View(view), _) if is_there(view) => {
                    views.push(view.clone());
                    false
                }
                _ => true,
            });
        // Only a reset takes memory from under live tensors. The framework still frees those.
        if matches!(state, State::Destroyed(_)) {
            let loans = self.loans.values_mut().filter(|loan| !loan.permanent);
            views.extend(loans.filter_map(|loan| loan.view.take_if(|view| is_there(view))));
        }
        for view in views {
            self.close_view(&view, state);
        }
    }
}
