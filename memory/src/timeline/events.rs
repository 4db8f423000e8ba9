//! What the program's own events tell of its streams.

use super::{Point, State, Timeline};
use crate::driver::{Event, StreamId};

impl Timeline {
    /// Runs `wait`, which says whether the program has waited for the work before its `event`.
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
}
