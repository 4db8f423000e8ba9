//! The one answer to "has this stream passed this point?".
//!
//! All work that the program queues has a *position*, counted from zero over all streams. The
//! timeline learns what is done from the program's own waits, from events that it records now and
//! then, and by asking. It may be late, but never early.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::driver::{ContextHandle, Driver, Event, Stream, StreamId, StreamInfo};

/// A stream gets an event after so much work, so that one which is never idle is seen to move.
const MARK_EVERY: u32 = 128;
/// It gets no more while so many have not fired. They take room in its queue, and a full queue would
/// block the program.
const MAX_MARKS: usize = 8;
/// An event in a stream that waits for nothing fires before it has been asked about this often.
const PROBES: u32 = 100;
/// Dependencies between streams are pruned when there are this many.
const MAX_DEPENDENCIES: usize = 4096;
/// For so long the oldest work may stand still before it counts as waiting for the program: if some is
/// [`Waits::Likely`], if none is, and if all is [`Waits::Never`]. A GPU that is shared can leave any work waiting for seconds.
const STALLS: [Duration; 3] = [
    Duration::from_secs(5),
    Duration::from_secs(60),
    Duration::from_secs(600),
];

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

/// Lives across the call that gives a stream some work.
pub struct Queuing<'a> {
    timeline: &'a Timeline,
    stream: StreamId,
    position: u64,
    /// The most that the work before it waits for the program.
    behind: Waits,
    /// Of the stream, as an index of [`State::given`]. None if CUDA is given no work.
    kind: Option<usize>,
    mark: bool,
    waits: Waits,
    is_checked: bool,
}

impl Queuing<'_> {
    /// The position of the work.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// What its stream has passed once the work is done.
    pub fn point(&self) -> Point {
        Point {
            stream: self.stream,
            position: self.position + 1,
        }
    }

    /// Whether some earlier work may be waiting for the program, and so keep this from starting.
    pub fn may_be_held(&self) -> bool {
        self.behind >= Waits::Perhaps
    }

    /// Has an event follow the work, so that its end can be seen while the stream stays busy.
    pub fn watch(&mut self) {
        self.mark = true;
    }

    /// Notes whether the work, or a part of it, waits for the program.
    pub fn waits(&mut self, waits: Waits) {
        self.waits = self.waits.max(waits);
    }

    /// Notes that the work has checks, which may read the tables.
    pub fn checked(&mut self) {
        self.is_checked = true;
    }

    /// Whether nothing holds the work back, which CUDA has yet to be given. An event goes before it to find out,
    /// since a stream may be idle and still wait for the legacy stream.
    pub fn is_next(&self) -> bool {
        let (state, driver) = (&mut *self.timeline.state.lock(), &self.timeline.driver);
        let is_idle =
            (state.busy.get(&self.stream)).is_some_and(|busy| driver.is_idle(busy.stream));
        let event = is_idle.then(|| self.timeline.mark(state, self.stream));
        (event.flatten()).is_some_and(|event| (0..PROBES).any(|_| driver.has_fired(event)))
    }

    /// Whether this launch is known to run after all kernels with checks whose calls have returned, or
    /// that have asked the same.
    pub fn follows_checked(&self) -> bool {
        let mut state = self.timeline.state.lock();
        state.checked(self.stream, self.position);
        state.follows(self.stream, |busy| busy.checked_end)
    }
}

