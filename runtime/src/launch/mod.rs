//! Kernel launches, direct and through graphs, and the calls that wait for them.

mod arguments;
mod captures;
mod direct;
mod graph_memory;
mod graph_updates;
mod graphs;
mod history;
mod nodes;
mod survey;
mod waits;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gpusafe_memory::timeline::Queuing;
use gpusafe_stacks::StackId;

pub use captures::Captures;
pub use graph_memory::padded;
pub use graphs::Graphs;
pub use history::{History, Launched};
pub use waits::queued;

use crate::contexts::Context;
use crate::interpose::Hooks;
use crate::process::Runtime;
use history::Work;

pub const HOOKS: &[Hooks] = &[
    captures::HOOKS,
    direct::HOOKS,
    graph_memory::HOOKS,
    graph_updates::HOOKS,
    graphs::HOOKS,
    waits::HOOKS,
];

/// Enters `work` in the history, just before its launch. If exact checks do not cover it, the guard
/// pages and canaries that stand in for them are readied first.
#[inline]
fn announce(
    runtime: &Runtime,
    work: Work,
    unchecked: bool,
    stack: StackId,
    context: &Context,
    queuing: &Queuing<'_>,
) {
    if unchecked {
        let is_stale = |heap: &mut gpusafe_memory::heap::Heap<_>| {
            heap.has_pending()
                && work
                    .invocations()
                    .iter()
                    .any(|one| heap.awaits_unmapping(&one.pointers))
        };
        let stale = runtime.with_heap(|heap| {
            heap.before_unchecked_launch(context.gpu.ordinal, queuing.position());
            is_stale(heap)
        });
        if stale {
            await_unmapping(|| {
                runtime.with_heap(|heap| {
                    heap.poll();
                    is_stale(heap)
                })
            });
        }
    }
    runtime.history.lock().push(work, stack, queuing.point());
}

/// Holds a launch back that has an argument in freed memory, until that memory `is_mapped` no more.
/// The word may be one that the kernel ignores, and the GPU may be waiting for this thread. So the
/// first wait that times out is the last.
#[cold]
fn await_unmapping(is_mapped: impl Fn() -> bool) {
    const PATIENCE: Duration = Duration::from_secs(2);
    static GIVEN_UP: AtomicBool = AtomicBool::new(false);
    let start = Instant::now();
    while is_mapped() && !GIVEN_UP.fetch_or(start.elapsed() > PATIENCE, Ordering::Relaxed) {
        std::thread::sleep(Duration::from_micros(50));
    }
}
