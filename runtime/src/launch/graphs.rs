//! Executable graphs.
//!
//! A graph holds the program's own functions and arguments, so reading, cloning and updating it
//! work as ever. At launch the executable graph's nodes are given checked variants with bounds as
//! parameters, and are given them again whenever those bounds have changed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph_memory::{AllocationNodes, replace_nodes};
use super::history::{Invocation, Work};
use super::nodes::KernelNode;
use super::survey::{Layouts, Names, Survey};
use super::{announce, waits};
use crate::contexts::Context;
use crate::cuda::driver::cuGraphDestroy;
use crate::cuda::{Graph, GraphExec, Node, Status, Stream};
use crate::interpose::{Call, Out, hooks};
use crate::memory::copies;
use crate::modules::with_checked_nodes;
use crate::pools::{Reads, prepare_lookups};
use crate::process::Runtime;
use gpusafe_memory::objects::{Registry, Source, State};

/// `CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH`: kernels may launch it, unseen.
const DEVICE_LAUNCH: u64 = 4;

struct Executable {
    /// The graph that it was made from, whose node handles name its nodes.
    source: Graph,
    /// As that graph was then. Empty if the handles are of no use.
    layouts: Layouts,
    survey: Survey,
    /// Its kernels, for the history. None when they must be listed again.
    kernels: Option<Arc<[Invocation]>>,
    /// The registry's bounds epoch when all was last found in order.
    checked_at: Option<u64>,
}

#[derive(Default)]
struct Executables {
    all: FxHashMap<GraphExec, Arc<Mutex<Executable>>>,
    /// How many executable graphs each graph is the source of.
    sources: FxHashMap<Graph, usize>,
    /// Sources that the program has destroyed. CUDA is told when the last user is gone.
    doomed: FxHashSet<Graph>,
}

#[derive(Default)]
pub struct Graphs {
    executables: Mutex<Executables>,
    pub allocations: AllocationNodes,
    /// Some graph may be launched by the kernels of any other.
    launched_unseen: AtomicBool,
}

impl Graphs {
    fn find(&self, exec: GraphExec) -> Option<Arc<Mutex<Executable>>> {
        self.executables.lock().all.get(&exec).cloned()
    }

    fn handles(&self) -> Vec<GraphExec> {
        self.executables.lock().all.keys().copied().collect()
    }

    pub(super) fn layouts_of(&self, exec: GraphExec) -> Layouts {
        self.find(exec)
            .map(|executable| executable.lock().layouts.clone())
            .unwrap_or_default()
    }

    /// Stops using `node`, which the program is about to destroy.
    pub(super) fn forget_node(&self, node: Node) {
        for exec in self.handles() {
            self.change(exec, |survey| {
                survey
                    .kernels_in(node)
                    .for_each(|kernel| kernel.unbind(exec))
            });
            if let Some(executable) = self.find(exec) {
                let layouts = &mut executable.lock().layouts;
                layouts.truncate(
                    layouts
                        .iter()
                        .position(|layout| layout.has(node))
                        .unwrap_or(usize::MAX),
                );
            }
        }
    }

    /// Changes what is known of `exec`, so that its next launch checks all anew.
    pub(super) fn change(&self, exec: GraphExec, change: impl FnOnce(&mut Survey)) {
        if let Some(executable) = self.find(exec) {
            let mut executable = executable.lock();
            change(&mut executable.survey);
            (executable.kernels, executable.checked_at) = (None, None);
        }
    }
}

