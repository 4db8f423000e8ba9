//! Allocation and free nodes, as the program adds them to graphs.
//!
//! CUDA is asked for some more bytes than the program wants, so that no two allocations touch.

use std::ffi::c_void;
use std::ops::Range;

use gpusafe_stacks::StackId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::nodes::node_params;
use crate::cuda::{AllocNodeParams, ContextHandle, Graph, Node, NodeParams, Status, node_type};
use crate::interpose::{Out, hooks};
use crate::memory::PADDING;
use crate::process::Runtime;
use gpusafe_memory::objects::{Object, Source, State};

/// Allocation nodes whose stacks are remembered.
const MOST_ALLOCATIONS: usize = 1 << 16;

/// By base, the last allocation node there. Its `state` tells where its free node was added.
#[derive(Default)]
pub struct AllocationNodes(Mutex<FxHashMap<u64, Object>>);

impl AllocationNodes {
    pub fn added(&self, base: u64, size: u64) {
        let object = Object::new(base, size, Source::Graph, gpusafe_stacks::capture());
        let mut allocations = self.0.lock();
        if allocations.len() == MOST_ALLOCATIONS {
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
    pub(super) fn object(&self, base: u64, size: u64) -> Object {
        let allocated = self.at(base).map(|object| object.allocated);
        Object {
            extent: base..base + padded(size),
            ..Object::new(base, size, Source::Graph, allocated.unwrap_or_default())
        }
    }

    pub(super) fn freed_at(&self, base: u64) -> StackId {
        match self.at(base).map(|object| object.state) {
            Some(State::Freed(stack)) => stack,
            _ => StackId::default(),
        }
    }
}

/// An allocation node of an executable graph.
#[derive(PartialEq, Eq)]
pub struct NodeRange {
    pub bytes: Range<u64>,
    /// The context that it dies with, if that is known.
    pub context: Option<ContextHandle>,
}

/// Tells kernels of the allocation nodes in `new`, which an executable graph has in place of `old`.
pub fn replace_nodes(runtime: &Runtime, old: &[NodeRange], new: &[NodeRange]) {
    if old != new {
        let mut objects = runtime.objects.write();
        new.iter()
            .for_each(|node| objects.add_node(node.bytes.clone(), node.context));
        old.iter().for_each(|node| objects.remove_node(&node.bytes));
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

/// Runs `add`, which reads and writes `params`, for a padded size.
fn add_allocation<T: Copy>(
    runtime: &Runtime,
    params: Out<T>,
    allocation: fn(&mut T) -> &mut AllocNodeParams,
    add: impl FnOnce() -> Status,
) -> Status {
    let resize = |size: &dyn Fn(u64) -> u64| {
        let mut all = params.get()?;
        let before = *allocation(&mut all);
        allocation(&mut all).size = size(before.size);
        params.set(all);
        Some(before)
    };
    let Some(AllocNodeParams { size, .. }) = resize(&padded) else {
        return add();
    };
    let status = add();
    if let Some(added) = resize(&|_| size).filter(|_| status.is_ok()) {
        runtime.graphs.allocations.added(added.address, size);
    }
    status
}

fn add_node(
    runtime: &Runtime,
    node: Out<Node>,
    params: Out<NodeParams<AllocNodeParams>>,
    add: impl FnOnce() -> Status,
) -> Status {
    if params
        .get()
        .is_some_and(|params| params.kind == node_type::ALLOC)
    {
        return add_allocation(runtime, params, |params| &mut params.of_kind, add);
    }
    let status = add();
    if let Some(node) = node.get().filter(|_| status.is_ok()) {
        // SAFETY: a pointer argument.
        unsafe {
            runtime
                .modules
                .conditionals
                .node_added(node, params.as_ptr().cast())
        };
    }
    // SAFETY: a pointer argument.
    let freed = unsafe { node_params(params.as_ptr().cast(), node_type::FREE) };
    if let Some(base) = freed.filter(|_| status.is_ok()) {
        runtime.graphs.allocations.free_added(base);
    }
    status
}

hooks! {
    fn cuGraphAddMemAllocNode(node: Out<Node>, graph: Graph, after: *const Node, count: usize, params: Out<AllocNodeParams>) =
        |runtime, call| add_allocation(runtime, params, |params| params, || call.forward());
    fn cuGraphAddMemFreeNode(node: Out<Node>, graph: Graph, after: *const Node, count: usize, base: u64) =
        |runtime, call| call.then(|| runtime.graphs.allocations.free_added(base));
    fn cuGraphAddNode(node: Out<Node>, graph: Graph, after: *const Node, count: usize, params: Out<NodeParams<AllocNodeParams>>) =
        |runtime, call| add_node(runtime, node, params, || call.forward());
    fn cuGraphAddNode_v2 | cuGraphAddNode_v3(
        node: Out<Node>, graph: Graph, after: *const Node, edges: *const c_void, count: usize, params: Out<NodeParams<AllocNodeParams>>
    ) = |runtime, call| add_node(runtime, node, params, || call.forward());
    fn cuGraphNodeGetParams(node: Node, params: Out<NodeParams<AllocNodeParams>>) = |_runtime, call| call.then(|| {
        if let Some(mut given) = params.get().filter(|given| given.kind == node_type::ALLOC) {
            given.of_kind.size = unpadded(given.of_kind.size);
            params.set(given);
        }
    });
    fn cuGraphMemAllocNodeGetParams(node: Node, params: Out<AllocNodeParams>) = |_runtime, call| call.then(|| {
        if let Some(given) = params.get() {
            params.set(AllocNodeParams { size: unpadded(given.size), ..given });
        }
    });
}
