//! The program's own allocations.

use gpusafe_mmu::{Error, Gpu, Granularity, Vmm};
use gpusafe_stacks::StackId;
use gpusafe_uapi::address::{PAGE_BYTES, REGION_BYTES};

use super::arena::Kind;
use super::{BLOCK_BYTES, Heap, LARGEST_SMALL};
use crate::driver::{ContextHandle, StreamInfo};
use crate::objects::{Object, Source};

/// An allocation to make.
#[derive(Clone, Debug)]
pub struct Request {
    /// Where.
    pub gpu: Gpu,
    /// Its bytes.
    pub size: u64,
    /// The call that asks.
    pub source: Source,
    /// Where that was made.
    pub stack: StackId,
    /// The context that it dies with, if any.
    pub context: Option<ContextHandle>,
    /// The stream in whose order it is made, if any.
    pub stream: Option<StreamInfo>,
}

impl<V: Vmm> Heap<V> {
    /// Places an object and gives its address. Never waits for the GPU.
    pub fn allocate(&mut self, request: &Request) -> Result<u64, Error> {
        self.advance();
        self.charge(&request.source, request.size, |heap| {
            match heap.try_allocate(request) {
                Err(Error::OutOfMemory | Error::OverQuota) if heap.reclaim() => {
                    heap.try_allocate(request)
                }
                outcome => outcome,
            }
        })
    }

    fn try_allocate(&mut self, request: &Request) -> Result<u64, Error> {
        let &Request {
            gpu,
            size,
            stack,
            context,
            stream,
            ..
        } = request;
        if !(1..REGION_BYTES).contains(&size) {
            return Err(Error::Unplaceable("no slot has that size"));
        }
        let object = Object {
            context,
            device: gpu.ordinal,
            ..Object::new(0, size, request.source.clone(), stack)
        };
        let alignment = self.settings.alignment;
        let small = size <= LARGEST_SMALL;
        let first = if small {
            &mut self.first_small
        } else {
            &mut self.first_large
        };
        let guarded = !self.settings.tags || alignment > BLOCK_BYTES || first.pick(stack);
        // A large block that is freed in a stream must be of use there at once.
        let shares = if small { !guarded } else { stream.is_some() };
        if !shares {
            match self.place_alone(gpu, object.clone()) {
                Err(why) if small && alignment <= BLOCK_BYTES && self.arena_may_serve(request, &why) => self.shortfall(
                    "some allocations have a tag but no guard pages, so kernels without checks can overrun them",
                    why,
                    "fewer live allocations would have them",
                ),
                outcome => return outcome,
            }
        }
        let (kind, step) = match small {
            true => (Kind::Small, BLOCK_BYTES),
            false => (Kind::Large, alignment.max(PAGE_BYTES)),
        };
        let block = self.take_block(gpu, kind, size.next_multiple_of(step), stream)?;
        let guarded = !small && guarded && self.allocator.granularity() == Granularity::Page;
        (self.place_block(&block, guarded, object, stream.map(|stream| stream.id))).inspect_err(
            |_| {
                let point = stream.map(|stream| self.timeline.queue(stream).point());
                self.return_block(block.clone(), point);
            },
        )
    }

    /// Whether an arena may have room for `request`, which got no pages of its own.
    fn arena_may_serve(&self, request: &Request, why: &Error) -> bool {
        match why {
            Error::Unplaceable(_) => true,
            Error::OutOfMemory => request.stream.is_some() && self.has_queued_blocks(request.gpu),
            _ => false,
        }
    }

    /// Gives `object` pages of its own.
    fn place_alone(&mut self, gpu: Gpu, object: Object) -> Result<u64, Error> {
        let request = gpusafe_mmu::Request {
            alignment: self.settings.alignment,
            guard: self.settings.guard,
            ..gpusafe_mmu::Request::new(object.size)
        };
        let placement = self.allocator.allocate(gpu, request)?;
        let object = Object {
            base: placement.base,
            extent: placement.mapped,
            placed: true,
            ..object
        };
        self.add_canary(&object, false, None);
        let held = self.allocator.statistics().physical_bytes;
        let mut objects = self.objects.write();
        objects.insert(object);
        objects.note_held(held);
        Ok(placement.base)
    }
}
