//! What a pool such as CuPy's needs besides [loans](super::loans): it asks for blocks that are too small
//! to be segments, and its graphs have no pools of their own.

use std::ops::Range;

use gpusafe_mmu::{Gpu, Vmm};
use gpusafe_stacks::StackId;

use super::arena::Kind;
use super::free::{After, Freed};
use super::{BLOCK_BYTES, Heap, LARGEST_SMALL, Loan};

/// A free that has been put off.
pub struct Graphed {
    /// Of the tensor's block.
    end: u64,
    address: u64,
    stack: StackId,
}

impl<V: Vmm> Heap<V> {
    /// Gives a framework `bytes` to cut tensors from, if they are too few to be a segment. Their
    /// address is made up, and only for [`Heap::lend`].
    pub fn take_for_framework(&mut self, gpu: Gpu, bytes: u64) -> Option<u64> {
        let bytes = Some(bytes).filter(|bytes| (1..=LARGEST_SMALL).contains(bytes))?;
        let block = self.take_block(
            gpu,
            Kind::Framework,
            bytes.next_multiple_of(BLOCK_BYTES),
            None,
        );
        Some(block.ok()?.start)
    }

    /// Undoes that, once the work so far is done.
    pub fn return_from_framework(&mut self, start: u64, bytes: u64) {
        let block = start..start + bytes.next_multiple_of(BLOCK_BYTES);
        self.end_graphed(&block);
        let now = self.timeline.positions().now();
        self.defer(After::All(now), Freed::Block(block));
    }

    /// As [`Heap::take_back`], for a framework whose graphs have no pools of their own. A program may
    /// keep freed bytes for a graph there, so a tensor that one may hold lasts until they go to another.
    #[inline]
    pub fn take_back_unless_graphed(&mut self, address: u64, stack: StackId) {
        let objects = self.objects.read();
        let is_graphed = (objects.at(address)).is_some_and(|object| {
            object.source.is_tensor() && !object.permanent && objects.is_known_to_graphs(object)
        });
        drop(objects);
        let Some(Loan { block, .. }) = is_graphed.then(|| self.loan(address)).flatten() else {
            self.take_back(address, stack);
            return;
        };
        // A graph's own tensors may have these bytes meanwhile.
        self.end_canary(address);
        self.reserve_tag(address);
        (self.graphed).insert(
            block.start,
            Graphed {
                end: block.end,
                address,
                stack,
            },
        );
    }

    /// Carries out the frees that [`Heap::take_back_unless_graphed`] has put off in `block`.
    #[inline]
    pub(super) fn end_graphed(&mut self, block: &Range<u64>) {
        while let Some((
            &start,
            &Graphed {
                end,
                address,
                stack,
            },
        )) = self.graphed.range(..block.end).next_back()
            && end > block.start
        {
            self.graphed.remove(&start);
            self.take_back(address, stack);
        }
    }
}
