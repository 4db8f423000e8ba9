//! The last launches.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use gpusafe_memory::timeline::Point;
use gpusafe_stacks::StackId;
use smallvec::SmallVec;

use crate::modules::Kernel;

/// About as many launches as CUDA queues before it makes the host wait.
const RING: usize = 2048;

/// So many of a kernel's pointer arguments are remembered.
pub const MAX_POINTERS: usize = 32;

/// The words among a kernel's arguments that may point to objects.
pub type Pointers = SmallVec<[u64; 4]>;

/// A kernel with its arguments.
#[derive(Clone)]
pub struct Invocation {
    pub kernel: &'static Kernel,
    pub pointers: Pointers,
    /// It runs without checks, since none could fail.
    pub proved: bool,
}

/// What one call launched.
pub enum Work {
    Kernel(Invocation),
    Graph(Arc<[Invocation]>),
}

impl Work {
    pub fn invocations(&self) -> &[Invocation] {
        match self {
            Self::Kernel(invocation) => std::slice::from_ref(invocation),
            Self::Graph(nodes) => nodes,
        }
    }
}

/// One kernel of a launch, as a finding may name it.
#[derive(Clone)]
pub struct Launched {
    pub invocation: Invocation,
    pub in_graph: bool,
    pub stack: StackId,
    /// Its stream has passed this when it is done.
    pub end: Point,
}

impl Launched {
    pub fn position(&self) -> u64 {
        self.end.position - 1
    }

    pub fn kernel(&self) -> &'static Kernel {
        self.invocation.kernel
    }

    pub fn was_given(&self, addresses: &RangeInclusive<u64>) -> bool {
        (self.invocation.pointers.iter()).any(|pointer| addresses.contains(pointer))
    }
}

#[derive(Default)]
pub struct Launches {
    ring: VecDeque<(Work, StackId, Point)>,
    launches: u64,
}

impl Launches {
    /// How many launches there have been.
    pub fn count(&self) -> u64 {
        self.launches
    }

    #[inline]
    pub fn push(&mut self, work: Work, stack: StackId, end: Point) {
        if self.ring.len() == RING {
            self.ring.pop_front();
        }
        self.launches += 1;
        self.ring.push_back((work, stack, end));
    }

    /// The kernels of the launches whose ends are `wanted`, the oldest first. A graph that was launched
    /// again and again from one place counts once.
    pub fn select(&self, wanted: impl Fn(Point) -> bool) -> Vec<Launched> {
        let mut graphs = rustc_hash::FxHashSet::default();
        let launches = self.ring.iter().filter(|(work, stack, end)| {
            wanted(*end)
                && match work {
                    Work::Kernel(_) => true,
                    Work::Graph(nodes) => graphs.insert((nodes.as_ptr(), *stack)),
                }
        });
        let all = launches.flat_map(|&(ref work, stack, end)| {
            let (invocations, in_graph) = (work.invocations(), matches!(work, Work::Graph(_)));
            (invocations.iter().cloned()).map(move |invocation| Launched {
                invocation,
                in_graph,
                stack,
                end,
            })
        });
        all.collect()
    }
}

#[cfg(test)]
mod tests {
    use gpusafe_memory::driver::StreamId;

    use super::*;

    fn invocation(name: &str) -> Invocation {
        let kernel = Box::leak(Box::new(Kernel::new(name, Err("".into()))));
        Invocation {
            kernel,
            pointers: [name.len() as u64].into_iter().collect(),
            proved: false,
        }
    }

    #[test]
    fn it_keeps_the_last_launches_and_lists_a_replayed_graph_once() {
        let (mut history, graph) = (
            Launches::default(),
            Arc::<[_]>::from(["bb", "ccc"].map(invocation)),
        );
        for position in 1..=RING as u64 + 1 {
            let work = match position {
                1 | 2 => Work::Kernel(invocation("a")),
                _ => Work::Graph(graph.clone()),
            };
            history.push(
                work,
                StackId::default(),
                Point {
                    stream: StreamId(1),
                    position,
                },
            );
        }
        let all = history.select(|_| true);
        let named = all
            .iter()
            .map(|one| (one.kernel().name.as_str(), one.position()));
        assert_eq!(Vec::from_iter(named), [("a", 1), ("bb", 2), ("ccc", 2)]);
        assert_eq!(all.iter().filter(|one| one.was_given(&(3..=9))).count(), 1);
        assert_eq!(history.select(|end| end.position > 9)[0].position(), 9);
    }
}
