//! Copies and memsets that run on one GPU and touch the placed memory of another.
//!
//! CUDA copies its own allocations between any GPUs. Placed memory is mapped memory, which it reaches
//! only from a GPU that has access, or in a peer copy. So such a call gets the first of these that works:
//!
//! 1. It becomes a peer copy, which no graph can hold.
//! 2. Its GPU is given access, if the two can be peers.
//! 3. In a graph, a copy is [staged](super::staging) through the host.

use std::ffi::c_void;
use std::sync::{Arc, Once};

use gpusafe_memory::objects::{Object, Source};
use smallvec::SmallVec;

use super::peers::{self, Pair};
use super::transfers::{Transfer, spans_3d};
use super::{MEMORY, Memory, staging};
use crate::contexts::Context;
use crate::cuda::driver::*;
use crate::cuda::{
    ContextHandle, Copy3d, Graph, MemsetNodeParams, Node, Result, Side3d, Status, Stream, get,
    memory_type,
};
use crate::interpose::{Call, Out, hooks, read, slice};

/// When a call returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// As `cuMemcpy` does.
    Blocking,
    /// At once.
    Queued,
    /// Likewise, and the stream may wait for a word to change.
    Conditional,
    /// Once it has read its sources.
    Awaited,
}

/// The GPU of the memory at `address`, if gpusafe has mapped that.
fn mapped_for(memory: &Memory, address: u64) -> Option<i32> {
    let is_mapped = |object: &&Object| object.placed || object.source == Source::Imported;
    Some(
        memory
            .objects
            .read()
            .owner(address)
            .filter(is_mapped)?
            .device,
    )
}

/// A call that needs the memory of other GPUs than its own.
struct Crossing<'a> {
    memory: &'a Memory,
    /// Where it runs.
    context: ContextHandle,
    transfers: &'a [Transfer],
    pairs: SmallVec<[Pair; 2]>,
    /// Its GPU has access to all of that now.
    is_open: bool,
}

impl<'a> Crossing<'a> {
    /// None if the call stays on the GPU of its `context`, or is a peer copy.
    #[inline]
    fn of(
        memory: &'a Memory,
        transfers: &'a [Transfer],
        context: impl FnOnce() -> Result<Arc<Context>>,
    ) -> Option<Self> {
        let context = memory.peers.are_possible.then(context)?.ok()?;
        let (peer, mut pairs, mut is_open) = (context.gpu.ordinal, SmallVec::new(), true);
        let spans = transfers.iter().flat_map(Transfer::spans);
        let owners = spans.filter_map(|span| mapped_for(memory, span.address));
        for pair in owners.map(|owner| Pair { owner, peer }) {
            if pair.owner != peer && !pairs.contains(&pair) {
                is_open &= memory.peers.note_use(pair);
                pairs.push(pair);
            }
        }
        (!pairs.is_empty() && !transfers.iter().any(Transfer::is_peer_copy)).then_some(Self {
            memory,
            context: context.handle,
            transfers,
            pairs,
            is_open,
        })
    }

    fn in_stream(memory: &'a Memory, transfers: &'a [Transfer], stream: Stream) -> Option<Self> {
        Self::of(memory, transfers, || memory.contexts.of_stream(stream))
    }

    /// A node without a `context` runs in the current one.
    fn in_node(
        memory: &'a Memory,
        transfers: &'a [Transfer],
        context: ContextHandle,
    ) -> Option<Self> {
        Self::of(memory, transfers, || match context.0 {
            0 => memory.contexts.current(),
            _ => memory.contexts.get(context),
        })
    }

    /// Gives its GPU access for good. False if it cannot have that.
    fn open(&self) -> bool {
        (self.pairs.iter()).all(|&pair| peers::grant(self.memory, pair))
    }

    /// Leaves the call to CUDA, with access if it can have that.
    fn forward(&self, forward: impl FnOnce() -> Status) -> Status {
        let (is_open, status) = (self.open(), forward());
        if !is_open && !status.is_ok() {
            static TOLD: Once = Once::new();
            TOLD.call_once(|| {
                self.memory.process.warn(
                    "a copy or memset failed on the memory of another GPU, and the two cannot be \
                     peers; make the call on the GPU that has the memory, or use cudaMemcpyPeerAsync",
                );
            });
        }
        status
    }