impl Executable {
    /// Readies the graph for a launch. False if one of its copies is a finding.
    fn prepare(
        &mut self,
        runtime: &Runtime,
        exec: GraphExec,
        context: &Context,
        position: u64,
    ) -> bool {
        let epoch = runtime.objects.read().bounds_epoch();
        let changed = self.checked_at != Some(epoch);
        if changed
            && !copies::check(
                runtime,
                "cuGraphLaunch",
                Registry::owner,
                self.survey.spans.iter().map(|&(_, span)| span),
            )
        {
            return false;
        }
        for node in &mut self.survey.kernels {
            if changed {
                let own = node
                    .own
                    .context
                    .filter(|&own| own != context.handle)
                    .and_then(|own| runtime.context_for(own).ok());
                node.own
                    .make_ready(runtime, own.as_deref().unwrap_or(context));
            }
            node.bind(runtime, exec, context, changed, position);
        }
        if !self.survey.ranges.is_empty() {
            let mut objects = runtime.objects.write();
            self.survey
                .ranges
                .iter()
                .for_each(|node| objects.revive_node(&node.bytes));
        }
        self.checked_at = Some(epoch);
        true
    }

    fn kernels(&mut self) -> Arc<[Invocation]> {
        let list = || self.survey.invocations().into();
        self.kernels.get_or_insert_with(list).clone()
    }

    /// Records the allocations that outlive a launch, and the ends of those that it frees.
    fn launched(&self, runtime: &Runtime) {
        self.survey
            .kernels
            .iter()
            .for_each(KernelNode::count_launch);
        let all = self.kernels.as_deref().unwrap_or_default();
        for replacement in all.iter().skip(self.survey.kernels.len()) {
            replacement.kernel.count_launch(false, false);
        }
        for object in self
            .survey
            .allocations
            .iter()
            .filter(|object| object.is_live())
        {
            let mut objects = runtime.objects.write();
            if objects
                .at(object.base)
                .is_none_or(|known| !known.is_live() || known.size != object.size)
            {
                objects.insert(object.clone());
            }
        }
        for &base in &self.survey.frees {
            let state = State::Freed(runtime.graphs.allocations.freed_at(base));
            runtime.objects.write().end(base, state);
        }
    }
}

fn launch<F: Copy>(
    runtime: &Runtime,
    call: &Call<'_, F>,
    exec: GraphExec,
    stream: Stream,
) -> Status {
    let executable = runtime
        .graphs
        .find(exec)
        .filter(|_| !runtime.captures.holds(stream));
    let Some((executable, (context, stream_info))) =
        executable.zip(runtime.contexts.stream(stream).ok())
    else {
        return call.forward();
    };
    let mut executable = executable.lock();
    let mut queuing = runtime.timeline.queue(stream_info);
    if !executable.prepare(runtime, exec, &context, queuing.position()) {
        return Status::INVALID_VALUE;
    }
    let kernels = executable.kernels();
    let survey = &executable.survey;
    let unchecked = survey.opaque || kernels.iter().any(|one| one.kernel.is_unchecked());
    let is_unknown =
        survey.opaque || survey.outdated || runtime.graphs.launched_unseen.load(Ordering::Relaxed);
    let least = if is_unknown {
        Reads::Shadow
    } else {
        Reads::Nothing
    };
    let reads = survey
        .kernels
        .iter()
        .map(KernelNode::reads)
        .fold(least, Reads::max);
    let stack = gpusafe_stacks::capture();
    announce(
        runtime,
        Work::Graph(kernels),
        unchecked,
        stack,
        &context,
        &queuing,
    );
    prepare_lookups(runtime, &context, stream_info, &mut queuing, reads);
    if let Err(status) = call.forward().result() {
        return status;
    }
    drop(queuing);
    executable.launched(runtime);
    drop(executable);
    waits::after_launch(runtime, stream)
}

fn instantiate<F: Copy>(
    runtime: &Runtime,
    call: &Call<'_, F>,
    exec: Out<GraphExec>,
    source: Graph,
    flags: u64,
) -> Status {
    with_checked_nodes(runtime, source, flags & DEVICE_LAUNCH != 0, || {
        call.then(|| instantiated(runtime, exec, source, flags))
    })
}

