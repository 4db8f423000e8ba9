//! The blocks of a framework that caches GPU memory.
//!
//! The framework keeps its own allocator, so it needs no more memory than without gpusafe, and reuses
//! it in the order that it always does. But in place of a block's address the program gets another.

use std::ops::Range;

use gpusafe_mmu::{Error, Granularity, Vmm};
use gpusafe_stacks::StackId;

use super::arena::is_in_arena;
use super::free::{After, Freed};
use super::guards::View;
use super::{BLOCK_BYTES, Heap};
use crate::driver::{StreamId, StreamInfo};
use crate::objects::{Framework, Object, Source, State};

/// How a tensor will be protected, which decides the size of its block.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// To ask the framework for.
    pub bytes: u64,
    /// Whether [`Borrower::stream`] is needed.
    pub wants_stream: bool,
    /// It is to have guard pages.
    pub guarded: bool,
}

/// A tensor that has just been given a block.
#[derive(Clone, Copy, Debug)]
pub struct Borrower {
    /// Whose it is.
    pub framework: Framework,
    /// Its bytes.
    pub size: u64,
    /// Where it was made.
    pub stack: StackId,
    /// It may belong to a graph's pool, and so be used by replays long after its free.
    pub permanent: bool,
    /// The stream in whose order the framework reuses the block.
    pub stream: Option<StreamInfo>,
}

/// The block of a live object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loan {
    /// As its allocator knows it, in whole steps of [`BLOCK_BYTES`].
    pub block: Range<u64>,
    /// Where the object lies in that.
    pub offset: u64,
    /// The object's bytes.
    pub size: u64,
    /// The ordinal of its GPU.
    pub device: i32,
    /// See [`Borrower::permanent`].
    pub permanent: bool,
    pub(super) view: Option<View>,
}

impl Loan {
    /// A tagged tensor's, which its record tells.
    fn tagged(block: Range<u64>, object: &Object) -> Self {
        Self {
            block,
            offset: 0,
            size: object.size,
            device: object.device,
            permanent: false,
            view: None,
        }
    }

    /// The [`Plan::bytes`] that its block was asked for with.
    pub fn requested(&self) -> u64 {
        requested(self.size, self.block.end - self.block.start)
    }
}

/// The framework rounds sizes itself, and its records should show the program's where they can.
fn requested(size: u64, padded: u64) -> u64 {
    if padded == size.next_multiple_of(BLOCK_BYTES) {
        size
    } else {
        padded
    }
}

impl<V: Vmm> Heap<V> {
    /// Decides about a tensor of `size` bytes. None if no block can be so large, or so small.
    #[inline]
    pub fn plan(&mut self, size: u64, stack: StackId, permanent: bool) -> Option<Plan> {
        size.checked_next_multiple_of(BLOCK_BYTES)
            .filter(|&bytes| bytes > 0)?;
        let wanted = !self.settings.tags || !permanent && self.first_tensors.pick(stack);
        let guarded = wanted && self.allocator.granularity() == Granularity::Page;
        let padded = if guarded { self.padded(size)? } else { size };
        Some(Plan {
            bytes: requested(size, padded),
            wants_stream: guarded || !self.pending.is_empty(),
            guarded,
        })
    }

    /// Makes a tensor of the block at `start` on `device`, and gives its address. None if `start` is made
    /// up, and the tensor can have no other.
    #[inline]
    pub fn lend(&mut self, start: u64, device: i32, plan: Plan, borrower: Borrower) -> Option<u64> {
        let Borrower {
            framework,
            size,
            stack,
            permanent,
            stream,
        } = borrower;
        let block = start..start + plan.bytes.next_multiple_of(BLOCK_BYTES);
        if !permanent {
            self.end_graphed(&block);
        }
        if let Some(stream) = stream {
            self.advance();
            self.note_reuse(&block, stream.id);
        }
        let object = Object {
            device,
            permanent,
            ..Object::new(start, size, Source::Tensor(framework), stack)
        };
        let why = match self.place_block(&block, plan.guarded, object, stream.map(|own| own.id)) {
            Ok(base) => return Some(base),
            Err(_) if is_in_arena(start) => return None,
            Err(why) => why,
        };
        self.shortfall(
            "some tensors have neither tags nor guard pages, so a use after free is caught only until their memory is reused",
            why,
            "the framework's own allocator and pools give them both",
        );
        let mut objects = self.objects.write();
        objects.uncarve(block.clone());
        if !permanent {
            objects.carve(start, size, stack);
        }
        (self.loans).insert(
            start,
            Loan {
                block,
                offset: 0,
                size,
                device,
                permanent,
                view: None,
            },
        );
        Some(start)
    }

