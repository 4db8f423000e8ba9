//! The one answer to "has this stream passed this point?".
//!
//! All work that the program queues has a *position*, counted from zero over all streams. The
//! timeline learns what is done from the program's own waits, from events that it records now and
//! then, and by asking. It may be late, but never early.

mod events;
mod queuing;
mod stalls;

pub use queuing::Queuing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::driver::{ContextHandle, Driver, Event, Stream, StreamId, StreamInfo};

/// A stream gets no more events while so many have not fired. They take room in its queue, and a full queue would
/// block the program.
const MAX_MARKS: usize = 8;
/// Dependencies between streams are pruned when there are this many.
const MAX_DEPENDENCIES: usize = 4096;
/// The work of a stream that came before a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    /// The stream.
    pub stream: StreamId,
    /// The position.
    pub position: u64,
}

/// Whether some work waits for what the program does later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Waits {
    /// It is known not to.
    Never,
    /// There is no telling, and nothing suggests it.
    Unknown,
    /// Something does.
    Perhaps,
    /// It is of a kind that does.
    Likely,
}

/// The counts of a timeline, which need no lock.
#[derive(Debug, Default)]
pub struct Positions {
    next: AtomicU64,
    /// One more than the first position that may not be done, or zero if all are.
    unfinished: AtomicU64,
    progress: AtomicU64,
}

impl Positions {
    /// The position of the next work.
    #[inline]
    pub fn now(&self) -> u64 {
        self.next.load(Ordering::Acquire)
    }

    /// All work before this position is done.
    #[inline]
    pub fn settled(&self) -> u64 {
        // In this order: work is counted as unfinished before its position is given out.
        let now = self.now();
        let first = self.unfinished.load(Ordering::Acquire).checked_sub(1);
        first.map_or(now, |first| first.min(now))
    }

    /// Grows whenever some work is found to be done.
    #[inline]
    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Acquire)
    }
}

/// A stream with work that may not be done.
struct Busy {
    stream: StreamInfo,
    /// Its handle is of no use, or means another stream in each thread.
    anonymous: bool,
    /// Its work before this position is done.
    first: u64,
    /// The position after its last work.
    end: u64,
    /// Likewise for its last kernel with checks.
    checked_end: u64,
    /// Likewise for its last work that may wait for the program.
    waiting_end: u64,
    /// Positions whose calls have not returned. CUDA may not have that work yet.
    queuing: SmallVec<[u64; 2]>,
    marks: VecDeque<(u64, Event)>,
    unmarked: u32,
    /// What [`State::given`] was for the other kind of stream, at its last [unseen step](Timeline::queue_unseen).
    follows: u64,
}

impl Busy {
    /// CUDA has all its work before this position.
    fn submitted(&self) -> u64 {
        self.queuing.iter().copied().min().unwrap_or(self.end)
    }

    fn is_in(&self, context: ContextHandle) -> bool {
        self.stream.context == context || self.stream.parent == context
    }
}

#[derive(Default)]
struct State {
    busy: FxHashMap<StreamId, Busy>,
    spare_events: FxHashMap<ContextHandle, Vec<Event>>,
    /// What the program's events stand for.
    events: FxHashMap<Event, Point>,
    /// Those that another process may record.
    shared_events: FxHashSet<Event>,
    /// How often the other streams, and the legacy ones, may have been given work, an event or a wait.
    given: [u64; 2],
    /// The first stream's later work comes after the second's work before this position.
    dependencies: FxHashMap<(StreamId, StreamId), u64>,
    /// By [`Waits`], the position after the last such work.
    ends: [u64; 4],
    /// Likewise for the kernels with checks that are not [held](Timeline::are_held).
    unheld_end: u64,
}

impl State {
    /// The most that some work from the position `settled` on waits for the program.
    fn waits(&self, settled: u64) -> Waits {
        let mut kinds = [Waits::Likely, Waits::Perhaps, Waits::Unknown].into_iter();
        (kinds.find(|&kind| self.ends[kind as usize] > settled)).unwrap_or(Waits::Never)
    }

    fn has_passed(&self, point: Point) -> bool {
        (self.busy.get(&point.stream)).is_none_or(|busy| busy.first >= point.position)
    }

    fn precedes(&self, point: Point, stream: StreamId) -> bool {
        let awaited = self.dependencies.get(&(stream, point.stream));
        point.stream == stream
            || awaited.is_some_and(|&position| position >= point.position)
            || self.has_passed(point)
    }