fn instantiated(runtime: &Runtime, exec: Out<GraphExec>, source: Graph, flags: u64) {
    let Some(exec) = exec.get() else { return };
    let unseen = flags & DEVICE_LAUNCH != 0;
    runtime
        .graphs
        .launched_unseen
        .fetch_or(unseen, Ordering::Relaxed);
    let survey = Survey::of(
        runtime,
        source,
        if unseen { Names::Unknown } else { Names::Own },
    );
    replace_nodes(runtime, &[], &survey.ranges);
    runtime.captures.finished(runtime, source);
    if survey.opaque {
        runtime.note(
            "kernels inside conditional graph nodes are checked only if they have PTX, and are not counted here".into(),
        );
    }
    if let Ok(context) = runtime.context() {
        // Instantiating loads the kernels, so this is when the program expects a wait.
        for node in survey
            .kernels
            .iter()
            .filter(|node| node.own.context.is_none_or(|own| own == context.handle))
        {
            node.own.make_ready(runtime, &context);
        }
    }
    let mut executables = runtime.graphs.executables.lock();
    *executables.sources.entry(source).or_default() += 1;
    executables.all.insert(
        exec,
        Arc::new(Mutex::new(Executable {
            source,
            layouts: if unseen {
                Layouts::new()
            } else {
                survey.layouts.clone()
            },
            survey,
            kernels: None,
            checked_at: None,
        })),
    );
}

fn destroy_executable(
    runtime: &Runtime,
    exec: GraphExec,
    destroy: impl FnOnce() -> Status,
) -> Status {
    let Some(executable) = runtime.graphs.executables.lock().all.remove(&exec) else {
        return destroy();
    };
    // First, since another thread's graph may be given the same addresses right after.
    replace_nodes(runtime, &executable.lock().survey.ranges, &[]);
    let status = destroy();
    let executable = executable.lock();
    let Survey {
        allocations, frees, ..
    } = &executable.survey;
    for base in allocations
        .iter()
        .map(|object| object.base)
        .chain(frees.iter().copied())
    {
        let mut objects = runtime.objects.write();
        if objects
            .at(base)
            .is_some_and(|object| object.source == Source::Graph && !object.is_live())
        {
            objects.forget(base);
        }
    }
    let mut executables = runtime.graphs.executables.lock();
    let users = executables.sources.entry(executable.source).or_insert(1);
    *users -= 1;
    if *users == 0 {
        executables.sources.remove(&executable.source);
        if executables.doomed.remove(&executable.source) {
            drop(executables);
            let _ = cuGraphDestroy(executable.source);
        }
    }
    status
}

hooks! {
    fn cuGraphInstantiate | cuGraphInstantiate_v2(exec: Out<GraphExec>, graph: Graph, node: *mut Node, log: *mut u8, log_size: usize) =
        |runtime, call| instantiate(runtime, call, exec, graph, 0);
    fn cuGraphInstantiateWithFlags(exec: Out<GraphExec>, graph: Graph, flags: u64) =
        |runtime, call| instantiate(runtime, call, exec, graph, flags);
    fn cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(exec: Out<GraphExec>, graph: Graph, flags: Out<u64>) =
        |runtime, call| instantiate(runtime, call, exec, graph, flags.get().unwrap_or(0));
    fn cuGraphLaunch | cuGraphLaunch_ptsz(exec: GraphExec, stream: Stream) =
        |runtime, call| launch(runtime, call, exec, call.stream(stream));
    fn cuGraphExecDestroy(exec: GraphExec) = |runtime, call| destroy_executable(runtime, exec, || call.forward());
    fn cuGraphDestroy(graph: Graph) = |runtime, call| {
        runtime.captures.finished(runtime, graph);
        let mut executables = runtime.graphs.executables.lock();
        if !executables.sources.contains_key(&graph) {
            drop(executables);
            return call.forward();
        }
        if executables.doomed.insert(graph) { Status::SUCCESS } else { Status::INVALID_VALUE }
    };
}