impl Drop for Queuing<'_> {
    #[inline]
    fn drop(&mut self) {
        let state = &mut *self.timeline.state.lock();
        if self.is_checked {
            state.checked(self.stream, self.position);
            if self.behind.max(self.waits) != Waits::Likely {
                state.unheld_end = state.unheld_end.max(self.position + 1);
            }
        }
        if let Some(kind) = self.kind {
            state.given[kind] += 1;
        }
        let end = &mut state.ends[self.waits as usize];
        *end = (self.position + 1).max(*end);
        if let Some(busy) = state.busy.get_mut(&self.stream) {
            busy.queuing.retain(|position| *position != self.position);
            if self.waits == Waits::Likely {
                busy.waiting_end = busy.waiting_end.max(self.position + 1);
            }
            busy.unmarked += 1;
            if self.mark || busy.unmarked >= MARK_EVERY {
                self.timeline.read_marks(state, self.stream);
                let busy = state.busy.get_mut(&self.stream);
                let is_crowded = busy.is_some_and(|busy| {
                    busy.unmarked = 0;
                    busy.marks.len() == MAX_MARKS
                });
                if self.mark || !is_crowded {
                    self.timeline.mark(state, self.stream);
                }
            }
        }
    }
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

    /// Gives a position to work that the caller is about to queue.
    #[inline]
    pub fn queue(&self, stream: StreamInfo) -> Queuing<'_> {
        self.queue_in(&mut self.state.lock(), stream)
    }

    /// Likewise for a step that CUDA is not told of, such as a free.
    ///
    /// The legacy stream and the others wait for each other, but only when they are given work. So an event
    /// stands in for the step, if the stream may otherwise seem to have passed it too early.
    #[inline]
    pub fn queue_unseen(&self, stream: StreamInfo) -> Queuing<'_> {
        let state = &mut *self.state.lock();
        let mut queuing = self.queue_in(state, stream);
        let others = state.given[usize::from(!stream.handle.is_legacy())];
        let own = state.busy.get_mut(&stream.id);
        let is_behind =
            own.is_some_and(|own| std::mem::replace(&mut own.follows, others) != others);
        (queuing.kind, queuing.mark) = (None, is_behind && state.busy.len() > 1);
        queuing
    }

    #[inline]
    fn queue_in(&self, state: &mut State, stream: StreamInfo) -> Queuing<'_> {
        let position = self.positions.now();
        let behind = state.waits(self.positions.settled());
        if state.busy.is_empty() {
            (self.positions.unfinished).store(position + 1, Ordering::Release);
        }
        self.positions.next.store(position + 1, Ordering::Release);
        let busy = state.busy.entry(stream.id).or_insert_with(|| Busy {
            stream,
            anonymous: stream.handle == Stream::PER_THREAD,
            first: position,
            end: position,
            checked_end: 0,
            waiting_end: 0,
            queuing: SmallVec::new(),
            marks: VecDeque::new(),
            unmarked: 0,
            follows: 0,
        });
        busy.end = position + 1;
        busy.queuing.push(position);
        Queuing {
            timeline: self,
            stream: stream.id,
            position,
            behind,
            kind: Some(stream.handle.is_legacy().into()),
            mark: false,
            waits: Waits::Never,
            is_checked: false,
        }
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

    /// Likewise for the work before one of the program's events.
    pub fn wait_for_event(&self, event: Event, wait: impl FnOnce() -> bool) {
        self.with_event(event, wait, |state, point| self.pass(state, [point]));
    }

    /// Runs `order`, which says whether the program has made `stream` wait for its `event`.
    pub fn order_after(&self, stream: StreamId, event: Event, order: impl FnOnce() -> bool) {
        self.with_event(event, order, |state, point| state.depend(stream, point));
        self.may_be_ordered();
    }

    /// Notes a call that may have put some stream behind another, without giving it work.
    pub fn may_be_ordered(&self) {
        let mut state = self.state.lock();
        state.given = state.given.map(|count| count + 1);
    }

    fn with_event(
        &self,
        event: Event,
        call: impl FnOnce() -> bool,
        then: impl FnOnce(&mut State, Point),
    ) {
        let before = self.state.lock().events.get(&event).copied();
        if let (true, Some(point)) = (call(), before) {
            let state = &mut *self.state.lock();
            // Another thread may have recorded it anew.
            if state.events.get(&event) == Some(&point) {
                then(state, point);
            }
        }
    }

    /// Runs `record`, which says whether the program has recorded its `event` in `stream`. Without a
    /// stream, the event stands for nothing that the timeline knows.
    pub fn record(&self, event: Event, stream: Option<StreamId>, record: impl FnOnce() -> bool) {
        let mut state = self.state.lock();
        state.events.remove(&event);
        let stream = stream.filter(|_| !state.shared_events.contains(&event));
        let point = stream.and_then(|stream| {
            let position = state.busy.get(&stream)?.submitted();
            Some(Point { stream, position })
        });
        drop(state);
        if let (true, Some(point)) = (record(), point) {
            self.state.lock().events.insert(event, point);
        }
        self.may_be_ordered();
    }

    /// Notes that some work may record any of the program's events anew.
    pub fn forget_events(&self) {
        self.state.lock().events.clear();
    }

    /// Notes whether `event` is one that another process may record.
    pub fn share_event(&self, event: Event, is_shared: bool) {
        let mut state = self.state.lock();
        state.events.remove(&event);
        if is_shared {
            state.shared_events.insert(event);
        } else {
            state.shared_events.remove(&event);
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

    /// Waits until `is_done`, which the work so far must bring about, however much that is. False if that
    /// work seems to wait for the program in turn.
    pub fn await_work(&self, is_done: impl FnMut() -> bool) -> bool {
        self.await_unless_stalled(STALLS, is_done)
    }

    /// [`Timeline::await_work`], with other limits for a stall.
    pub fn await_unless_stalled(
        &self,
        [short, long, longest]: [Duration; 3],
        mut is_done: impl FnMut() -> bool,
    ) -> bool {
        let end = self.positions.now();
        let (mut reached, mut since) = (0, Instant::now());
        while !is_done() {
            self.poll();
            let settled = self.positions.settled();
            if settled.min(end) > reached {
                (reached, since) = (settled.min(end), Instant::now());
            }
            let state = self.state.lock();
            let limit = match state.waits(settled) {
                // If the timeline knows of none, it is work that gpusafe does not see.
                Waits::Never if state.busy.values().any(|own| own.first < own.submitted()) => {
                    longest
                }
                Waits::Never | Waits::Unknown | Waits::Perhaps => long,
                // Each piece of work before it may take its time, with no event to show that it ends.
                Waits::Likely => {
                    let pieces = state.ends[Waits::Likely as usize] - settled;
                    long.min(short.saturating_mul(pieces.try_into().unwrap_or(u32::MAX)))
                }
            };
            drop(state);
            if since.elapsed() > limit {
                return false;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        true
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
