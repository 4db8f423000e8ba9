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

use gpusafe_stacks::StackId;

pub use captures::Captures;
pub use graph_memory::padded;
pub use graphs::Graphs;
pub use history::History;

use crate::contexts::Context;
use crate::cuda::Stream;
use crate::interpose::Hooks;
use crate::process::Runtime;

pub const HOOKS: &[Hooks] = &[
    captures::HOOKS,
    direct::HOOKS,
    graph_memory::HOOKS,
    graph_updates::HOOKS,
    graphs::HOOKS,
    waits::HOOKS,
];

/// Enters `work` in the history, just before its launch, and gives its position. If exact checks do
/// not cover it, canaries are written first: they count only the launches from then on as suspects.
#[inline]
fn announce(
    runtime: &Runtime,
    work: history::Work,
    unchecked: bool,
    stack: StackId,
    context: &Context,
    stream: Stream,
) -> u64 {
    if unchecked {
        runtime.canaries.write_missing(runtime, context);
    }
    let mut history = runtime.history.lock();
    history.push(work, unchecked, stack, context.handle, stream);
    history.position() - 1
}
