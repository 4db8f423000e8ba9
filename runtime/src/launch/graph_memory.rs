//! Allocation and free nodes, as the program adds them to graphs.
//!
//! CUDA is asked for some more bytes than the program wants, so that no two allocations touch.

use std::ffi::c_void;
use std::ops::Range;

use super::{LAUNCHES, Launches};
use crate::cuda::{
    AllocNodeParams, ContextHandle, Graph, Node, NodeParams, Status, node_params, node_type,
};
use crate::history::{padded, unpadded};
use crate::interpose::{Out, hooks};
use crate::memory::crossings;

/// An allocation node of an executable graph.
#[derive(PartialEq, Eq)]
pub struct NodeRange {
    pub bytes: Range<u64>,
    /// The context that it dies with, if that is known.
    pub context: Option<ContextHandle>,
}

/// Tells kernels of the allocation nodes in `new`, which an executable graph has in place of `old`.
pub fn replace_nodes(launches: &Launches, old: &[NodeRange], new: &[NodeRange]) {
    if old != new {
        let mut objects = launches.objects.write();
        new.iter()
            .for_each(|node| objects.add_node(node.bytes.clone(), node.context));
        old.iter().for_each(|node| objects.remove_node(&node.bytes));
    }
}

/// Runs `add`, which reads and writes `params`, for a padded size.
fn add_allocation<T: Copy>(
    launches: &Launches,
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
        launches.history.allocation_nodes.added(added.address, size);
    }
    status
}

fn add_node(
    launches: &Launches,
    node: Out<Node>,
    params: Out<NodeParams<AllocNodeParams>>,
    add: impl FnOnce() -> Status,
) -> Status {
    if params
        .get()
        .is_some_and(|params| params.kind == node_type::ALLOC)
    {
        return add_allocation(launches, params, |params| &mut params.of_kind, add);
    }
    // SAFETY: a pointer argument.
    let status = unsafe { crossings::set_any_node(launches.memory, params.as_ptr().cast(), add) };
    if let Some(node) = node.get().filter(|_| status.is_ok()) {
        // SAFETY: a pointer argument.
        unsafe { crate::modules::node_added(launches.modules, node, params.as_ptr().cast()) };
    }
    // SAFETY: a pointer argument.
    let freed = unsafe { node_params(params.as_ptr().cast(), node_type::FREE) };
    if let Some(base) = freed.filter(|_| status.is_ok()) {
        launches.history.allocation_nodes.free_added(base);
    }
    status
}

hooks! {
    for LAUNCHES;
    fn cuGraphAddMemAllocNode(node: Out<Node>, graph: Graph, after: *const Node, count: usize, params: Out<AllocNodeParams>) =
        |launches, call| add_allocation(launches, params, |params| params, || call.forward());
    fn cuGraphAddMemFreeNode(node: Out<Node>, graph: Graph, after: *const Node, count: usize, base: u64) =
        |launches, call| call.then(|| launches.history.allocation_nodes.free_added(base));
    fn cuGraphAddNode(node: Out<Node>, graph: Graph, after: *const Node, count: usize, params: Out<NodeParams<AllocNodeParams>>) =
        |launches, call| add_node(launches, node, params, || call.forward());
    fn cuGraphAddNode_v2 | cuGraphAddNode_v3(
        node: Out<Node>, graph: Graph, after: *const Node, edges: *const c_void, count: usize, params: Out<NodeParams<AllocNodeParams>>
    ) = |launches, call| add_node(launches, node, params, || call.forward());
    fn cuGraphNodeGetParams(node: Node, params: Out<NodeParams<AllocNodeParams>>) = |_launches, call| call.then(|| {
        if let Some(mut given) = params.get().filter(|given| given.kind == node_type::ALLOC) {
            given.of_kind.size = unpadded(given.of_kind.size);
            params.set(given);
        }
    });
    fn cuGraphMemAllocNodeGetParams(node: Node, params: Out<AllocNodeParams>) = |_launches, call| call.then(|| {
        if let Some(given) = params.get() {
            params.set(AllocNodeParams { size: unpadded(given.size), ..given });
        }
    });
}
