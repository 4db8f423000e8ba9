//! What becomes of an object after its free.
//!
//! It ends in three steps: for the host at the call; for kernels once the timeline has passed the work
//! that may use it; and then its memory goes back. Memory that stays mapped waits in the quarantine first.

use std::collections::VecDeque;
use std::ops::Range;

use gpusafe_mmu::Vmm;

use super::announce::MAX_ANNOUNCED;
use super::arena::is_in_arena;
use super::canaries::Caller;
use super::guards::View;
use super::unmapping::Unmapping;
use super::watches::Reading;
use super::{Heap, LARGEST_SMALL, Notice};
use crate::driver::{ContextHandle, StreamId, StreamInfo};
use crate::objects::{Object, Registry, Source, State};
use crate::timeline::Point;

/// Keeps the kernels' table of foreign objects short.
const MAX_QUARANTINED: usize = 4096;
/// So many bytes of pending frees count as overhead, which no allocation waits for.
const MAX_HELD_BACK: u64 = 64 << 20;

/// When a freed object is no longer in use.
#[derive(Clone, Copy, Debug)]
pub enum When {
    /// Now, since the program has waited.
    Now,
    /// Once this stream has done what it has been given.
    InStream(StreamInfo),
    /// Once all streams have.
    Settled,
}

#[derive(Clone, Copy)]
pub enum After {
    Stream(Point),
    /// All work before this position.
    All(u64),
}

pub enum Freed {
    Object(Object),
    View(View),
    /// What [`Heap::take_for_framework`] gave.
    Block(Range<u64>),
    /// The place that a canary is copied to.
    Reading(Box<Reading>),
}

impl Freed {
    /// Its object, if that has guard pages.
    pub fn guarded<'a>(&'a self, objects: &'a Registry) -> Option<&'a Object> {
        match self {
            Self::View(view) => objects.owner(view.address()),
            Self::Object(own) if own.placed && !objects.is_tagged(own.base) => Some(own),
            _ => None,
        }
    }
}

/// A free that queued work has not passed yet.
pub struct Pending {
    pub after: After,
    pub freed: Freed,
    /// Work before which a stream marks the object dead. The free waits for that too.
    pub announced: Option<Point>,
    /// Set if a stream unmaps the object before the host has seen it pass the free.
    pub unmapping: Option<Unmapping>,
    /// The stream of a later tensor that has its block, and has not been used yet.
    pub reused_in: Option<StreamId>,
}

enum Held {
    /// CUDA made it, and would reuse its addresses at once.
    Foreign(Object),
    /// A block of an arena, which earlier work may use until a point.
    Block(Range<u64>, Option<Point>),
}

impl Held {
    fn bytes(&self) -> u64 {
        match self {
            Self::Foreign(object) => object.size,
            Self::Block(block, _) => block.end - block.start,
        }
    }
}

/// Freed memory that is held back from reuse, the oldest first.
#[derive(Default)]
pub struct Quarantine {
    held: VecDeque<Held>,
    bytes: u64,
}

impl<V: Vmm> Heap<V> {
    /// Lets the memory of `object` go, which the registry has just ended. Never waits.
    pub fn free(&mut self, object: Object, when: When) {
        if object.placed {
            self.credit(&object.source, object.size);
        }
        self.canaries.unwritten.remove(&object.base);
        self.poll_canary(object.base);
        let stream = match when {
            // Its canary may be written through another context than the one that was waited for.
            When::Now if !self.is_being_written(object.base) => {
                self.remove_canary(object.base, Caller::Waits);
                self.retire(object, None);
                return self.advance();
            }
            // Another stream may yet have to write its canary, for a launch that only seemed to use it.
            When::InStream(stream) if self.follows_canary(object.base, stream.id) => stream,
            When::Now | When::InStream(_) | When::Settled => {
                return self.defer(
                    After::All(self.timeline.positions().now()),
                    Freed::Object(object),
                );
            }
        };
        let timeline = self.timeline.clone();
        let mut queuing = timeline.queue_unseen(stream);
        let point = queuing.point();
        let is_announced =
            !self.objects.read().is_tagged(object.base) && self.pending.len() < MAX_ANNOUNCED;
        if is_announced {
            let (offset, value) = self.dead_entry(object.base, object.size);
            self.driver.store_in_tables(stream, offset, value);
            queuing.watch();
        }
        drop(queuing);
        if self.loan(object.base).is_some() {
            self.retire(object, Some(point));
        } else {
            self.pending.push_back(Pending {
                after: After::Stream(point),
                freed: Freed::Object(object),
                announced: is_announced.then_some(point),
                unmapping: None,
                reused_in: None,
            });
        }
    }

