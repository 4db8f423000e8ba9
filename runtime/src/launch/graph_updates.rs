//! Changes that the program makes to an executable graph, which its survey must follow.

use std::ffi::c_void;

use super::graph_memory::replace_nodes;
use super::nodes::KernelNode;
use super::survey::{Names, Survey};
use super::{LAUNCHES, Launches};
use crate::cuda::{
    ContextHandle, Copy3d, Graph, GraphExec, KernelNodeParams, MemsetNodeParams, Node,
    OldKernelNodeParams, Status, node_params, node_type,
};
use crate::interpose::{Call, hooks, read};
use crate::memory::crossings;
use crate::memory::transfers::Transfer;
use crate::modules::{check_node, with_checked_nodes};

/// The program has given a node new parameters, in place of any variant.
fn kernel_node_set(
    launches: &Launches,
    exec: GraphExec,
    node: Node,
    params: Option<KernelNodeParams>,
) {
    launches.captures.show_objects();
    launches.graphs.change(exec, |survey| {
        if let Some((old, params)) = survey
            .kernels
            .iter_mut()
            .find(|old| old.is(node))
            .zip(params)
        {
            // Where in the graph's order the node runs is not known here.
            let bindable = survey.allocations.iter().next().is_none().then_some(node);
            // SAFETY: the driver has just accepted these parameters.
            *old = unsafe {
                let params = bindable.map_or_else(
                    || check_node(launches.modules, exec, node, params),
                    |_| params,
                );
                KernelNode::new(launches, bindable, &params, &survey.allocations)
            };
        } else {
            survey.outdated = true;
            if let Some(params) = params {
                // SAFETY: the driver has just accepted these parameters.
                let new = unsafe {
                    let params = check_node(launches.modules, exec, node, params);
                    KernelNode::new(launches, None, &params, &survey.allocations)
                };
                survey.replacements.insert(node, vec![new.invocation()]);
            }
        }
    });
}

fn set_child<F: Copy>(
    launches: &Launches,
    call: &Call<'_, F>,
    exec: GraphExec,
    node: Node,
    child: Graph,
) -> Status {
    with_checked_nodes(launches.modules, child, true, || {
        call.then(|| {
            forget_spans(launches, exec, node);
            kernel_node_set(launches, exec, node, None);
            child_set(launches, exec, node, child);
        })
    })
}

/// The program has given a node the contents of another child graph.
fn child_set(launches: &Launches, exec: GraphExec, node: Node, child: Graph) {
    let child = Survey::of(launches, child, Names::Unknown);
    launches.graphs.change(exec, |survey| {
        survey.opaque |= child.opaque;
        survey.kernels_in(node).for_each(KernelNode::replaced);
        survey.replacements.insert(node, child.invocations());
    });
}

/// What a node copies is no longer known. After an update, neither is which node is which.
fn forget_spans(launches: &Launches, exec: GraphExec, node: Node) {
    launches.graphs.change(exec, |survey| {
        let known = survey.spans.iter().any(|&(own, _)| own == node)
            || survey.kernels.iter().any(|kernel| kernel.is(node));
        survey.spans.retain(|&(own, _)| known && own != node);
    });
}

fn update<F: Copy>(
    launches: &Launches,
    call: &Call<'_, F>,
    exec: GraphExec,
    graph: Graph,
) -> Status {
    let is_unnamed = launches.graphs.layouts_of(exec).is_empty();
    with_checked_nodes(launches.modules, graph, is_unnamed, || {
        call.then(|| updated(launches, exec, graph))
    })
}

fn updated(launches: &Launches, exec: GraphExec, graph: Graph) {
    let new = Survey::of(
        launches,
        graph,
        Names::Like(&launches.graphs.layouts_of(exec)),
    );
    launches.captures.finished(graph);
    launches.graphs.change(exec, |survey| {
        replace_nodes(launches, &survey.ranges, &new.ranges);
        *survey = new;
    });
}

hooks! {
    for LAUNCHES;
    fn cuGraphDestroyNode(node: Node) = |launches, call| {
        launches.graphs.forget_node(node);
        call.forward()
    };
    fn cuGraphExecUpdate(exec: GraphExec, graph: Graph, node: *mut Node, result: *mut u32) =
        |launches, call| update(launches, call, exec, graph);
    fn cuGraphExecUpdate_v2(exec: GraphExec, graph: Graph, result: *mut c_void) =
        |launches, call| update(launches, call, exec, graph);
    fn cuGraphExecKernelNodeSetParams(exec: GraphExec, node: Node, params: *const OldKernelNodeParams) =
        // SAFETY: a pointer argument.
        |launches, call| call.then(|| kernel_node_set(launches, exec, node, unsafe { read(params) }.map(Into::into)));
    fn cuGraphExecKernelNodeSetParams_v2(exec: GraphExec, node: Node, params: *const KernelNodeParams) =
        // SAFETY: a pointer argument.
        |launches, call| call.then(|| kernel_node_set(launches, exec, node, unsafe { read(params) }));
    fn cuGraphExecNodeSetParams(exec: GraphExec, node: Node, params: *const c_void) = |launches, call| {
        // SAFETY: a pointer argument.
        let (kernel, child) = unsafe { (node_params(params, node_type::KERNEL), node_params(params, node_type::GRAPH)) };
        match child {
            Some(child) => set_child(launches, call, exec, node, child),
            None => {
                let set = || call.then(|| {
                    forget_spans(launches, exec, node);
                    kernel_node_set(launches, exec, node, kernel);
                });
                // SAFETY: a pointer argument.
                unsafe { crossings::set_any_node(launches.memory, params, set) }
            }
        }
    };
    fn cuGraphExecMemcpyNodeSetParams(exec: GraphExec, node: Node, copy: *const Copy3d, context: ContextHandle) = |launches, call| {
        // SAFETY: a pointer argument.
        let copy = unsafe { read(copy) }.map(Transfer::Copy);
        crossings::set_node(launches.memory, context, copy, || call.then(|| forget_spans(launches, exec, node)))
    };
    fn cuGraphExecMemsetNodeSetParams(exec: GraphExec, node: Node, set: *const MemsetNodeParams, context: ContextHandle) = |launches, call| {
        // SAFETY: a pointer argument.
        let set = unsafe { read(set) }.map(Transfer::memset_node);
        crossings::set_node(launches.memory, context, set, || call.then(|| forget_spans(launches, exec, node)))
    };
    fn cuGraphExecChildGraphNodeSetParams(exec: GraphExec, node: Node, child: Graph) =
        |launches, call| set_child(launches, call, exec, node, child);
    fn cuGraphNodeSetEnabled(exec: GraphExec, node: Node, enabled: u32) =
        |launches, call| call.then(|| forget_spans(launches, exec, node));
}