    /// Whether `stream` comes after each stream's work before its `end`.
    fn follows(&self, stream: StreamId, end: impl Fn(&Busy) -> u64) -> bool {
        self.busy.iter().all(|(&other, busy)| {
            let point = Point {
                stream: other,
                position: end(busy),
            };
            self.precedes(point, stream)
        })
    }

    /// Notes that the work at `position` in `stream` has checks.
    fn checked(&mut self, stream: StreamId, position: u64) {
        if let Some(busy) = self.busy.get_mut(&stream) {
            busy.checked_end = busy.checked_end.max(position + 1);
        }
    }

    fn depend(&mut self, stream: StreamId, point: Point) {
        if self.dependencies.len() >= MAX_DEPENDENCIES {
            (self.dependencies).retain(|(_, other), _| self.busy.contains_key(other));
            if self.dependencies.len() >= MAX_DEPENDENCIES / 2 {
                self.dependencies.clear();
            }
        }
        let known = self.dependencies.entry((stream, point.stream)).or_default();
        *known = point.position.max(*known);
    }
}

/// The streams of a process.
pub struct Timeline {
    driver: Arc<dyn Driver>,
    positions: Arc<Positions>,
    state: Mutex<State>,
}

impl Timeline {
    /// A timeline without any work, which counts in the fresh `positions`.
    pub fn new(driver: Arc<dyn Driver>, positions: Arc<Positions>) -> Self {
        Self {
            driver,
            positions,
            state: Mutex::default(),
        }
    }

    /// Its counts.
    #[inline]
    pub fn positions(&self) -> &Arc<Positions> {
        &self.positions
    }

    /// Whether the work before `point` is known to be done.
    pub fn has_passed(&self, point: Point) -> bool {
        self.state.lock().has_passed(point)
    }

    /// Likewise, after asking the driver if it is not.
    pub fn has_passed_now(&self, point: Point) -> bool {
        self.has_passed(point) || {
            self.poll();
            self.has_passed(point)
        }
    }

    /// Whether whatever `stream` is given from now on runs after the work before `point`.
    pub fn precedes(&self, point: Point, stream: StreamId) -> bool {
        self.state.lock().precedes(point, stream)
    }

    /// Whether it runs after the work of all streams before `position`.
    pub fn all_precede(&self, position: u64, stream: StreamId) -> bool {
        (self.state.lock()).follows(stream, |busy| busy.end.min(position))
    }

    /// Whether it runs after all work that may wait for the program.
    pub fn follows_waiting(&self, stream: StreamId) -> bool {
        self.state.lock().follows(stream, |busy| busy.waiting_end)
    }

    /// Whether it runs after all work so far.
    pub fn follows_all(&self, stream: StreamId) -> bool {
        self.poll();
        self.state.lock().follows(stream, |busy| busy.end)
    }

    /// Runs `wait`, which says whether the program has waited for all that `stream` was given.
    pub fn wait_for_stream(&self, stream: StreamId, wait: impl FnOnce() -> bool) {
        let submitted = self.state.lock().busy.get(&stream).map(Busy::submitted);
        if let (true, Some(position)) = (wait(), submitted) {
            self.pass(&mut self.state.lock(), [Point { stream, position }]);
        }
    }

    /// Likewise for all streams of `context`.
    pub fn wait_for_context(&self, context: ContextHandle, wait: impl FnOnce() -> bool) {
        let submitted: SmallVec<[Point; 4]> = (self.state.lock().busy.iter())
            .filter(|(_, busy)| busy.is_in(context))
            .map(|(&stream, busy)| Point {
                stream,
                position: busy.submitted(),
            })
            .collect();
        if wait() && !submitted.is_empty() {
            self.pass(&mut self.state.lock(), submitted);
        }
    }

    /// Asks the driver what is done. Never waits.
    pub fn poll(&self) {
        let state = &mut *self.state.lock();
        for stream in state.busy.keys().copied().collect::<SmallVec<[_; 8]>>() {
            let busy = &state.busy[&stream];
            let position = busy.submitted();
            if position > busy.first && !busy.anonymous && self.driver.is_idle(busy.stream) {
                self.pass(state, [Point { stream, position }]);
            } else {
                self.read_marks(state, stream);
            }
        }
    }

    /// Whether each kernel with checks from `position` on is likely to wait for the program, or came behind such work.
    pub fn are_held(&self, position: u64) -> bool {
        self.state.lock().unheld_end <= position
    }

    /// The most that the unfinished work waits for the program.
    pub fn waits(&self) -> Waits {
        self.state.lock().waits(self.positions.settled())
    }

