//! Kernel nodes that cannot be given a variant when their graph is launched: those in conditional
//! nodes, and those that kernels launch or update.
//!
//! Such a node holds the entry that looks all bounds up while CUDA makes an executable graph of it.
//! Afterwards it has the program's own function again.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use crate::cuda::driver::*;
use crate::cuda::{
    ContextHandle, Function, Graph, GraphExec, KernelNodeParams, Node, NodeParams, Relaxed, Result,
    get, node_type,
};
use crate::interpose::{read, slice};
use crate::modules::Modules;

/// `CUDA_CONDITIONAL_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
struct ConditionalParams {
    handle: u64,
    kind: u32,
    count: u32,
    bodies: *const Graph,
}

/// Notes a node that the program has just made.
///
/// # Safety
/// `params` is the `CUgraphNodeParams` with which it did.
pub unsafe fn node_added(modules: &Modules, node: Node, params: *const c_void) {
    // SAFETY: the caller's promise; the union is larger than any member.
    let params = unsafe { read(params.cast::<NodeParams<ConditionalParams>>()) };
    if let Some(params) = params.filter(|params| params.kind == node_type::CONDITIONAL) {
        // SAFETY: CUDA has just filled in this array.
        let bodies = unsafe { slice(params.of_kind.bodies, params.of_kind.count as usize) };
        (modules.handles.write().conditionals).insert(node, bodies.to_vec());
    }
}

/// Whether kernels may rewrite the node's parameters, which must then stay as the program laid them out.
pub fn is_device_updatable(node: Node) -> bool {
    const DEVICE_UPDATABLE: u32 = 13;
    get(|value| cuGraphKernelNodeGetAttribute(node, DEVICE_UPDATABLE, value))
        .is_ok_and(|value| value[0] & 0xffff_ffff != 0)
}

fn nodes(graph: Graph) -> Result<Vec<Node>> {
    let mut count = 0;
    // SAFETY: the first call gives the count, and the second fills an array of that length.
    unsafe {
        cuGraphGetNodes(graph, null_mut(), &mut count)?;
        let mut nodes = vec![Node::default(); count];
        if count > 0 {
            cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
        }
        Ok(nodes)
    }
}

/// The pointers in the result are the node's own, and hold until it is changed.
fn params_of(node: Node) -> Result<KernelNodeParams> {
    let mut params = MaybeUninit::zeroed();
    // SAFETY: all zeroes is valid.
    unsafe {
        cuGraphKernelNodeGetParams_v2(node, params.as_mut_ptr()).map(|()| params.assume_init())
    }
}

/// `params` with the lookup entry, if their function has no checks of its own.
fn checked(modules: &Modules, params: &KernelNodeParams) -> Option<KernelNodeParams> {
    modules.learn_function(params.kernel);
    let function = Some(params.function)
        .filter(|own| own.0 != 0)
        .unwrap_or(params.kernel);
    let own = modules.known(function)?;
    let lazy = own.lazy.as_ref()?;
    let home = own
        .context
        .or(Some(params.context).filter(|own| own.0 != 0));
    let context = home.map_or_else(
        || modules.contexts.current(),
        |home| modules.contexts.get(home),
    );
    Some(KernelNodeParams {
        function: lazy.lookup(modules, &*context.ok()?, &own, function)?,
        kernel: Function::default(),
        context: ContextHandle::default(),
        ..*params
    })
}

/// Gives lookup entries to the nodes of `graph` that need them, or to `all`. Lists what they had.
fn swap(modules: &Modules, graph: Graph, all: bool, swapped: &mut Vec<(Node, KernelNodeParams)>) {
    for node in nodes(graph).unwrap_or_default() {
        match get(|kind| cuGraphNodeGetType(node, kind)) {
            Ok(node_type::KERNEL) if all || is_device_updatable(node) => {
                if let Ok(own) = params_of(node)
                    && let Some(checked) = checked(modules, &own)
                    // SAFETY: the arguments are the node's own, and the signature is the same.
                    && unsafe { cuGraphKernelNodeSetParams_v2(node, &checked) }.is_ok()
                {
                    swapped.push((node, own));
                }
            }
            Ok(node_type::GRAPH) => {
                if let Ok(child) = get(|child| cuGraphChildGraphNodeGetGraph(node, child)) {
                    swap(modules, child, all, swapped);
                }
            }
            Ok(node_type::CONDITIONAL) => {
                let bodies = modules.handles.read().conditionals.get(&node).cloned();
                for body in bodies.unwrap_or_default() {
                    swap(modules, body, true, swapped);
                }
            }
            _ => {}
        }
    }
}

/// Runs `read`, in which CUDA copies `graph` into an executable graph. With `all`, none of its nodes
/// can be given a variant later.
pub fn with_checked_nodes<T>(
    modules: &Modules,
    graph: Graph,
    all: bool,
    read: impl FnOnce() -> T,
) -> T {
    let mut swapped = Vec::new();
    if modules.process.checks_kernels() {
        let _relaxed = Relaxed::new();
        swap(modules, graph, all, &mut swapped);
    }
    let result = read();
    for (node, own) in swapped {
        let restored = params_of(node).and_then(|now| {
            let own = KernelNodeParams {
                params: now.params,
                extra: now.extra,
                ..own
            };
            // SAFETY: the arguments are the node's own, and so is the function.
            unsafe { cuGraphKernelNodeSetParams_v2(node, &own) }
        });
        if let Err(status) = restored {
            tracing::debug!("a graph's node keeps its checked function: {status}");
        }
    }
    result
}

/// For a node of `exec` that has just been given `params`, and can get no variant. Gives what it has then.
///
/// # Safety
/// The pointers in `params` are as `cuGraphExecKernelNodeSetParams` takes them.
pub unsafe fn check_node(
    modules: &Modules,
    exec: GraphExec,
    node: Node,
    params: KernelNodeParams,
) -> KernelNodeParams {
    // SAFETY: the caller's promise; the signature is the same.
    let set =
        |checked: &_| unsafe { cuGraphExecKernelNodeSetParams_v2(exec, node, checked) }.is_ok();
    checked(modules, &params).filter(set).unwrap_or(params)
}
