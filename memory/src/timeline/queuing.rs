//! How work gets its position, and what is noted of it while its call lasts.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::{Busy, MAX_MARKS, Point, State, Timeline, Waits};
use crate::driver::{Stream, StreamId, StreamInfo};

/// A stream gets an event after so much work, so that one which is never idle is seen to move.
const MARK_EVERY: u32 = 128;
/// An event in a stream that waits for nothing fires before it has been asked about this often.
const PROBES: u32 = 100;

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
}