    /// `side`, whose first byte is at `address`, with its kind of memory and its context.
    fn locate(&self, side: Side3d, address: u64) -> Option<Side3d> {
        const MEMORY_TYPE: u32 = 2;
        const DEVICE_ORDINAL: u32 = 9;
        // SAFETY: both attributes have 32 bits.
        let ask = |what| get(|value| unsafe { cuPointerGetAttribute(value, what, address) }).ok();
        let side = Side3d {
            context: self.context.0,
            ..side
        };
        if !matches!(side.memory, memory_type::DEVICE | memory_type::UNIFIED) {
            return Some(side);
        }
        let device = match mapped_for(self.memory, address) {
            Some(device) => device,
            None if ask(MEMORY_TYPE) == Some(memory_type::DEVICE) => {
                ask(DEVICE_ORDINAL)?.cast_signed()
            }
            None => {
                return Some(Side3d {
                    memory: memory_type::HOST,
                    host: side.device,
                    ..side
                });
            }
        };
        Some(Side3d {
            memory: memory_type::DEVICE,
            context: self.memory.contexts.on(device)?.handle.0,
            ..side
        })
    }

    /// The peer copies that do the same as the call, if there are such.
    fn peer_copies(&self) -> Option<Vec<Copy3d>> {
        let convert = |transfer: &Transfer| {
            let &Transfer::Copy(copy) = transfer else {
                return None;
            };
            let [from, to] = spans_3d(&copy);
            Some(Copy3d {
                source: self.locate(copy.source, from.address)?,
                destination: self.locate(copy.destination, to.address)?,
                ..copy
            })
        };
        self.transfers.iter().map(convert).collect()
    }

    /// The one copy that the call is, if a graph must stage that.
    fn staged_copy(&self) -> Option<Copy3d> {
        let copies = (!self.open()).then(|| self.peer_copies())??;
        <[Copy3d; 1]>::try_from(copies).ok().map(|[copy]| copy)
    }
}

/// # Safety
/// The program has asked for a copy of the same bytes.
unsafe fn copy_as_peer(copy: &Copy3d, stream: Stream, timing: Timing) -> Result<()> {
    let (to, from, bytes) = (copy.destination, copy.source, copy.width);
    let is_plain = |side: Side3d| (side.memory, side.pitch, side.x) == (memory_type::DEVICE, 0, 0);
    let is_linear = is_plain(to) && is_plain(from) && (copy.height, copy.depth) == (1, 1);
    let (target, source, per_thread) = (to.device, from.device, stream == Stream::PER_THREAD);
    // SAFETY: the caller's promise.
    unsafe {
        match (is_linear, timing) {
            (true, Timing::Blocking) if per_thread => {
                cuMemcpyPeer_ptds(target, to.context, source, from.context, bytes)
            }
            (true, Timing::Blocking) => {
                cuMemcpyPeer(target, to.context, source, from.context, bytes)
            }
            (true, _) => cuMemcpyPeerAsync(target, to.context, source, from.context, bytes, stream),
            (false, Timing::Blocking) if per_thread => cuMemcpy3DPeer_ptds(copy),
            (false, Timing::Blocking) => cuMemcpy3DPeer(copy),
            (false, _) => cuMemcpy3DPeerAsync(copy, stream),
        }
    }
}

