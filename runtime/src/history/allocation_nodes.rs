//! The allocation nodes that the program has added to graphs.

use gpusafe_memory::objects::{Object, Source, State};
use gpusafe_stacks::StackId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// Added to the end of what CUDA allocates, so that the next object is not the next byte.
pub const PADDING: u64 = 512;

/// Allocation nodes whose stacks are remembered.
const MAX_ALLOCATIONS: usize = 1 << 16;

/// By base, the last allocation node there. Its `state` tells where its free node was added.
#[derive(Default)]
pub struct AllocationNodes(Mutex<FxHashMap<u64, Object>>);

impl AllocationNodes {
    pub fn added(&self, base: u64, size: u64) {
        let object = Object::new(base, size, Source::Graph, gpusafe_stacks::capture());
        let mut allocations = self.0.lock();
        if allocations.len() == MAX_ALLOCATIONS {
            allocations.clear();
        }
        allocations.insert(base, object);
    }

    pub fn free_added(&self, base: u64) {
        if let Some(object) = self.0.lock().get_mut(&base) {
            object.state = State::Freed(gpusafe_stacks::capture());
        }
    }

    /// The last allocation node at `base`.
    pub fn at(&self, base: u64) -> Option<Object> {
        self.0.lock().get(&base).cloned()
    }

    /// An allocation node whose padding holds `address`.
    pub fn before(&self, address: u64) -> Option<Object> {
        let is_before =
            |object: &&Object| (object.end()..object.base + padded(object.size)).contains(&address);
        self.0
            .lock()
            .values()
            .filter(is_before)
            .max_by_key(|object| object.end())
            .cloned()
    }

    /// A live object for the node at `base`, with the stack that added it.
    pub fn object(&self, base: u64, size: u64) -> Object {
        let allocated = self.at(base).map(|object| object.allocated);
        Object {
            extent: base..base + padded(size),
            ..Object::new(base, size, Source::Graph, allocated.unwrap_or_default())
        }
    }

    pub fn freed_at(&self, base: u64) -> StackId {
        match self.at(base).map(|object| object.state) {
            Some(State::Freed(stack)) => stack,
            _ => StackId::default(),
        }
    }
}

/// The size of the node that stands for an allocation of `size` bytes.
pub fn padded(size: u64) -> u64 {
    if size == 0 {
        0
    } else {
        size.saturating_add(PADDING)
    }
}

/// Undoes [`padded`].
pub fn unpadded(size: u64) -> u64 {
    if size > PADDING { size - PADDING } else { size }
}
