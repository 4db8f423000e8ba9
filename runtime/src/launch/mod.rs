//! Kernel launches, direct and through graphs, and the calls that wait for them.

mod arguments;
mod direct;
mod graph_memory;
mod graph_updates;
mod graphs;
mod nodes;
mod survey;
mod waits;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

use gpusafe_memory::heap::Suspect;
use gpusafe_memory::objects::Registry;
use gpusafe_memory::timeline::{Queuing, Timeline, Waits};
use gpusafe_mmu::Gpu;
use gpusafe_stacks::StackId;
use parking_lot::RwLock;

use crate::captures::Captures;
use crate::contexts::Contexts;
use crate::cuda::{Stream, StreamInfo};
use crate::findings::Findings;
use crate::history::{History, Work};
use crate::interpose::Hooks;
use crate::libraries::in_checked_call;
use crate::memory::{Memory, fills};
use crate::modules::Modules;
use crate::pools::Pools;
use crate::process::{Part, Process};

pub static LAUNCHES: Part<Launches> = Part::new();

pub struct Launches {
    process: &'static Process,
    objects: &'static RwLock<Registry>,
    timeline: &'static Timeline,
    contexts: &'static Contexts,
    captures: &'static Captures,
    modules: &'static Modules,
    history: &'static History,
    findings: &'static Findings,
    memory: &'static Memory,
    pools: &'static Pools,
    graphs: graphs::Graphs,
    /// How many launches exact checks have not covered.
    unchecked: AtomicU64,
}

impl Launches {
    pub fn new(pools: &'static Pools) -> Self {
        let memory = pools.memory;
        Self {
            process: memory.process,
            objects: memory.objects,
            timeline: memory.timeline,
            contexts: memory.contexts,
            captures: memory.captures,
            modules: memory.modules,
            history: memory.history,
            findings: memory.findings,
            memory,
            pools,
            graphs: Default::default(),
            unchecked: AtomicU64::new(0),
        }
    }
}

pub const HOOKS: &[Hooks] = &[
    direct::HOOKS,
    graph_memory::HOOKS,
    graph_updates::HOOKS,
    graphs::HOOKS,
    waits::HOOKS,
];

/// Enters `work` in the history, just before its launch. If exact checks do not cover it, the guard
/// pages and canaries that stand in for them are readied first. Gives what [`read_canaries`] needs.
#[inline]
#[must_use]
fn announce(
    launches: &Launches,
    work: Work,
    unchecked: bool,
    stack: StackId,
    (gpu, stream): (Gpu, StreamInfo),
    queuing: &mut Queuing<'_>,
) -> (Suspect, Vec<u64>) {
    if work.invocations().iter().any(|one| one.kernel.plan.is_ok()) {
        queuing.checked();
    }
    let point = queuing.point();
    let launch = Suspect { gpu, stream, point };
    let (stream, mut watched) = (stream.handle, Vec::new());
    let pointers = work.invocations().iter().flat_map(|one| &one.pointers);
    launches.memory.before_use(queuing, pointers.copied());
    if launches.process.options.uninitialised {
        prepare_contents(launches, &work, stream);
    }
    let mark = unchecked.then(|| mark_progress(launches, &work, stream));
    if unchecked {
        queuing.waits(Waits::Unknown);
        let all = work.invocations();
        let kernel = (all.first()).map_or(0, |one| std::ptr::from_ref(one.kernel).addr());
        let all = all.iter().filter(|one| one.kernel.is_unchecked());
        let pointers = all.flat_map(|one| one.pointers.iter().copied());
        let operands_fit = match &work {
            Work::Kernel(_) => in_checked_call(),
            Work::Graph(nodes) => (nodes.iter().filter(|one| one.kernel.is_unchecked()))
                .all(|one| one.kernel.captured_in_checked_call.load(Ordering::Relaxed)),
        };
        watched = launches.memory.with_heap(|heap| {
            heap.unmap_before(launch, pointers.clone());
            heap.before_unchecked_launch(launch, (stack, kernel), (pointers, operands_fit))
        });
    }
    launches
        .history
        .launches
        .lock()
        .push(work, stack, launch.point, mark.flatten());
    (launch, watched)
}

/// Right behind a launch, reads the canaries of the objects that [`announce`] has `watched`.
#[inline]
fn read_canaries(launches: &Launches, (launch, watched): (Suspect, Vec<u64>)) {
    if !watched.is_empty() {
        (launches.memory).with_heap(|heap| heap.read_behind(launch, watched));
    }
}

/// Leaves a mark before each graph and before some other launches, by which a fault's report can
/// rule most launches out.
fn mark_progress(launches: &Launches, work: &Work, stream: Stream) -> Option<NonZeroU64> {
    /// A prime, so that streams which take turns all get marks.
    const EVERY: u64 = 7;
    let count = NonZeroU64::new(launches.unchecked.fetch_add(1, Ordering::Relaxed))?;
    let is_due = count.get().is_multiple_of(EVERY) || matches!(work, Work::Graph(_));
    (is_due
        && launches
            .contexts
            .shared
            .mark_progress(stream, count)
            .is_ok())
    .then_some(count)
}

/// Readies the search for unwritten memory for `work`.
#[cold]
fn prepare_contents(launches: &Launches, work: &Work, stream: Stream) {
    let all = work.invocations().iter();
    fills::before_work(
        launches.memory,
        stream,
        all.clone().flat_map(|one| one.pointers.iter().copied()),
    );
    let objects = launches.objects.read();
    for &pointer in all
        .filter(|one| one.kernel.is_unchecked())
        .flat_map(|one| &one.pointers)
    {
        launches.history.writes.given(&objects, pointer);
    }
}
