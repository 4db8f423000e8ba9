//! Tells kernels of frees in stream order, before the host has seen the GPU get there.

use gpusafe_mmu::Vmm;
use gpusafe_uapi::device::Entry;

use super::Heap;
use super::free::{After, Freed};
use crate::timeline::{Point, Queuing};

/// A stream tells of at most so many objects with guard pages at a time. Each takes room in its
/// queue, and a full queue would block the program.
pub(super) const MAX_ANNOUNCED: usize = 256;

/// An offset in the kernels' tables, and what a stream is to store there.
pub type Store = (u64, u64);

impl<V: Vmm> Heap<V> {
    /// What marks the entry of a freed object dead. That must stay its own until the store is made.
    pub(super) fn dead_entry(&self, base: u64, size: u64) -> Store {
        let offset = self.objects.write().tables.size_for_stream(base);
        (offset as u64, size | Entry::DEAD)
    }

    /// Keeps the freed objects out of the snapshot of the launch that is `queuing`. Gives what its stream must
    /// store before it, so that the host's tables agree however far behind the GPU is.
    pub fn announce_frees(&mut self, queuing: &mut Queuing<'_>) -> Vec<Store> {
        let (launch, mut stores) = (queuing.point(), Vec::new());
        self.mind_reuses(launch.stream);
        let is_told = |at: Point| self.timeline.precedes(at, launch.stream);
        let (mut due, mut freed, mut has_foreign) = (Vec::new(), Vec::new(), false);
        for (index, one) in self.pending.iter().enumerate() {
            let is_later = match one.after {
                After::All(position) => position >= launch.position,
                // The launch itself may have become the point of an earlier free.
                After::Stream(point) => point.position > launch.position,
            };
            if is_later {
                continue;
            }
            let guarded = (one.freed.guarded(&self.objects.read())).map(|own| (own.base, own.size));
            freed.extend(guarded.map(|(base, _)| base));
            if due.len() < MAX_ANNOUNCED && !one.announced.is_some_and(is_told) {
                has_foreign |= matches!(&one.freed, Freed::Object(own) if !own.placed);
                due.extend(guarded.map(|own| (index, own)));
            }
        }
        let mut objects = self.objects.write();
        freed.into_iter().for_each(|base| objects.outdate(base));
        let has_unstamped = objects.has_unstamped();
        drop(objects);
        // Their entries move as others come and go, so no stream can be told where to write.
        if has_foreign {
            self.may_miss_lookup(
                "the free of some managed or pinned memory could not wait for the GPU",
            );
        }
        if !has_unstamped && due.is_empty() || !queuing.follows_checked() {
            return stores;
        }
        if has_unstamped {
            let mut objects = self.objects.write();
            let (offset, passed) = objects.tables.stamp_for_stream();
            objects.stamp(queuing.position(), passed & !Entry::UNSTAMPED);
            stores.push((offset as u64, passed));
        }
        for (index, (base, size)) in due {
            stores.push(self.dead_entry(base, size));
            self.pending[index].announced = Some(launch);
            queuing.watch();
        }
        stores
    }

    /// Tells the user if the launch with lookups at `position`, or an earlier one, lacks the snapshot that it needs.
    #[inline]
    pub fn mind_snapshots(&mut self, position: u64) {
        if self.objects.read().misleads(position) {
            self.may_miss_lookup(
                "another stream's such kernel may run beside it, or too many changes are queued",
            );
        }
    }

    fn may_miss_lookup(&mut self, why: &str) {
        self.shortfall(
            "a kernel that loads a pointer to memory that was just freed, or is allocated later, may use it unseen",
            why,
            "--blocking-launches catches that",
        );
    }
}
