//! Tells kernels of frees in stream order, before the host has seen the GPU get there.

use gpusafe_mmu::Vmm;
use gpusafe_uapi::device::Entry;

use super::Heap;
use super::free::{After, Freed};
use crate::driver::StreamId;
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

    /// What `stream` must store before the launch that is `queuing`, so that its lookups find freed blocks
    /// dead however far behind the GPU is. The user is told if that cannot be done for all.
    pub fn announce_frees(&mut self, stream: StreamId, queuing: &mut Queuing<'_>) -> Vec<Store> {
        let has_listed = self.objects.read().has_unsettled();
        if !has_listed && self.pending.is_empty() {
            return Vec::new();
        }
        // A kernel that can run beside it may still have to find them.
        let stores = (self.timeline.follows_checked(stream)).then(|| self.stores_before(queuing));
        if (has_listed && stores.is_none()) || self.has_unannounced(stream) {
            self.shortfall(
                "a kernel that loads a pointer to memory that was just freed may use it unseen",
                "work from before the free may still run beside it",
                "--blocking-launches catches that",
            );
        }
        stores.unwrap_or_default()
    }

    /// Whether the next launch in `stream` may find a freed object with an entry of its own live.
    fn has_unannounced(&self, stream: StreamId) -> bool {
        self.pending.iter().any(|one| {
            let is_told = |at: Point| at.stream == stream || self.timeline.precedes(at, stream);
            !one.announced.is_some_and(is_told)
                && match &one.freed {
                    Freed::View(_) => true,
                    Freed::Object(object) => !self.objects.read().is_tagged(object.base),
                    Freed::Block(_) | Freed::Reading(_) => false,
                }
        })
    }

    fn stores_before(&mut self, queuing: &mut Queuing<'_>) -> Vec<Store> {
        let (launch, mut stores) = (queuing.position(), Vec::new());
        if self.objects.read().has_unstamped() {
            let mut objects = self.objects.write();
            let (offset, passed) = objects.tables.stamp_for_stream();
            objects.stamp(launch, passed & !Entry::UNSTAMPED);
            stores.push((offset as u64, passed));
        }
        let mut pending = std::mem::take(&mut self.pending);
        let due = pending.iter_mut().filter_map(|one| {
            let (After::All(position) | After::Stream(Point { position, .. })) = one.after;
            match (&one.freed, &mut one.announced) {
                (Freed::View(view), announced @ None) if position <= launch => {
                    Some((view, announced))
                }
                _ => None,
            }
        });
        for (view, announced) in due.take(MAX_ANNOUNCED) {
            let owner = (self.objects.read().owner(view.address())).map(|own| (own.base, own.size));
            stores.extend(owner.map(|(base, size)| self.dead_entry(base, size)));
            *announced = Some(queuing.point());
            queuing.watch();
        }
        self.pending = pending;
        stores
    }
}
