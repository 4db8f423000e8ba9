//! The kernel nodes of an executable graph, and the variants that they are given.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use gpusafe_plan::Resolved;

use super::Launches;
use super::arguments::{Arguments, Shape};
use crate::contexts::Context;
use crate::cuda::driver::{cuGraphExecKernelNodeSetParams_v2, cuGraphKernelNodeGetAttribute};
use crate::cuda::{
    ContextHandle, Function, GraphExec, KernelNodeParams, LaunchAttribute, Node, get,
};
use crate::history::{Invocation, PADDING, Pointers};
use crate::modules::Reads;
use crate::modules::{Among, Choice, Entry, Kernel, is_device_updatable};
use gpusafe_memory::objects::Extents;

/// A kernel node.
pub struct KernelNode {
    /// The program's function, and what stands in for it.
    pub own: Arc<Entry>,
    entry: Arc<Entry>,
    /// What is needed to give the node a variant, if it can have one.
    binding: Option<Binding>,
    /// What the executable graph holds in its place.
    variant: Option<Choice>,
    /// Its arguments that may point to objects.
    pointers: Pointers,
}

/// A kernel node's own parameters, and the bounds that it was last given.
struct Binding {
    node: Node,
    function: Function,
    context: Arc<Context>,
    shape: Shape,
    arguments: Arguments<'static>,
    /// Its pointers into the graph's own allocations, as they stand when it runs.
    internal: Vec<(u64, Resolved)>,
    /// If it has any, the bases of those allocations that are live then.
    live: Vec<u64>,
    /// Its other pointers, as they were resolved last. None before the first time.
    external: Option<Vec<(u64, Resolved)>>,
    /// The device heap at that time.
    heap: u64,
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

impl KernelNode {
    /// # Safety
    /// The pointers in `params` are as `cuGraphAddKernelNode` takes them.
    pub unsafe fn new(
        launches: &Launches,
        node: Option<Node>,
        params: &KernelNodeParams,
        allocations: &Extents,
    ) -> Self {
        let function = if params.function.0 == 0 {
            params.kernel
        } else {
            params.function
        };
        launches.modules.learn_function(params.kernel);
        let own = launches.modules.entry(function);
        let home = own
            .context
            .or(Some(params.context).filter(|context| context.0 != 0));
        let context = home
            .map_or_else(
                || launches.contexts.current(),
                |home| launches.contexts.get(home),
            )
            .ok();
        let entry = context.as_ref().map_or_else(
            || own.clone(),
            |context| own.checked(launches.modules, context, None, function),
        );
        let is_bindable = |node| {
            !is_device_updatable(node)
                && !entry.copy.as_ref().is_some_and(|copy| copy.has_constants())
        };
        let binding = node
            .filter(|&node| entry.params().is_some() && is_bindable(node))
            .and_then(|node| {
                // SAFETY: the caller's promise.
                let mut arguments =
                    unsafe { Arguments::read(entry.params()?, params.params, params.extra) }?;
                let cluster = get(|value| {
                    cuGraphKernelNodeGetAttribute(node, LaunchAttribute::CLUSTER, value)
                });
                let shape = Shape {
                    grid: params.grid,
                    block: params.block,
                    shared: params.shared,
                    cluster_blocks: cluster.map_or(0, LaunchAttribute::cluster_blocks),
                };
                let (context, mut internal) = (context?, Vec::new());
                // Other graphs' nodes may lie around these, but have padding too.
                let known =
                    || (allocations.span()).map_or(0..0, |all| all.start - PADDING..all.end);
                arguments.choose(
                    &entry,
                    &context,
                    shape,
                    (0, true, Among::All),
                    &mut |pointer| {
                        let resolved = allocations.resolve(pointer, known);
                        internal
                            .extend((resolved != Resolved::Unknown).then_some((pointer, resolved)));
                        resolved
                    },
                );
                let live = if internal.is_empty() {
                    Vec::new()
                } else {
                    let live = allocations.iter().filter(|one| one.is_live());
                    live.map(|one| one.base).collect()
                };
                Some(Binding {
                    node,
                    function,
                    context,
                    shape,
                    arguments,
                    internal,
                    live,
                    external: None,
                    heap: 0,
                })
            });
        let layout = entry.params().unwrap_or_else(|| own.layout(function));
        // SAFETY: the caller's promise.
        let arguments = unsafe { Arguments::read(layout, params.params, params.extra) };
        let pointers = arguments
            .map(|arguments| arguments.pointers())
            .unwrap_or_default();
        Self {
            pointers,
            own,
            entry,
            binding,
            variant: None,
        }
    }

