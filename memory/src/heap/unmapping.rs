//! Unmaps a freed object in a stream, right before an unchecked kernel that is given it, or before the first
//! use of the next tensor in its bytes.
//!
//! Earlier work may still use the object, and the launch must not wait for that. So the stream calls the
//! host in between. That call takes no lock of the heap's or of CUDA's, whose holders may be waiting for
//! this very stream.

use std::ops::Range;
use std::sync::{Arc, Once};

use gpusafe_mmu::{Gpu, Vmm};

use super::Heap;
use super::free::{After, Freed};
use super::guards::overlap;
use super::watches::Suspect;
use crate::driver::{Driver, StreamId};
use crate::timeline::Point;

struct Pages {
    driver: Arc<dyn Driver>,
    ranges: Vec<(Gpu, Range<u64>)>,
    unmapped: Once,
}

impl Pages {
    fn unmap(&self) {
        self.unmapped.call_once(|| {
            for (gpu, pages) in &self.ranges {
                self.driver.unmap(*gpu, pages.clone());
            }
        });
    }
}

/// The pages of a pending free, which some stream is to unmap. Dropping it unmaps them at once, so
/// that a late stream cannot take them from the next object at those addresses.
pub struct Unmapping {
    pages: Arc<Pages>,
    /// They are gone for the work that comes after this.
    done: Point,
}

impl Drop for Unmapping {
    fn drop(&mut self) {
        self.pages.unmap();
    }
}

impl<V: Vmm> Heap<V> {
    /// Has the stream of `launch` first unmap the freed objects with guard pages at `pointers`. The user
    /// is told if that cannot be done.
    #[inline]
    pub fn unmap_before(&mut self, launch: Suspect, pointers: impl Iterator<Item = u64>) {
        if self.pending.is_empty() {
            return;
        }
        for pointer in pointers {
            if self.pending_at(pointer).is_none() {
                continue;
            }
            self.poll();
            if let Err(why) = self.unmap_in_stream(launch, pointer) {
                self.shortfall(
                    "an unchecked kernel whose arguments point to memory that was just freed may use it unseen",
                    why,
                    "--blocking-launches catches that",
                );
            }
        }
    }

    /// Notes that a tensor of `stream` has `block`, where other streams may yet use freed ones.
    #[inline]
    pub(super) fn note_reuse(&mut self, block: &Range<u64>, stream: StreamId) {
        for pending in &mut self.pending {
            if let (Freed::View(view), After::All(position)) = (&pending.freed, pending.after)
                && overlap(&view.block, block)
                && !self.timeline.all_precede(position, stream)
            {
                (pending.reused_in, self.has_reuses) = (Some(stream), true);
            }
        }
    }

    /// Whether [`Heap::unmap_replaced`] may have something to do.
    pub fn has_reuses(&self) -> bool {
        self.has_reuses
    }

    /// Has the stream of `launch` first unmap the freed tensors whose bytes have gone to those at `pointers`,
    /// whatever other streams do. Until then it may still be made to wait for them.
    #[cold]
    pub fn unmap_replaced(&mut self, launch: Suspect, pointers: impl Iterator<Item = u64>) {
        for pointer in pointers {
            let base = self.objects.read().owner(pointer).map(|own| own.base);
            let Some(loan) = base.and_then(|base| self.loan(base)) else {
                continue;
            };
            for index in 0..self.pending.len() {
                let pending = &mut self.pending[index];
                if let Freed::View(view) = &pending.freed
                    && overlap(&view.block, &loan.block)
                    && (pending.reused_in.take_if(|own| *own == launch.stream.id)).is_some()
                    && pending.unmapping.is_none()
                {
                    let start = view.start;
                    pending.after = After::Stream(launch.point);
                    // Failing that, they go when the host sees the stream pass the launch.
                    if let Ok(pages) = self.prepare_unmapping(index, start, launch) {
                        (self.driver).call_in(launch.stream, Box::new(move || pages.unmap()));
                    }
                }
            }
        }
        self.has_reuses = self.pending.iter().any(|own| own.reused_in.is_some());
    }

    /// The index of the pending free, and the base, of the object with guard pages at `pointer`.
    fn pending_at(&self, pointer: u64) -> Option<(usize, u64)> {
        let objects = self.objects.read();
        let object = objects.owner(pointer)?;
        (!object.is_live() && object.holds(pointer, 1)).then_some(())?;
        let index = self.pending.iter().position(|pending| {
            (pending.freed.guarded(&objects)).is_some_and(|own| own.id == object.id)
        })?;
        Some((index, object.base))
    }

    #[cold]
    fn unmap_in_stream(&mut self, launch: Suspect, pointer: u64) -> Result<(), &'static str> {
        let Some((index, base)) = self.pending_at(pointer) else {
            return Ok(());
        };
        let (pending, stream) = (&self.pending[index], launch.stream);
        let view = match &pending.freed {
            Freed::View(view) => Some(view),
            _ => self.loans.get(&base).and_then(|loan| loan.view.as_ref()),
        };
        let is_before = |point| self.timeline.precedes(point, stream.id);
        if (pending.unmapping.as_ref()).is_some_and(|own| is_before(own.done)) {
            return Ok(());
        }
        let is_unused = match pending.after {
            After::Stream(point) => is_before(point),
            After::All(position) => self.timeline.all_precede(position, stream.id),
        };
        if !is_unused {
            return Err("earlier work of another stream may still use it");
        }
        let start = view.map_or(base, |view| view.start);
        let pages = self.prepare_unmapping(index, start, launch)?;
        if self.read_last(launch, base) {
            self.pending[index].after = After::Stream(launch.point);
        }
        let is_queued = (self.driver).call_in(stream, Box::new(move || pages.unmap()));
        is_queued
            .then_some(())
            .ok_or("CUDA refused a host function")
    }

    /// Gives the pages of the pending free at `index`, which are mapped at `start`, for the stream of `launch` to unmap.
    fn prepare_unmapping(
        &mut self,
        index: usize,
        start: u64,
        launch: Suspect,
    ) -> Result<Arc<Pages>, &'static str> {
        // CUDA may run one host function at a time, and the program's may be waiting for this stream.
        if !self.timeline.follows_waiting(launch.stream.id) {
            return Err("work of another stream may be waiting for the program");
        }
        let ranges = self.allocator.pages_of(start);
        let ranges = ranges.ok_or("this driver's guards are too coarse")?;
        if ranges.iter().any(|(gpu, _)| *gpu != launch.gpu) {
            return Err("it lies on another GPU");
        }
        let pending = &mut self.pending[index];
        let unmapping = pending.unmapping.get_or_insert_with(|| Unmapping {
            pages: Arc::new(Pages {
                driver: self.driver.clone(),
                ranges,
                unmapped: Once::new(),
            }),
            done: launch.point,
        });
        unmapping.done = launch.point;
        Ok(unmapping.pages.clone())
    }
}
