//! The last launches, and which of them may still be running. Makes no CUDA call.

use std::collections::VecDeque;
use std::sync::Arc;

use gpusafe_stacks::StackId;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cuda::{ContextHandle, Stream};
use crate::modules::Kernel;

/// About as many launches as CUDA queues before it makes the host wait.
const RING: usize = 2048;
/// The most launches that a finding names.
const MOST_NAMED: usize = 8;

/// What one call launched.
#[derive(Clone)]
pub enum Work {
    /// With its pointer arguments, if it has no checks.
    Kernel(&'static Kernel, Box<[u64]>),
    Graph(Arc<[&'static Kernel]>),
}

impl Work {
    fn kernels(&self) -> &[&'static Kernel] {
        match self {
            Self::Kernel(kernel, _) => std::slice::from_ref(kernel),
            Self::Graph(kernels) => kernels,
        }
    }
}

struct Launched {
    work: Work,
    stack: StackId,
    context: ContextHandle,
    stream: Stream,
    position: u64,
}

/// A stream's work that the host has not waited for.
#[derive(Default)]
struct Backlog {
    /// None of its launches that may still run came before this position.
    first_launch: Option<u64>,
    /// The position after its last work.
    end: u64,
}

impl Backlog {
    /// Drops the work before `position`. False if none is left.
    fn outlasts(&mut self, position: u64) -> bool {
        self.first_launch = self.first_launch.map(|first| first.max(position));
        self.end > position
    }
}

/// A ring of launches. Each has a position, counted from zero.
#[derive(Default)]
pub struct History {
    ring: VecDeque<Launched>,
    next: u64,
    last_unchecked: Option<u64>,
    any_looked_up: bool,
    busy: FxHashMap<(ContextHandle, Stream), Backlog>,
    /// Launches before these positions are done: of a whole context, or of one stream.
    done: FxHashMap<(ContextHandle, Option<Stream>), u64>,
}

impl History {
    /// The position of the next launch.
    pub fn position(&self) -> u64 {
        self.next
    }

    /// The position of the last launch that exact checks did not cover.
    pub fn last_unchecked(&self) -> Option<u64> {
        self.last_unchecked
    }

    /// Whether a launch has ever been made that may rely on the tables.
    pub fn any_looked_up(&self) -> bool {
        self.any_looked_up
    }

    /// The streams that have been given work which the host has not waited for. The per-thread
    /// stream stands for all that cannot be asked whether they are done.
    pub fn busy(&self) -> Vec<(ContextHandle, Stream)> {
        self.busy.keys().copied().collect()
    }

    pub fn stream_destroyed(&mut self, stream: Stream) {
        if let Some(&(context, _)) = self.busy.keys().find(|&&(_, busy)| busy == stream) {
            let backlog = self.busy.remove(&(context, stream)).unwrap_or_default();
            let heir = &mut self.backlog(context, Stream::PER_THREAD).first_launch;
            *heir = heir.iter().copied().chain(backlog.first_launch).min();
        }
    }

    /// Notes that `stream` has been given work, be it only a copy.
    #[inline]
    pub fn occupy(&mut self, context: ContextHandle, stream: Stream) {
        self.backlog(context, stream);
    }

    /// The backlog of `stream`, made to reach up to now.
    #[inline]
    fn backlog(&mut self, context: ContextHandle, stream: Stream) -> &mut Backlog {
        // With so many, which ones they are no longer matters.
        let stream = if self.busy.len() < RING {
            stream
        } else {
            Stream::PER_THREAD
        };
        let backlog = self.busy.entry((context, stream)).or_default();
        backlog.end = self.next;
        backlog
    }

    #[inline]
    pub fn push(
        &mut self,
        work: Work,
        unchecked: bool,
        stack: StackId,
        context: ContextHandle,
        stream: Stream,
    ) {
        if self.ring.len() == RING {
            self.ring.pop_front();
        }
        if unchecked {
            self.last_unchecked = Some(self.next);
        }
        self.any_looked_up =
            self.any_looked_up || work.kernels().iter().any(|kernel| kernel.may_look_up());
        self.ring.push_back(Launched {
            work,
            stack,
            context,
            stream,
            position: self.next,
        });
        let position = self.next;
        self.next += 1;
        self.backlog(context, stream)
            .first_launch
            .get_or_insert(position);
    }

    pub fn context_done(&mut self, context: ContextHandle, before: u64) {
        self.busy
            .retain(|&(other, _), backlog| other != context || backlog.outlasts(before));
        self.done
            .retain(|&(other, _), &mut position| other != context || position > before);
        self.done
            .entry((context, None))
            .or_insert(before.min(self.next));
    }

    pub fn stream_done(&mut self, context: ContextHandle, stream: Stream, before: u64) {
        if self.done.len() > RING {
            self.done.retain(|(_, stream), _| stream.is_none());
        }
        // The handle of the per-thread stream means another stream in each thread.
        if stream != Stream::PER_THREAD {
            self.done.insert((context, Some(stream)), before);
            self.busy
                .retain(|&other, backlog| other != (context, stream) || backlog.outlasts(before));
        }
    }

    fn may_run(&self, launched: &Launched) -> bool {
        let done = |stream| {
            self.done
                .get(&(launched.context, stream))
                .is_some_and(|&before| launched.position < before)
        };
        !done(None) && !done(Some(launched.stream))
    }

    /// The position of the oldest launch that may still be running, or else of the next.
    pub fn settled(&self) -> u64 {
        let ring_start = self.next - self.ring.len() as u64;
        let firsts = self
            .busy
            .values()
            .filter_map(|backlog| backlog.first_launch);
        let forgotten = firsts.min().filter(|&first| first < ring_start);
        forgotten.unwrap_or_else(|| {
            let oldest = self.ring.iter().find(|launched| self.may_run(launched));
            oldest.map_or(self.next, |launched| launched.position)
        })
    }

    fn distinct(
        &self,
        launch: impl Fn(&Launched) -> bool,
        kernel: impl Fn(&Kernel) -> bool,
    ) -> Vec<(&'static Kernel, StackId)> {
        let launches = self.ring.iter().rev().filter(|launched| launch(launched));
        let all = launches.flat_map(|launched| {
            launched
                .work
                .kernels()
                .iter()
                .rev()
                .map(|&kernel| (kernel, launched.stack))
        });
        let mut seen = FxHashSet::default();
        all.filter(|&(candidate, stack)| {
            kernel(candidate) && seen.insert((std::ptr::from_ref(candidate), stack))
        })
        .take(MOST_NAMED)
        .collect()
    }

    /// The wanted kernels that may still be running, the latest first, and where they were launched.
    pub fn running(&self, wanted: impl Fn(&Kernel) -> bool) -> Vec<(&'static Kernel, StackId)> {
        self.distinct(|launched| self.may_run(launched), wanted)
    }

    /// Likewise, those that may have had the bounds that were made at `position`: that very launch,
    /// or a graph's launches from then on.
    pub fn given_bounds(
        &self,
        position: u64,
        wanted: impl Fn(&Kernel) -> bool,
    ) -> Vec<(&'static Kernel, StackId)> {
        let is_direct = |launched: &Launched| matches!(launched.work, Work::Kernel(..));
        let direct = self.distinct(
            |launched| launched.position == position && is_direct(launched),
            &wanted,
        );
        if !direct.is_empty() {
            return direct;
        }
        self.distinct(
            |launched| {
                launched.position >= position && !is_direct(launched) && self.may_run(launched)
            },
            wanted,
        )
    }

    /// As [`History::running`], those without checks that have a `wanted` pointer argument.
    pub fn running_with(&self, wanted: impl Fn(u64) -> bool) -> Vec<(&'static Kernel, StackId)> {
        let is_given = |launched: &Launched| matches!(&launched.work, Work::Kernel(_, pointers) if pointers.iter().copied().any(&wanted));
        self.distinct(
            |launched| self.may_run(launched) && is_given(launched),
            |_| true,
        )
    }

    /// The pointer arguments of those launches, the latest first.
    pub fn running_pointers(&self) -> Vec<u64> {
        let running = self
            .ring
            .iter()
            .rev()
            .filter(|launched| self.may_run(launched));
        let pointers = running.flat_map(|launched| match &launched.work {
            Work::Kernel(_, pointers) => &pointers[..],
            Work::Graph(_) => &[],
        });
        pointers.copied().collect()
    }

    /// As [`History::running`], those launched at `position` or later.
    pub fn since(
        &self,
        position: u64,
        wanted: impl Fn(&Kernel) -> bool,
    ) -> Vec<(&'static Kernel, StackId)> {
        self.distinct(|launched| launched.position >= position, wanted)
    }
}

#[cfg(test)]
mod tests {
    use gpusafe_options::Options;

    use super::*;
    use crate::modules::Modules;

    const CONTEXT: ContextHandle = ContextHandle(1);

    fn history(launches: &[(&str, usize)]) -> History {
        let (modules, mut history) = (Modules::new(&Options::default()), History::default());
        for &(name, stream) in launches {
            let kernel = modules.intern_kernel(name, Err("".into()));
            history.push(
                Work::Kernel(kernel, [stream as u64].into()),
                true,
                StackId::default(),
                CONTEXT,
                Stream(stream),
            );
        }
        history
    }

    fn running(history: &History) -> Vec<&'static str> {
        history
            .running(|_| true)
            .iter()
            .map(|(kernel, _)| kernel.name.as_str())
            .collect()
    }

    #[test]
    fn a_launch_that_has_left_the_ring_may_still_run() {
        let mut launches = vec![("short", 11); RING + 1];
        launches[0] = ("long", 10);
        let mut history = history(&launches);
        let end = history.position();
        history.stream_done(CONTEXT, Stream(11), end);
        assert_eq!(history.settled(), 0);
        history.stream_done(CONTEXT, Stream(10), end);
        assert_eq!(history.settled(), end);
    }

    #[test]
    fn launches_are_found_by_their_pointers_until_they_are_done() {
        let mut history = history(&[("a", 10), ("b", 11), ("c", 10)]);
        let given = |history: &History| {
            Vec::from_iter(
                history
                    .running_with(|pointer| pointer == 10)
                    .iter()
                    .map(|found| found.0.name.as_str()),
            )
        };
        assert_eq!(
            (given(&history), history.running_pointers()),
            (vec!["c", "a"], vec![10, 11, 10])
        );
        history.stream_done(CONTEXT, Stream(10), 1);
        assert_eq!(given(&history), ["c"]);
    }

    #[test]
    fn bounds_belong_to_one_launch_or_to_a_graphs_later_ones() {
        let mut history = history(&[("a", 10), ("b", 10), ("a", 10)]);
        let modules = Modules::new(&Options::default());
        for name in ["first", "second"] {
            let graph = Work::Graph([modules.intern_kernel(name, Err("".into()))].into());
            history.push(graph, false, StackId::default(), CONTEXT, Stream(10));
        }
        let given = |position| {
            Vec::from_iter(
                history
                    .given_bounds(position, |_| true)
                    .iter()
                    .map(|found| found.0.name.as_str()),
            )
        };
        assert_eq!(
            [1, 3, 4].map(given),
            [vec!["b"], vec!["second", "first"], vec!["second"]]
        );
    }

    #[test]
    fn a_wait_clears_only_what_it_waited_for() {
        let mut history = history(&[("a", 10), ("b", 11), ("a", 10), ("c", 10)]);
        assert_eq!(running(&history), ["c", "a", "b"]);
        history.stream_done(CONTEXT, Stream(10), 3);
        assert_eq!(history.busy().len(), 2);
        assert_eq!((running(&history), history.settled()), (vec!["c", "b"], 1));
        history.stream_done(CONTEXT, Stream(10), 4);
        assert_eq!(history.busy(), [(CONTEXT, Stream(11))]);
        history.stream_destroyed(Stream(11));
        assert_eq!(history.busy(), [(CONTEXT, Stream::PER_THREAD)]);
        history.context_done(CONTEXT, u64::MAX);
        assert_eq!(history.busy(), []);
        assert_eq!((running(&history), history.settled()), (vec![], 4));
        assert_eq!(history.since(3, |_| true).len(), 1);
    }
}