    /// What it counts as, if it is given a variant where it can be.
    pub fn kernel(&self) -> &'static Kernel {
        if self.binding.is_some() {
            self.entry.kernel
        } else {
            self.entry.own_kernel()
        }
    }

    pub fn invocation(&self) -> Invocation {
        Invocation {
            kernel: self.kernel(),
            pointers: self.pointers.clone(),
            has_no_checks: false,
        }
    }

    /// Gives the node the variant that suits today's objects, unless it has that already.
    pub fn bind(
        &mut self,
        launches: &Launches,
        exec: GraphExec,
        context: &Context,
        bounds_changed: bool,
        position: u64,
    ) {
        let Some(binding) = &mut self.binding else {
            return;
        };
        let objects = launches.objects.read();
        // A dead pointer can come alive without any bounds changing: a graph allocates it again.
        let holds = |&(pointer, was): &(u64, Resolved)| {
            !bounds_changed && !matches!(was, Resolved::Dead { base: 1.., .. })
                || objects.resolve_for_graph(pointer) == was
        };
        let heap = binding.context.heap_address.load(Ordering::Acquire);
        if std::mem::replace(&mut binding.heap, heap) == heap
            && binding
                .external
                .as_ref()
                .is_some_and(|external| external.iter().all(holds))
        {
            return;
        }
        drop(objects);
        let mut external = None;
        let provided = (self.entry).provide(launches.modules, &binding.context, |among| {
            let (objects, mut resolutions) = (launches.objects.read(), Vec::new());
            let is_live = |range: Range<u64>, own| {
                (binding.live.iter()).any(|base| *base != own && range.contains(base))
            };
            let mut resolve = |pointer| {
                if let Some(&(_, resolved)) = binding.internal.iter().find(|own| own.0 == pointer) {
                    return objects.among_nodes(pointer, resolved, is_live);
                }
                let resolved = objects.resolve_for_graph(pointer);
                resolutions.push((pointer, resolved));
                resolved
            };
            let meets_unknown = self.entry.kernel.loads_offsets || objects.has_tagged_pools;
            let (context, occasion) = (&binding.context, (position, meets_unknown, among));
            let choice = (binding.arguments).choose(
                &self.entry,
                context,
                binding.shape,
                occasion,
                &mut resolve,
            );
            // What could not be loaded now is asked for again at the next launch.
            external = (among == Among::All).then_some(resolutions);
            choice
        });
        binding.external = external;
        let context_of = |entry: &Entry| entry.context.is_none().then_some(context.handle);
        let holds_own = self.variant.is_none_or(|choice| choice.function.is_none());
        let set = |function| binding.set(exec, function, context_of(&self.entry));
        let bound = provided.filter(|choice| choice.function.is_none_or(set));
        if !holds_own && bound.is_none_or(|choice| choice.function.is_none()) {
            binding.set(exec, binding.function, context_of(&self.own));
        }
        self.variant = bound;
    }

    /// Puts the program's own function back, for good.
    pub fn unbind(&mut self, exec: GraphExec) {
        if let (Some(binding), Some(_)) = (self.binding.take(), self.variant.take()) {
            binding.set(
                exec,
                binding.function,
                crate::cuda::current_context().filter(|_| self.own.context.is_none()),
            );
        }
    }

    /// Leaves the node alone from now on, since the program has given it something else.
    pub fn replaced(&mut self) {
        (self.binding, self.variant) = (None, None);
    }

    pub fn is(&self, node: Node) -> bool {
        self.binding
            .as_ref()
            .is_some_and(|binding| binding.node == node)
    }

    /// What the function that it runs now looks pointers up in.
    pub fn reads(&self) -> Reads {
        self.variant
            .map_or_else(|| self.own.reads(), |choice| choice.reads)
    }

    pub fn count_launch(&self) {
        match self.variant {
            Some(choice) => self.entry.kernel.count_launch(choice.proved, false),
            None => self.entry.own_kernel().count_launch(
                false,
                self.own
                    .kernel
                    .captured_in_checked_call
                    .load(Ordering::Relaxed),
            ),
        }
    }
}
