//! The calls that free: which are right, and whether gpusafe or CUDA carries them out.

use gpusafe_report::Kind;
use gpusafe_stacks::StackId;

use super::release::{free_now, refund};
use super::{MEMORY, Memory};
use crate::cuda::{self, Result, Status, Stream};
use crate::findings::host;
use crate::interpose::{Call, hooks};
use gpusafe_memory::heap::When;
use gpusafe_memory::objects::{Object, Source, State};

/// Which kind of free the program called.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Device,
    Ordered,
    Host,
}

impl Family {
    /// Whether gpusafe frees `object` itself. The rest is for CUDA to free or to refuse.
    fn takes(self, object: &Object) -> bool {
        match self {
            _ if object.source.is_tensor() => false,
            Self::Device => object.placed || object.source == Source::Managed,
            Self::Ordered => object.placed,
            Self::Host => object.source == Source::Pinned,
        }
    }
}

/// Ends the object at `address` if gpusafe is the one to free it. Otherwise the call is dealt
/// with, by CUDA or as a finding, and the error is its status.
fn claim<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    address: u64,
    family: Family,
) -> Result<Object> {
    if address == 0 {
        return Err(call.forward());
    }
    let stack = gpusafe_stacks::capture();
    let mut objects = memory.objects.write();
    let known = objects
        .at(address)
        .or_else(|| objects.owner(address))
        .cloned();
    let live = (known.as_ref()).filter(|object| object.base == address && object.is_live());
    if let Some(object) = live.filter(|object| family.takes(object)) {
        objects.end(address, State::Freed(stack));
        return Ok(object.clone());
    }
    let is_ours = objects.owns(address)
        || (known.as_ref()).is_some_and(|object| object.source.is_allocation());
    drop(objects);
    let status = match live {
        Some(object) => leave_to_cuda(memory, object, stack, || call.forward()),
        None if is_ours => Status::INVALID_VALUE,
        None => call.forward(),
    };
    if status == Status::INVALID_VALUE {
        report(memory, call.name(), address, known);
    }
    Err(status)
}

/// Has CUDA `free` the live `object`, and ends that if CUDA agrees.
fn leave_to_cuda(
    memory: &Memory,
    object: &Object,
    stack: StackId,
    free: impl FnOnce() -> Status,
) -> Status {
    let address = object.base;
    // First, since another thread may be given the address right after.
    if !object.placed {
        refund(memory, address);
    }
    let status = free();
    if !status.is_ok() && !object.placed {
        charge_again(memory, object);
    }
    let mut objects = memory.objects.write();
    // Another thread may have been given the address already.
    if status.is_ok() && objects.at(address).is_some_and(|now| now.id == object.id) {
        objects.end(address, State::Freed(stack));
        match object.source {
            // A graph or a pool keeps its addresses, and keeps them mapped.
            Source::Graph => objects.free_node(address),
            Source::StreamOrdered(_) => {}
            _ => objects.forget(address),
        }
    }
    let frees_node = status.is_ok() && object.is_node();
    if frees_node && object.source != Source::Graph {
        objects.remove_node(&(address..object.end()));
    }
    drop(objects);
    if frees_node {
        memory.with_heap(|heap| heap.poll());
    }
    status
}

/// Undoes [`refund`]. Only the program's own device memory counts against the quota.
fn charge_again(memory: &Memory, object: &Object) {
    if let Some(link) = memory.process.link.as_ref()
        && object.source.is_allocation()
        && object.source != Source::Pinned
        && let Some(context) =
            (memory.contexts.all().iter()).find(|context| context.gpu.ordinal == object.device)
    {
        link.allocated(context.gpu, object.base, object.size);
    }
}

/// Reports a refused free of `address`, unless its object died with its context.
fn report(memory: &Memory, call: &str, address: u64, known: Option<Object>) {
    let object = known.or_else(|| memory.objects.read().former_owner(address).cloned());
    let exact = object.as_ref().filter(|object| object.base == address);
    let kind = match exact.map(|object| object.state) {
        Some(State::Destroyed(_)) => return,
        Some(State::Freed(_)) => Kind::DoubleFree,
        Some(State::Live) | None => Kind::InvalidFree,
    };
    host::bad_free(memory.findings, call, kind, address, object.as_ref());
}

fn free<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    address: u64,
    family: Family,
    finish: impl FnOnce(Object) -> Status,
) -> Status {
    claim(memory, call, address, family).map_or_else(|status| status, finish)
}

hooks! {
    for MEMORY;
    fn cuMemFree_v2(address: u64) =
        |memory, call| free(memory, call, address, Family::Device, |object| free_now(memory, object));
    fn cuMemFreeHost(address: u64) =
        |memory, call| free(memory, call, address, Family::Host, |object| free_now(memory, object));
    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: u64, stream: Stream) = |memory, call| {
        let stream = call.stream(stream);
        if cuda::is_captured(stream) {
            return call.then(|| memory.history.allocation_nodes.free_added(address));
        }
        free(memory, call, address, Family::Ordered, |object| {
            let when = memory.contexts.stream(stream).map_or(When::Settled, |(_, stream)| When::InStream(stream));
            memory.with_heap(|heap| heap.free(object, when));
            Status::SUCCESS
        })
    };
}