    /// Likewise, after asking the driver. None if there is no such work.
    pub fn unfinished(&self) -> Option<Waits> {
        self.poll();
        let state = self.state.lock();
        (!state.busy.is_empty()).then(|| state.waits(self.positions.settled()))
    }

    /// Runs `call`, by which `stream` may begin or join a capture. It must not be asked about meanwhile or
    /// afterwards, and may be destroyed in that state, so an event follows its work so far.
    pub fn may_capture<T>(&self, stream: Stream, call: impl FnOnce() -> T) -> T {
        let state = &mut *self.state.lock();
        self.mark_end(state, stream);
        call()
    }

    /// Makes the later work of `stream` wait for `point`, on the GPU. False if it cannot.
    pub fn insert_dependency(&self, point: Point, stream: StreamInfo) -> bool {
        let state = &mut *self.state.lock();
        let covers = |&&(position, _): &&(u64, Event)| position >= point.position;
        let mark = |state: &State| {
            let busy = state.busy.get(&point.stream)?;
            busy.marks.iter().find(covers).copied()
        };
        let is_named = |busy: &Busy| !busy.anonymous;
        if mark(state).is_none() && state.busy.get(&point.stream).is_some_and(is_named) {
            self.mark(state, point.stream);
        }
        let ordered = mark(state).filter(|&(_, event)| self.driver.order_after(stream, event));
        if let Some((position, _)) = ordered {
            state.depend(stream.id, Point { position, ..point });
        }
        ordered.is_some() || state.has_passed(point)
    }

    /// Notes that the program is about to destroy `stream`, whose work goes on.
    pub fn stream_ends(&self, stream: Stream) {
        let state = &mut *self.state.lock();
        if let Some(busy) = self.mark_end(state, stream) {
            busy.anonymous = true;
        }
    }

    /// Finds the busy stream of `handle`, and has an event follow its work unless one does.
    fn mark_end<'a>(&self, state: &'a mut State, handle: Stream) -> Option<&'a mut Busy> {
        let is_named = |busy: &&Busy| busy.stream.handle == handle && !busy.anonymous;
        let busy = state.busy.values().find(is_named)?;
        let (stream, position) = (busy.stream.id, busy.submitted());
        if busy.marks.back().is_none_or(|mark| mark.0 < position) {
            self.mark(state, stream);
        }
        state.busy.get_mut(&stream)
    }

    /// Forgets the streams and events of `context`, whose work is over.
    pub fn context_ended(&self, context: ContextHandle) {
        let state = &mut *self.state.lock();
        state.busy.retain(|_, busy| !busy.is_in(context));
        // Those of its shares go too. Any that live on are only lost to the timeline.
        state.spare_events.clear();
        state.events.clear();
        self.pass(state, []);
    }

    fn mark(&self, state: &mut State, stream: StreamId) -> Option<Event> {
        let busy = state.busy.get_mut(&stream)?;
        let position = busy.submitted();
        let newest = (busy.marks.len() == MAX_MARKS).then(|| busy.marks.pop_back());
        let spare = || state.spare_events.get_mut(&busy.stream.context)?.pop();
        let event = newest.flatten().map(|(_, event)| event).or_else(spare);
        let recorded = self.driver.record(busy.stream, event);
        busy.marks.extend(recorded.map(|event| (position, event)));
        recorded
    }

    fn read_marks(&self, state: &mut State, stream: StreamId) {
        let marks = state
            .busy
            .get(&stream)
            .into_iter()
            .flat_map(|busy| &busy.marks);
        let fired = marks.take_while(|(_, event)| self.driver.has_fired(*event));
        if let Some(&(position, _)) = fired.last() {
            self.pass(state, [Point { stream, position }]);
        }
    }

    fn pass(&self, state: &mut State, points: impl IntoIterator<Item = Point>) {
        for Point { stream, position } in points {
            let Some(busy) = state.busy.get_mut(&stream) else {
                continue;
            };
            busy.first = busy.first.max(position);
            let fired = busy.marks.partition_point(|mark| mark.0 <= busy.first);
            if fired > 0 {
                let spare = state.spare_events.entry(busy.stream.context).or_default();
                spare.extend(busy.marks.drain(..fired).map(|(_, event)| event));
            }
            if busy.first >= busy.end {
                state.busy.remove(&stream);
            }
        }
        let first = state.busy.values().map(|busy| busy.first).min();
        (self.positions.unfinished).store(first.map_or(0, |first| first + 1), Ordering::Release);
        self.positions.progress.fetch_add(1, Ordering::Release);
    }
}
