//! Tells kernels of frees in stream order, before the host has seen the GPU get there.

use gpusafe_mmu::Vmm;
use gpusafe_uapi::device::Entry;

use super::Heap;
use super::free::{After, Freed, Pending};
use crate::driver::StreamInfo;
use crate::timeline::{Point, Queuing};

/// A stream tells of at most so many objects with guard pages at a time. Each takes room in its
/// queue, and a full queue would block the program.
pub(super) const MAX_ANNOUNCED: usize = 256;

impl<V: Vmm> Heap<V> {
    /// Has `stream` mark the entry of a freed object dead. That must stay its own until then.
    pub(super) fn announce(&self, stream: StreamInfo, base: u64, size: u64) {
        let offset = self.objects.write().tables.size_for_stream(base);
        (self.driver).store_in_tables(stream, offset as u64, size | Entry::DEAD);
    }

    /// For the launch that is `queuing` in `stream`, and that looks pointers up. If it follows all
    /// earlier work, it finds every freed object dead, however far behind the GPU is.
    pub fn before_lookups(&mut self, stream: StreamInfo, queuing: &mut Queuing<'_>) {
        self.poll();
        let launch = queuing.position();
        let is_due = |pending: &Pending| match (&pending.freed, pending.after) {
            (Freed::View(_), After::All(position) | After::Stream(Point { position, .. })) => {
                position <= launch
            }
            _ => false,
        };
        let has_unstamped = self.objects.read().has_unstamped();
        if !(has_unstamped || self.pending.iter().any(is_due))
            || !self.timeline.follows_all(stream.id)
        {
            return;
        }
        if has_unstamped {
            let (passed, offset) = self.objects.write().tables.stamp_for_stream();
            if self.driver.store_in_tables(stream, offset as u64, passed) {
                (self.objects.write()).stamp(launch, passed & !Entry::UNSTAMPED);
            }
        }
        let mut pending = std::mem::take(&mut self.pending);
        let due = pending.iter_mut().filter(|one| is_due(one));
        for Pending { after, freed } in due.take(MAX_ANNOUNCED) {
            let Freed::View(view) = freed else { continue };
            let owner = (self.objects.read().owner(view.address())).map(|own| (own.base, own.size));
            if let Some((base, size)) = owner {
                self.announce(stream, base, size);
            }
            *after = After::Announcement(queuing.point());
            queuing.watch();
        }
        self.pending = pending;
    }
}