    pub(super) fn defer(&mut self, after: After, freed: Freed) {
        let pending = Pending {
            after,
            freed,
            announced: None,
            unmapping: None,
            reused_in: None,
        };
        if self.has_passed(&pending) {
            self.finish(pending.freed);
        } else {
            self.pending.push_back(pending);
        }
    }

    fn has_passed(&self, pending: &Pending) -> bool {
        let is_unused = match pending.after {
            After::Stream(point) => self.timeline.has_passed(point),
            After::All(position) => position <= self.timeline.positions().settled(),
        };
        is_unused && (pending.announced).is_none_or(|launch| self.timeline.has_passed(launch))
    }

    /// Finishes the frees that the timeline is known to have passed.
    #[inline]
    pub fn advance(&mut self) {
        let progress = self.timeline.positions().progress();
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.finish_passed();
        }
    }

    /// Likewise, after asking the driver if there are any.
    pub fn poll(&mut self) {
        if !self.pending.is_empty() || self.objects.read().has_unsettled() {
            self.timeline.poll();
            self.progress = self.timeline.positions().progress();
            self.finish_passed();
        }
    }

    /// As [`Heap::advance`], for a program that has just waited. Pools give memory back then.
    pub fn after_wait(&mut self) {
        // The program's waits say nothing of gpusafe's own stream.
        self.has_queued_writes();
        if self.objects.read().has_unsettled() {
            self.objects.write().settle();
        }
        self.mind_snapshots(self.timeline.positions().now());
        self.advance();
        self.trim_to_thresholds(true);
    }

    /// Whether some guard pages wait for the GPU.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether memory waits for the GPU that CUDA would have free for `size` bytes from `source`: after a
    /// `cudaFree` that could not wait, in many stream-ordered objects with pages of their own, or behind a
    /// free that no other stream can wait for.
    pub fn holds_back(&mut self, source: &Source, size: u64) -> bool {
        let mut ordered = 0;
        for pending in &self.pending {
            match (pending.after, &pending.freed) {
                (After::All(_), Freed::Object(_) | Freed::Block(_)) => return true,
                (_, Freed::Object(object)) if matches!(object.source, Source::StreamOrdered(_)) => {
                    ordered += object.size
                }
                // Its canary is still to be read.
                (_, Freed::Object(_)) if pending.unmapping.is_some() => return true,
                _ => {}
            }
        }
        (std::mem::take(&mut self.lacked_event) || ordered > MAX_HELD_BACK)
            && !self.is_pool_full(source, size)
    }

    #[cold]
    fn finish_passed(&mut self) {
        if self.objects.read().has_unsettled() {
            self.objects.write().settle();
        }
        // Finishing one may take others from the queue.
        let mut index = 0;
        while let Some(pending) = self.pending.get(index) {
            if !self.has_passed(pending) {
                index += 1;
            } else if let Some(pending) = self.pending.remove(index) {
                let left = self.pending.len();
                drop(pending.unmapping);
                self.finish(pending.freed);
                index = index.saturating_sub(left - self.pending.len().min(left));
            }
        }
    }

    fn finish(&mut self, freed: Freed) {
        match freed {
            Freed::Object(object) => self.retire(object, None),
            Freed::View(view) => self.close_view(&view, State::Freed(Default::default())),
            Freed::Block(block) => self.return_block(block, None),
            Freed::Reading(reading) => self.finish_reading(&reading),
        }
    }

    /// Lets an object's memory go. Only a block of an arena may be in use until a `point`.
    fn retire(&mut self, object: Object, point: Option<Point>) {
        self.remove_canary(object.base, Caller::GoesOn);
        let loan = self
            .loans
            .remove(&object.base)
            .or_else(|| self.loan(object.base));
        if let Some(loan) = loan.filter(|loan| is_in_arena(loan.block.start)) {
            match (loan.view, point) {
                (Some(view), Some(point)) => self.defer(After::Stream(point), Freed::View(view)),
                (Some(view), None) => self.close_view(&view, object.state),
                (None, _) => {}
            }
            if object.size <= LARGEST_SMALL {
                self.hold(Held::Block(loan.block, point));
            } else {
                self.return_block(loan.block, point);
            }
            return;
        }
        self.objects.write().withdraw(object.base);
        if !object.placed {
            self.notices.push(Notice::Refund(object.base));
            return self.hold(Held::Foreign(object));
        }
        if let Some(backing) = self
            .allocator
            .backing(object.base)
            .filter(|backing| backing.exclusive)
        {
            let state = self
                .objects
                .read()
                .at(object.base)
                .map(|object| object.state);
            self.close_segment(
                backing.start,
                state.unwrap_or(State::Freed(Default::default())),
            );
        }
        if let Err(error) = self.allocator.free(object.base) {
            tracing::debug!("cannot unmap {:#x}: {error}", object.base);
        }
    }

    fn hold(&mut self, held: Held) {
        let most = self.settings.quarantine_bytes;
        if held.bytes() > most {
            return self.let_go(held);
        }
        self.quarantine.bytes += held.bytes();
        self.quarantine.held.push_back(held);
        self.shrink_quarantine(most, MAX_QUARANTINED);
    }

    fn shrink_quarantine(&mut self, bytes: u64, count: usize) {
        while (self.quarantine.bytes > bytes || self.quarantine.held.len() > count)
            && let Some(oldest) = self.quarantine.held.pop_front()
        {
            self.quarantine.bytes -= oldest.bytes();
            self.let_go(oldest);
        }
    }

    pub(super) fn empty_quarantine(&mut self) {
        self.shrink_quarantine(0, 0);
    }

    fn let_go(&mut self, held: Held) {
        match held {
            Held::Block(block, point) => {
                self.return_block(
                    block,
                    point.filter(|&point| !self.timeline.has_passed(point)),
                );
            }
            Held::Foreign(object) => self.releases.push(object),
        }
    }

    /// Whether [`Heap::take_releases`] would give any.
    pub fn has_releases(&self) -> bool {
        !self.releases.is_empty()
    }

    /// Forgets the objects that are CUDA's to free now, and gives them. CUDA's free waits for the GPU,
    /// so this is for calls that may.
    pub fn take_releases(&mut self) -> Vec<Object> {
        let mut objects = self.objects.write();
        self.releases
            .iter()
            .for_each(|object| objects.forget(object.base));
        std::mem::take(&mut self.releases)
    }

    /// Gives back all freed memory that the GPU is done with. False if there was none.
    pub fn reclaim(&mut self) -> bool {
        let held = |heap: &Self| heap.allocator.statistics().physical_bytes;
        let before = (held(self), self.pending.len(), self.quarantine.bytes);
        self.timeline.poll();
        self.finish_passed();
        self.empty_quarantine();
        self.release_scratch();
        self.trim(0);
        self.allocator.trim_all();
        before != (held(self), self.pending.len(), 0)
    }

    /// Frees what dies with `context`, after [`Heap::verify_canaries`] and [`Heap::end_work`]. Its live objects end in `state`.
    pub fn context_ended(&mut self, context: ContextHandle, state: State) {
        let is_owned = |object: &Object| object.context == Some(context);
        self.finish_passed();
        let mut dying: Vec<_> = self
            .objects
            .read()
            .live()
            .filter(|object| is_owned(object))
            .cloned()
            .collect();
        self.pending.retain(|pending| match &pending.freed {
            // Another context's stream may have yet to write its entry.
            Freed::Object(object)
                if is_owned(object)
                    && (pending.announced).is_none_or(|at| self.timeline.has_passed(at)) =>
            {
                dying.push(object.clone());
                false
            }
            _ => true,
        });
        self.quarantine.held.retain(|held| match held {
            Held::Foreign(object) if is_owned(object) => {
                self.quarantine.bytes -= object.size;
                dying.push(object.clone());
                false
            }
            _ => true,
        });
        dying.extend(self.releases.extract_if(.., |object| is_owned(object)));
        for object in dying {
            self.objects.write().end(object.base, state);
            if object.placed {
                self.canaries.written.remove(&object.base);
                self.retire(object, None);
            } else {
                self.notices.push(Notice::Refund(object.base));
                self.objects.write().forget(object.base);
            }
        }
        self.objects.write().drop_nodes_of(context);
        self.reclaim();
    }
}
