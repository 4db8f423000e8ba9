//! Unmaps a freed object in a stream, right before an unchecked kernel that is given it.
//!
//! Only guard pages can stop such a kernel. But earlier work may still use the object, and the launch
//! must not wait for that. So the stream calls the host in between. That call takes no lock of the heap's
//! or of CUDA's, whose holders may be waiting for this very stream.

use std::ops::Range;
use std::sync::{Arc, Once};

use gpusafe_mmu::{Gpu, Vmm};

use super::Heap;
use super::free::{After, Freed};
use super::watches::Suspect;
use crate::driver::Driver;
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
        let (pending, stream) = (&mut self.pending[index], launch.stream);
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
        // CUDA may run one host function at a time, and the program's may be waiting for this stream.
        if !self.timeline.follows_waiting(stream.id) {
            return Err("work of another stream may be waiting for the program");
        }
        let ranges = self
            .allocator
            .pages_of(view.map_or(base, |view| view.start));
        let ranges = ranges.ok_or("this driver's guards are too coarse")?;
        if ranges.iter().any(|(gpu, _)| *gpu != launch.gpu) {
            return Err("it lies on another GPU");
        }
        let unmapping = pending.unmapping.get_or_insert_with(|| Unmapping {
            pages: Arc::new(Pages {
                driver: self.driver.clone(),
                ranges,
                unmapped: Once::new(),
            }),
            done: launch.point,
        });
        unmapping.done = launch.point;
        let pages = unmapping.pages.clone();
        if self.read_last(launch, base) {
            self.pending[index].after = After::Stream(launch.point);
        }
        let is_queued = (self.driver).call_in(stream, Box::new(move || pages.unmap()));
        is_queued
            .then_some(())
            .ok_or("CUDA refused a host function")
    }
}
