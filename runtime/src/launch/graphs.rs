//! Executable graphs.
//!
//! A graph holds the program's own functions and arguments, so reading, cloning and updating it
//! work as ever. At launch the executable graph's nodes are given checked variants with bounds as
//! parameters, and are given them again whenever those bounds have changed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph_memory::replace_nodes;
use super::nodes::KernelNode;
use super::survey::{Layouts, Names, Survey};
use super::{LAUNCHES, Launches};
use super::{announce, waits};
use crate::contexts::Context;
use crate::cuda::driver::cuGraphDestroy;
use crate::cuda::{Graph, GraphExec, Node, Status, Stream};
use crate::history::{Invocation, Work};
use crate::interpose::{Call, Out, hooks};
use crate::memory::{copies, fills};
use crate::modules::{Reads, likely_kernels, pass, preloaded_kernels, with_checked_nodes};
use crate::pools::prepare_lookups;
use gpusafe_memory::objects::{Registry, Source, State};
use gpusafe_memory::timeline::Waits;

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
    destroyed: FxHashSet<Graph>,
}

#[derive(Default)]
pub struct Graphs {
    executables: Mutex<Executables>,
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
        launches: &Launches,
        exec: GraphExec,
        (context, stream): (&Context, Stream),
        position: u64,
    ) -> bool {
        let epoch = launches.objects.read().bounds_epoch();
        let changed = self.checked_at != Some(epoch);
        if changed
            && !copies::check(
                launches.memory,
                "cuGraphLaunch",
                Registry::owner,
                self.survey.spans.iter().map(|&(_, span)| span),
            )
        {
            return false;
        }
        for node in &mut self.survey.kernels {
            let other = (node.own.context.filter(|&own| own != context.handle))
                .and_then(|own| launches.contexts.get(own).ok());
            if changed {
                (node.own).make_ready(launches.modules, other.as_deref().unwrap_or(context));
            }
            other.inspect(|other| other.follow_set_up(stream));
            node.bind(launches, exec, context, changed, position);
        }
        if !self.survey.ranges.is_empty() {
            let mut objects = launches.objects.write();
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
    fn launched(&self, launches: &Launches) {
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
            let mut objects = launches.objects.write();
            if objects
                .at(object.base)
                .is_none_or(|known| !known.is_live() || known.size != object.size)
            {
                objects.insert(object.clone());
            }
        }
        for &base in &self.survey.frees {
            let state = State::Freed(launches.history.allocation_nodes.freed_at(base));
            launches.objects.write().end(base, state);
        }
    }
}

fn launch<F: Copy>(
    launches: &Launches,
    call: &Call<'_, F>,
    exec: GraphExec,
    stream: Stream,
) -> Status {
    let executable = launches.graphs.find(exec);
    let Some((executable, (context, stream_info))) =
        executable.zip(launches.contexts.stream(stream).ok())
    else {
        return call.forward();
    };
    let mut executable = executable.lock();
    for (_, span) in &executable.survey.spans {
        fills::before_copy(launches.memory, stream, &[*span]);
    }
    let mut waits = Waits::Never;
    if executable.survey.waits {
        likely_kernels(launches.modules, &context, None);
        waits = Waits::Likely;
    }
    let mut queuing = launches.timeline.queue(stream_info);
    if !executable.prepare(launches, exec, (&context, stream), queuing.position()) {
        return Status::INVALID_VALUE;
    }
    let kernels = executable.kernels();
    let survey = &executable.survey;
    if survey.records_events || survey.opaque {
        launches.timeline.forget_events();
    }
    let unchecked = survey.opaque || kernels.iter().any(|one| one.kernel.is_unchecked());
    let is_unknown =
        survey.opaque || survey.outdated || launches.graphs.launched_unseen.load(Ordering::Relaxed);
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
    let waits = (kernels.iter().map(|one| one.kernel.waits)).fold(waits, Waits::max);
    queuing.waits(waits);
    if waits == Waits::Likely {
        preloaded_kernels(launches.modules, &context);
    }
    let stack = gpusafe_stacks::capture();
    context.follow_set_up(stream);
    let place = (context.gpu, stream_info);
    let watched = announce(
        launches,
        Work::Graph(kernels),
        unchecked,
        stack,
        place,
        &mut queuing,
    );
    prepare_lookups(launches.pools, &context, stream_info, &mut queuing, reads);
    let pass = pass(&context, waits);
    if let Err(status) = call.forward().result() {
        return status;
    }
    drop(pass);
    super::read_canaries(launches, watched);
    drop(queuing);
    executable.launched(launches);
    drop(executable);
    waits::after_launch(launches, stream)
}

