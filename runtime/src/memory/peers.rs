//! Which GPUs reach another's placed memory.
//!
//! CUDA's peer access does not cover mapped memory, so each window must let the peer in. That is done
//! for all of a GPU's memory at once, whichever pool or context the program named.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{MEMORY, Memory, ipc};
use crate::cuda::driver::cuDeviceCanAccessPeer;
use crate::cuda::{self, AccessDesc, ContextHandle, Location, get};
use crate::interpose::hooks;

/// A GPU, and another that uses its memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pair {
    pub owner: i32,
    pub peer: i32,
}

#[derive(Default)]
struct Access {
    is_granted: bool,
    /// How many contexts have it enabled.
    contexts: u32,
    /// A pool, a mapping or a graph needs it too.
    is_lasting: bool,
}

pub struct Peers {
    /// The process sees more than one GPU.
    pub are_possible: bool,
    /// Each pair that has ever shared memory, if only in a copy.
    pairs: Mutex<FxHashMap<Pair, Access>>,
}

impl Peers {
    pub fn new() -> Self {
        Self {
            are_possible: cuda::devices().len() > 1,
            pairs: Mutex::default(),
        }
    }

    /// Notes that the peer is about to use the owner's memory. True if its windows let it in.
    pub fn note_use(&self, pair: Pair) -> bool {
        self.pairs.lock().entry(pair).or_default().is_granted
    }

    /// Whether work on another GPU may be using the memory of `owner`.
    pub fn is_shared(&self, owner: i32) -> bool {
        self.are_possible && self.pairs.lock().keys().any(|pair| pair.owner == owner)
    }
}

/// Makes the windows follow a `change` in who needs the access. True if they let the peer in.
fn update(memory: &Memory, pair: Pair, change: impl FnOnce(&mut Access)) -> bool {
    let Pair { owner, peer } = pair;
    let mut pairs = memory.peers.pairs.lock();
    let access = pairs.entry(pair).or_default();
    change(access);
    let allow = access.is_lasting || access.contexts > 0;
    if allow != access.is_granted {
        let set = memory.with_heap(|heap| heap.allocator().set_peer_access(owner, peer, allow));
        access.is_granted = allow && set.is_ok();
        if let Err(error) = set {
            memory.process.note(format!(
                "the access of GPU {peer} to the memory of GPU {owner} could not be set: {error}"
            ));
        }
        if allow {
            ipc::admit(memory, peer);
        }
    }
    access.is_granted
}

/// Lets the peer in for good. False if the hardware does not allow that.
pub fn grant(memory: &Memory, pair: Pair) -> bool {
    get(|can| cuDeviceCanAccessPeer(can, pair.peer, pair.owner)) == Ok(1)
        && update(memory, pair, |access| access.is_lasting = true)
}

/// The GPUs that `descriptors` give some access.
pub fn admitted(descriptors: &[AccessDesc]) -> impl Iterator<Item = i32> {
    let admits =
        |access: &&AccessDesc| access.flags != 0 && access.location.kind == Location::DEVICE;
    (descriptors.iter().filter(admits)).map(|access| access.location.id)
}

/// The GPU of `owner`, and the current one.
fn pair_with(memory: &Memory, owner: ContextHandle) -> Option<Pair> {
    Some(Pair {
        owner: memory.contexts.get(owner).ok()?.gpu.ordinal,
        peer: memory.contexts.current().ok()?.gpu.ordinal,
    })
}

hooks! {
    for MEMORY;
    fn cuCtxEnablePeerAccess(owner: ContextHandle, flags: u32) = |memory, call| call.then(|| {
        if let Some(pair) = pair_with(memory, owner) {
            update(memory, pair, |access| access.contexts += 1);
        }
    });
    fn cuCtxDisablePeerAccess(owner: ContextHandle) = |memory, call| call.then(|| {
        let Some(pair) = pair_with(memory, owner) else { return };
        // Queued work may still need the access, and a wait for it could hang.
        memory.timeline.poll();
        let positions = memory.timeline.positions();
        let is_busy = positions.settled() < positions.now();
        update(memory, pair, |access| {
            access.contexts = access.contexts.saturating_sub(1);
            access.is_lasting |= is_busy;
        });
    });
}
