//! The kernel nodes of an executable graph, and the variants that they are given.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use gpusafe_ptx::Resolved;

use super::arguments::{Arguments, Shape};
use crate::contexts::Context;
use crate::cuda::driver::{cuGraphExecKernelNodeSetParams_v2, cuGraphKernelNodeGetAttribute};
use crate::cuda::{ContextHandle, Function, GraphExec, KernelNodeParams, Node, NodeParams, get};
use crate::interpose::read;
use crate::modules::Entry;
use crate::objects::Extents;
use crate::process::Runtime;

/// A kernel node.
pub struct KernelNode {
    pub entry: Arc<Entry>,
    /// What is needed to give the node a variant, if it can have one.
    binding: Option<Binding>,
    /// Index of the variant that the executable graph holds in its place.
    variant: Option<usize>,
}

/// A kernel node's own parameters, and the bounds that it was last given.
struct Binding {
    node: Node,
    function: Function,
    shape: Shape,
    arguments: Arguments,
    /// Its pointers into the graph's own allocations, as they stand when it runs.
    internal: Vec<(u64, Resolved)>,
    /// Its other pointers, as they were resolved last. None before the first time.
    external: Option<Vec<(u64, Resolved)>>,
}

impl Binding {
    fn set(&self, exec: GraphExec, function: Function, context: Option<ContextHandle>) -> bool {
        // A `CUkernel` goes in a field of its own.
        let (function, kernel) = if context.is_some() {
            (Function::default(), function)
        } else {
            (function, Function::default())
        };
        let (grid, block, shared, context) = (
            self.shape.grid,
            self.shape.block,
            self.shape.shared,
            context.unwrap_or_default(),
        );
        let status = self.arguments.submit(|params| {
            let node = KernelNodeParams {
                function,
                grid,
                block,
                shared,
                params,
                extra: null_mut(),
                kernel,
                context,
            };
            // SAFETY: the arguments are those of this function.
            unsafe { cuGraphExecKernelNodeSetParams_v2(exec, self.node, &node) }
        });
        status
            .map_err(|status| tracing::debug!("cannot set a graph's kernel node: {status}"))
            .is_ok()
    }
}

/// The parameters of a node, if it is of `kind`.
///
/// # Safety
/// `params` is null or a `CUgraphNodeParams`, and `T` is the member for `kind`.
pub unsafe fn node_params<T: Copy>(params: *const c_void, kind: u32) -> Option<T> {
    // SAFETY: the caller's promise; the union is larger than any member.
    unsafe { read(params.cast::<NodeParams<T>>()) }
        .filter(|params| params.kind == kind)
        .map(|params| params.of_kind)
}

/// Whether kernels may rewrite the node's parameters, which must then stay as the program laid them out.
fn is_device_updatable(node: Node) -> bool {
    const DEVICE_UPDATABLE: u32 = 13;
    get(|value| cuGraphKernelNodeGetAttribute(node, DEVICE_UPDATABLE, value))
        .is_ok_and(|value| value[0] & 0xffff_ffff != 0)
}

impl KernelNode {
    /// # Safety
    /// The pointers in `params` are as `cuGraphAddKernelNode` takes them.
    pub unsafe fn new(
        runtime: &Runtime,
        node: Option<Node>,
        params: &KernelNodeParams,
        allocations: &Extents,
    ) -> Self {
        let function = if params.function.0 == 0 {
            params.kernel
        } else {
            params.function
        };
        runtime.learn_function(params.kernel);
        let entry = runtime.entry(function);
        let plan = entry
            .kernel
            .plan
            .as_ref()
            .ok()
            .filter(|_| !entry.variants.is_empty());
        let binding = plan
            .zip(node)
            .filter(|&(_, node)| !is_device_updatable(node))
            .and_then(|(plan, node)| {
                // SAFETY: the caller's promise.
                let mut arguments = unsafe { Arguments::read(plan, params.params, params.extra) }?;
                let shape = Shape {
                    grid: params.grid,
                    block: params.block,
                    shared: params.shared,
                };
                let mut internal = Vec::new();
                arguments.choose(shape, &mut |pointer| {
                    let resolved = allocations.resolve(pointer);
                    internal.extend((resolved != Resolved::Unknown).then_some((pointer, resolved)));
                    resolved
                });
                Some(Binding {
                    node,
                    function,
                    shape,
                    arguments,
                    internal,
                    external: None,
                })
            });
        Self {
            entry,
            binding,
            variant: None,
        }
    }

    /// Gives the node the variant that suits today's objects, unless it has that already.
    pub fn bind(
        &mut self,
        runtime: &Runtime,
        exec: GraphExec,
        context: &Context,
        anything_ended: bool,
    ) {
        let Some(binding) = &mut self.binding else {
            return;
        };
        let objects = runtime.objects.read();
        // A dead pointer can come alive without anything ending: a graph allocates it again.
        let holds = |&(pointer, was): &(u64, Resolved)| {
            !anything_ended && !matches!(was, Resolved::Dead { base: 1.. })
                || objects.resolve_for_graph(pointer) == was
        };
        if binding
            .external
            .as_ref()
            .is_some_and(|external| external.iter().all(holds))
        {
            return;
        }
        let mut external = Vec::new();
        let chosen = binding.arguments.choose(binding.shape, &mut |pointer| {
            binding
                .internal
                .iter()
                .find(|(own, _)| *own == pointer)
                .map_or_else(
                    || {
                        let resolved = objects.resolve_for_graph(pointer);
                        external.push((pointer, resolved));
                        resolved
                    },
                    |&(_, resolved)| resolved,
                )
        });
        drop(objects);
        binding.external = Some(external);
        let kernel_context = self.entry.context.is_none().then_some(context.handle);
        let bound =
            chosen.filter(|&index| binding.set(exec, self.entry.variants[index], kernel_context));
        if bound.is_none() && self.variant.is_some() {
            binding.set(exec, binding.function, kernel_context);
        }
        self.variant = bound;
    }

    /// Puts the program's own function back, for good.
    pub fn unbind(&mut self, exec: GraphExec) {
        if let (Some(binding), Some(_)) = (self.binding.take(), self.variant.take()) {
            binding.set(
                exec,
                binding.function,
                crate::cuda::current_context().filter(|_| self.entry.context.is_none()),
            );
        }
    }

    pub fn is(&self, node: Node) -> bool {
        self.binding
            .as_ref()
            .is_some_and(|binding| binding.node == node)
    }

    /// Whether what it runs now looks pointers up on the device.
    pub fn looks_up(&self) -> bool {
        self.entry.may_reach_checks()
            || self.entry.kernel.plan.as_ref().is_ok_and(|plan| {
                self.variant
                    .map_or(plan.uses_table, |index| plan.variants[index].uses_table)
            })
    }

    pub fn proved(&self) -> bool {
        self.variant
            .zip(self.entry.kernel.plan.as_ref().ok())
            .is_some_and(|(index, plan)| plan.variants[index].proved)
    }
}
