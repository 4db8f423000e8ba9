//! Tells kernels of frees in stream order, before the host has seen the GPU get there.

use gpusafe_mmu::Vmm;
use gpusafe_uapi::device::Entry;

use super::Heap;
use super::free::{After, Freed, Pending};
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
    /// dead however far behind the GPU is. Nothing, unless it follows all earlier work.
    pub fn announce_frees(&mut self, stream: StreamId, queuing: &mut Queuing<'_>) -> Vec<Store> {
        let (launch, mut stores) = (queuing.position(), Vec::new());
        let is_due = |pending: &Pending| match (&pending.freed, pending.after) {
            (Freed::View(_), After::All(position) | After::Stream(Point { position, .. })) => {
                position <= launch
            }
            _ => false,
        };
        let has_unstamped = self.objects.read().has_unstamped();
        if !(has_unstamped || self.pending.iter().any(is_due)) || !self.timeline.follows_all(stream)
        {
            return stores;
        }
        if has_unstamped {
            let mut objects = self.objects.write();
            let (offset, passed) = objects.tables.stamp_for_stream();
            objects.stamp(launch, passed & !Entry::UNSTAMPED);
            stores.push((offset as u64, passed));
        }
        let mut pending = std::mem::take(&mut self.pending);
        let due = pending.iter_mut().filter(|one| is_due(one));
        for Pending { after, freed } in due.take(MAX_ANNOUNCED) {
            let Freed::View(view) = freed else { continue };
            let owner = (self.objects.read().owner(view.address())).map(|own| (own.base, own.size));
            stores.extend(owner.map(|(base, size)| self.dead_entry(base, size)));
            *after = After::Announcement(queuing.point());
            queuing.watch();
        }
        self.pending = pending;
        stores
    }
}