fn instantiate<F: Copy>(
    launches: &Launches,
    call: &Call<'_, F>,
    exec: Out<GraphExec>,
    source: Graph,
    flags: u64,
) -> Status {
    with_checked_nodes(launches.modules, source, flags & DEVICE_LAUNCH != 0, || {
        call.then(|| instantiated(launches, exec, source, flags))
    })
}

fn instantiated(launches: &Launches, exec: Out<GraphExec>, source: Graph, flags: u64) {
    let Some(exec) = exec.get() else { return };
    let unseen = flags & DEVICE_LAUNCH != 0;
    launches
        .graphs
        .launched_unseen
        .fetch_or(unseen, Ordering::Relaxed);
    let survey = Survey::of(
        launches,
        source,
        if unseen { Names::Unknown } else { Names::Own },
    );
    replace_nodes(launches, &[], &survey.ranges);
    launches.captures.finished(source);
    if survey.opaque {
        launches.process.note(
            "kernels inside conditional graph nodes are checked only if they have PTX, and are not counted here".into(),
        );
    }
    if let Ok(context) = launches.contexts.current() {
        // Instantiating loads the kernels, so this is when the program expects a wait.
        for node in survey
            .kernels
            .iter()
            .filter(|node| node.own.context.is_none_or(|own| own == context.handle))
        {
            node.own.make_ready(launches.modules, &context);
        }
    }
    let mut executables = launches.graphs.executables.lock();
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
    launches: &Launches,
    exec: GraphExec,
    destroy: impl FnOnce() -> Status,
) -> Status {
    let Some(executable) = launches.graphs.executables.lock().all.remove(&exec) else {
        return destroy();
    };
    // First, since another thread's graph may be given the same addresses right after.
    replace_nodes(launches, &executable.lock().survey.ranges, &[]);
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
        let mut objects = launches.objects.write();
        if objects
            .at(base)
            .is_some_and(|object| object.source == Source::Graph && !object.is_live())
        {
            objects.forget(base);
        }
    }
    let mut executables = launches.graphs.executables.lock();
    let users = executables.sources.entry(executable.source).or_insert(1);
    *users -= 1;
    if *users == 0 {
        executables.sources.remove(&executable.source);
        if executables.destroyed.remove(&executable.source) {
            drop(executables);
            let _ = cuGraphDestroy(executable.source);
        }
    }
    status
}

hooks! {
    for LAUNCHES;
    fn cuGraphInstantiate | cuGraphInstantiate_v2(exec: Out<GraphExec>, graph: Graph, node: *mut Node, log: *mut u8, log_size: usize) =
        |launches, call| instantiate(launches, call, exec, graph, 0);
    fn cuGraphInstantiateWithFlags(exec: Out<GraphExec>, graph: Graph, flags: u64) =
        |launches, call| instantiate(launches, call, exec, graph, flags);
    fn cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(exec: Out<GraphExec>, graph: Graph, flags: Out<u64>) =
        |launches, call| instantiate(launches, call, exec, graph, flags.get().unwrap_or(0));
    fn cuGraphLaunch | cuGraphLaunch_ptsz(exec: GraphExec, stream: Stream) =
        |launches, call| launch(launches, call, exec, call.stream(stream));
    fn cuGraphExecDestroy(exec: GraphExec) = |launches, call| destroy_executable(launches, exec, || call.forward());
    fn cuGraphDestroy(graph: Graph) = |launches, call| {
        launches.captures.finished(graph);
        let mut executables = launches.graphs.executables.lock();
        if !executables.sources.contains_key(&graph) {
            drop(executables);
            return call.forward();
        }
        if executables.destroyed.insert(graph) { Status::SUCCESS } else { Status::INVALID_VALUE }
    };
}
