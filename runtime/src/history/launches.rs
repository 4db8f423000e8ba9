//! The last launches.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use gpusafe_memory::driver::StreamId;
use gpusafe_memory::timeline::Point;
use gpusafe_stacks::StackId;
use gpusafe_uapi::device::PROGRESS_MARKS;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::modules::Kernel;

/// About as many launches as CUDA queues before it makes the host wait.
const RING: usize = PROGRESS_MARKS;

/// The words among a kernel's arguments that may point to objects.
pub type Pointers = SmallVec<[u64; 8]>;

/// A kernel with its arguments.
#[derive(Clone)]
pub struct Invocation {
    pub kernel: &'static Kernel,
    pub pointers: Pointers,
    /// A proof has removed them all.
    pub has_no_checks: bool,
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

/// For each stream, the ends of the launches that may have been under way.
pub struct UnderWay(FxHashMap<StreamId, Range<u64>>);

impl UnderWay {
    pub fn holds(&self, end: Point) -> bool {
        (self.0.get(&end.stream)).is_none_or(|ends| ends.contains(&end.position))
    }
}

#[derive(Default)]
pub struct Launches {
    /// Each launch, with the mark that its stream leaves just before it.
    ring: VecDeque<(Work, StackId, Point, Option<NonZeroU64>)>,
    launches: u64,
}

impl Launches {
    /// How many launches there have been.
    pub fn count(&self) -> u64 {
        self.launches
    }

    #[inline]
    pub fn push(&mut self, work: Work, stack: StackId, end: Point, mark: Option<NonZeroU64>) {
        if self.ring.len() == RING {
            self.ring.pop_front();
        }
        self.launches += 1;
        self.ring.push_back((work, stack, end, mark));
    }

    /// What lies between the last mark that each stream has reached and the first that it has not.
    pub fn under_way(&self, is_reached: impl Fn(NonZeroU64) -> bool) -> UnderWay {
        let mut streams = FxHashMap::<_, Range<u64>>::default();
        for (end, mark) in self.ring.iter().filter_map(|one| Some((one.2, one.3?))) {
            let ends = streams.entry(end.stream).or_insert(0..u64::MAX);
            match is_reached(mark) {
                true => *ends = end.position..u64::MAX,
                false => ends.end = ends.end.min(end.position),
            }
        }
        UnderWay(streams)
    }

    /// The kernels of the launches whose ends are `wanted`, the oldest first. A graph that was launched
    /// again and again from one place counts once.
    pub fn select(&self, wanted: impl Fn(Point) -> bool) -> Vec<Launched> {
        let mut graphs = FxHashSet::default();
        let launches = self.ring.iter().filter(|(work, stack, end, _)| {
            wanted(*end)
                && match work {
                    Work::Kernel(_) => true,
                    Work::Graph(nodes) => graphs.insert((nodes.as_ptr(), *stack)),
                }
        });
        let all = launches.flat_map(|&(ref work, stack, end, _)| {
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
    use super::*;

    fn invocation(name: &str) -> Invocation {
        let kernel = Box::leak(Box::new(Kernel::new(name, Err("".into()))));
        Invocation {
            kernel,
            pointers: [name.len() as u64].into_iter().collect(),
            has_no_checks: false,
        }
    }

    #[test]
    fn marks_rule_out_what_had_ended_and_what_had_not_begun() {
        let mut history = Launches::default();
        for position in 1..=12 {
            let stream = StreamId(u64::from(position == 2));
            let mark = NonZeroU64::new(position).filter(|_| position % 3 == 0);
            let work = Work::Kernel(invocation("a"));
            history.push(work, StackId::default(), Point { stream, position }, mark);
        }
        let under_way = history.under_way(|mark| mark.get() <= 6);
        let left = history.select(|end| under_way.holds(end));
        assert_eq!(
            Vec::from_iter(left.iter().map(|one| one.end.position)),
            [2, 6, 7, 8]
        );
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
                None,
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