/// Makes `call`, which gives `transfers` to a `stream` that is not being captured.
#[inline]
pub fn run<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    timing: Timing,
    transfers: &[Transfer],
) -> Status {
    let crossing = Crossing::in_stream(memory, transfers, stream);
    let Some(crossing) = crossing.filter(|crossing| !crossing.is_open) else {
        return call.forward();
    };
    // SAFETY: these are the program's own copies.
    let copy = |copy: &Copy3d| unsafe { copy_as_peer(copy, stream, timing) }.is_ok();
    // The copies of a batch do not depend on each other, so those before a failure may be repeated.
    let Some(copies) = (crossing.peer_copies()).filter(|copies| copies.iter().all(copy)) else {
        return crossing.forward(|| call.forward());
    };
    // A peer copy need not block the host.
    let has_host_side =
        |copy: &Copy3d| [copy.source.memory, copy.destination.memory].contains(&memory_type::HOST);
    match timing {
        Timing::Queued | Timing::Conditional => Status::SUCCESS,
        Timing::Blocking if !copies.iter().any(has_host_side) => Status::SUCCESS,
        Timing::Blocking | Timing::Awaited => cuStreamSynchronize(stream).into(),
    }
}

/// Makes `call`, which gives `transfers` to a `stream` that is being captured.
pub fn capture<F: Copy>(
    memory: &Memory,
    call: &Call<'_, F>,
    stream: Stream,
    transfers: &[Transfer],
) -> Status {
    let Some(crossing) = Crossing::in_stream(memory, transfers, stream) else {
        return call.forward();
    };
    // SAFETY: this is the program's own copy.
    let stage = |copy| unsafe { staging::capture(stream, &copy) }.ok();
    (crossing.staged_copy().and_then(stage))
        .map_or_else(|| crossing.forward(|| call.forward()), |()| Status::SUCCESS)
}

/// Runs `set`, which gives `transfer` to a node that runs in `context`.
pub fn set_node(
    memory: &Memory,
    context: ContextHandle,
    transfer: Option<Transfer>,
    set: impl FnOnce() -> Status,
) -> Status {
    match Crossing::in_node(memory, transfer.as_slice(), context) {
        Some(crossing) => crossing.forward(set),
        None => set(),
    }
}

/// Runs `set`, which gives `params` to a node of any kind.
///
/// # Safety
/// `params` is null or a `CUgraphNodeParams`.
pub unsafe fn set_any_node(
    memory: &Memory,
    params: *const c_void,
    set: impl FnOnce() -> Status,
) -> Status {
    // SAFETY: the caller's promise.
    match unsafe { Transfer::of_node(params) } {
        Some((transfer, context)) => set_node(memory, context, Some(transfer), set),
        None => set(),
    }
}

hooks! {
    for MEMORY;
    fn cuGraphAddMemcpyNode(out: Out<Node>, graph: Graph, after: *const Node, count: usize, copy: *const Copy3d, context: ContextHandle) = |memory, call| {
        // SAFETY: pointer arguments.
        let (copy, after) = unsafe { (read(copy).map(Transfer::Copy), slice(after, count)) };
        let Some(crossing) = Crossing::in_node(memory, copy.as_slice(), context) else {
            return call.forward();
        };
        // SAFETY: this is the program's own copy.
        let Some(node) = crossing.staged_copy().and_then(|copy| unsafe { staging::add_node(graph, after, &copy) }.ok()) else {
            return crossing.forward(|| call.forward());
        };
        out.set(node);
        Status::SUCCESS
    };
    fn cuGraphAddMemsetNode(out: Out<Node>, graph: Graph, after: *const Node, count: usize, set: *const MemsetNodeParams, context: ContextHandle) =
        // SAFETY: a pointer argument.
        |memory, call| set_node(memory, context, unsafe { read(set) }.map(Transfer::memset_node), || call.forward());
    fn cuGraphMemcpyNodeSetParams(node: Node, copy: *const Copy3d) =
        // SAFETY: a pointer argument.
        |memory, call| set_node(memory, ContextHandle::default(), unsafe { read(copy) }.map(Transfer::Copy), || call.forward());
    fn cuGraphMemsetNodeSetParams(node: Node, set: *const MemsetNodeParams) =
        // SAFETY: a pointer argument.
        |memory, call| set_node(memory, ContextHandle::default(), unsafe { read(set) }.map(Transfer::memset_node), || call.forward());
    fn cuGraphNodeSetParams | cuGraphNodeSetParams_v2(node: Node, params: *const c_void) =
        // SAFETY: a pointer argument.
        |memory, call| unsafe { set_any_node(memory, params, || call.forward()) };
}