    /// Records `object` in `block`, behind guard pages if it is to be `guarded` and can be.
    #[inline]
    pub(super) fn place_block(
        &mut self,
        block: &Range<u64>,
        guarded: bool,
        object: Object,
        stream: Option<StreamId>,
    ) -> Result<u64, Error> {
        let home = (self.segment_of(block)).or_else(|| self.adopt_segment(block));
        let home = home.ok_or(Error::Unplaceable("their memory is from another allocator"))?;
        let Object {
            size,
            device,
            permanent,
            ..
        } = object;
        let loan = Loan {
            block: block.clone(),
            offset: 0,
            size,
            device,
            permanent,
            view: None,
        };
        if guarded {
            match self.guard(block, object.clone(), stream) {
                Ok((view, base)) => {
                    let offset = base - view.address();
                    (self.loans).insert(base, Loan { offset, view: Some(view), ..loan });
                    return Ok(base);
                }
                Err(why) => self.shortfall(
                    "some objects have a tag but no guard pages, so kernels without checks can overrun them",
                    why,
                    "fewer live allocations, or PyTorch without expandable_segments, would have them",
                ),
            }
        }
        let (base, has_own_record) = self.tag(home, block, object)?;
        if !has_own_record {
            self.loans.insert(base, loan);
        }
        Ok(base)
    }

    /// The block of the object at `address`.
    #[inline]
    pub fn loan(&self, address: u64) -> Option<Loan> {
        self.loans.get(&address).cloned().or_else(|| {
            let objects = self.objects.read();
            let (block, object) = objects.tagged_block(address)?;
            Some(Loan::tagged(block, object))
        })
    }

    /// The live tensors that are permanent, by their addresses.
    pub fn permanent_loans(&self) -> Vec<(u64, Loan)> {
        let permanent = self.loans.iter().filter(|(_, loan)| loan.permanent);
        permanent
            .map(|(&address, loan)| (address, loan.clone()))
            .collect()
    }

    /// Undoes [`Heap::take_back`] for a permanent tensor.
    pub fn renew(&mut self, address: u64, loan: Loan) {
        self.loans.insert(address, loan);
    }

    /// Ends the tensor at `address`, if there is one, and gives its block.
    #[inline]
    pub fn take_back(&mut self, address: u64, stack: StackId) -> Option<Loan> {
        let state = State::Freed(stack);
        let Some(loan) = self.loans.remove(&address) else {
            let mut objects = self.objects.write();
            let tagged = objects.tagged_block(address);
            let (block, object) = tagged.filter(|(_, object)| {
                object.source.is_tensor() && !matches!(object.state, State::Freed(_))
            })?;
            let loan = Loan::tagged(block, object);
            let is_known = objects.is_known_to_graphs(object);
            objects.end(address, state);
            drop(objects);
            if is_known {
                self.reserve_tag(address);
            }
            return Some(loan);
        };
        match &loan.view {
            _ if loan.permanent => {}
            None if address == loan.block.start => _ = self.objects.write().release(address, state),
            None => {}
            Some(view) => self.free_guarded(address, view.clone(), stack),
        }
        Some(loan)
    }

    fn free_guarded(&mut self, address: u64, view: View, stack: StackId) {
        self.end_canary(address);
        let mut objects = self.objects.write();
        objects.end(address, State::Freed(stack));
        let object = objects.at(address);
        let known = object.map(|object| (object.allocated, objects.is_known_to_graphs(object)));
        let (allocated, in_a_graph) = known.unwrap_or_default();
        drop(objects);
        if self.settings.tags || self.first_frees.pick([allocated, stack]) || in_a_graph {
            // Other streams may use a freed tensor harmlessly, until its block is taken again.
            self.defer(
                After::All(self.timeline.positions().now()),
                Freed::View(view),
            );
        } else {
            self.keep_view(view);
        }
    }
}
