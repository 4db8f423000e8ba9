//! The end of a freed tensor's view, when its block is reused before all streams have passed the free.

use std::ops::Range;

use gpusafe_mmu::Vmm;

use super::Heap;
use super::free::{After, Freed, Pending};
use super::guards::overlap;
use crate::driver::StreamId;
use crate::objects::Object;
use crate::timeline::Queuing;

impl<V: Vmm> Heap<V> {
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

    /// Whether [`Heap::hasten_views`] may have something to do.
    pub fn has_reuses(&self) -> bool {
        self.has_reuses
    }

    /// Before work that is given `pointers`: has the views of the freed tensors that were in their blocks go once its
    /// stream gets there, whatever other streams do. Until now it could still be made to wait for those.
    #[cold]
    pub fn hasten_views(&mut self, queuing: &mut Queuing<'_>, pointers: impl Iterator<Item = u64>) {
        let (point, mut is_next) = (queuing.point(), None);
        for pointer in pointers {
            let live = |own: &Object| own.is_live().then_some(own.base);
            let base = self.objects.read().owner(pointer).and_then(live);
            let Some(loan) = base.and_then(|base| self.loan(base)) else {
                continue;
            };
            for pending in &mut self.pending {
                if let (Freed::View(view), After::All(position)) = (&pending.freed, pending.after)
                    && overlap(&view.block, &loan.block)
                    && pending.reused_in.take().is_some()
                    && !self.timeline.all_precede(position, point.stream)
                {
                    pending.after = match is_next.get_or_insert_with(|| queuing.is_next()) {
                        true => After::All(0),
                        false => After::Stream(point),
                    };
                }
            }
        }
        match is_next {
            Some(true) => self.poll(),
            Some(false) => queuing.watch(),
            None => {}
        }
        let is_open = |own: &Pending| own.reused_in.is_some() && matches!(own.after, After::All(_));
        self.has_reuses = self.pending.iter().any(is_open);
    }

    /// Tells the user if a launch with lookups in `stream` may be such work. To take it for that could stop a
    /// program that orders its streams before the real first use.
    pub(super) fn mind_reuses(&mut self, stream: StreamId) {
        let is_open = |own: &Pending| {
            own.reused_in == Some(stream)
                && matches!(own.after, After::All(at) if !self.timeline.all_precede(at, stream))
        };
        if self.has_reuses && self.pending.iter().any(is_open) {
            self.shortfall(
                "a freed tensor may be used unseen by another stream's earlier work",
                "its memory has gone to a tensor that a kernel may reach through a loaded pointer",
                "if that work uses it, call record_stream before the free",
            );
        }
    }
}
