//! Folds repeated Xids into one event with a count, so that a storm takes bounded room.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpusafe_control::{Actor, Event};
use gpusafe_report::Keyword;
use gpusafe_report::xid::{Pci, Xid};

use super::attribution::Attribution;
use super::{Place, Sighting};
use crate::metrics::{Metrics, Series};
use crate::store::Store;
use crate::{clock, logging};

/// A repeat joins an event that last happened this recently, and first happened within the span.
const GAP_MS: u64 = 10_000;
const SPAN_MS: u64 = 600_000;
/// Past this many new events in one gap, repeats are told apart by user and not by process.
const EVENTS_PER_GAP: u32 = 1000;
/// Different messages of one process get events of their own, up to this many. The last takes the rest.
const VARIANTS: u8 = 8;
/// Past this many, folds are stored at once, or if that fails, told apart by GPU and number alone.
const MAX_FOLDS: usize = 4096;
/// Far more than the kernel holds. What a longer backlog has beyond these may be stored twice.
const MAX_PLACES: usize = 1 << 20;
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The driver often logs a kernel's exception with no process, and names it as it stops the channel.
const KERNEL_EXCEPTION: u32 = 13;
const CHANNEL_STOPPED: u32 = 43;
const STOP_DELAY_MS: u64 = 1000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    pci: Pci,
    xid: u32,
    culprit: Culprit,
    variant: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Culprit {
    Process(Option<u32>),
    User(Option<u32>),
    Anyone,
}

impl Key {
    fn new(xid: &Xid, culprit: Culprit) -> Self {
        let (pci, xid) = (xid.pci, xid.xid);
        Self {
            pci,
            xid,
            culprit,
            variant: 0,
        }
    }
}

/// An event, and how much of its count has reached the store, the counters and the log.
struct Fold {
    /// `None` if no repeat may join it.
    key: Option<Key>,
    event: Event,
    /// Unlike that of the event, it is not cut short.
    message: String,
    series: [Series; 2],
    saved: u64,
    counted: u64,
    logged: u64,
    logged_at: Instant,
    /// Of its Xids, while the store may already hold some of them.
    places: Vec<Place>,
}

impl Fold {
    fn takes_repeat_at(&self, time_ms: u64) -> bool {
        let is_overflow = self.key.is_some_and(|key| key.culprit == Culprit::Anyone);
        is_overflow && self.saved == 0
            || time_ms.abs_diff(self.event.last_time_ms) <= GAP_MS
                && time_ms.abs_diff(self.event.time_ms) <= SPAN_MS
    }
}

/// The events that may yet be repeated, or are not yet stored.
#[derive(Default)]
pub struct Folds {
    folds: Vec<Fold>,
    latest: HashMap<Key, usize>,
    /// When the current gap began, and the new events in it.
    gap: (u64, u32),
    /// How many more places may be noted, until the stored cursor is known.
    places_left: Option<usize>,
    /// Whether an earlier daemon has stored the Xid at a place, if its cursor was read late.
    was_stored: Option<Box<dyn Fn(Place) -> bool + Send>>,
    pub store_is_down: bool,
}

impl Folds {
    /// Only a log with thousands of GPUs or Xid numbers gets this far. It then has to wait.
    pub fn is_full(&self) -> bool {
        self.folds.len() >= 2 * MAX_FOLDS
    }

    pub fn must_be_saved(&self) -> bool {
        self.is_crowded() && !self.store_is_down
    }

    fn is_crowded(&self) -> bool {
        self.folds.len() >= MAX_FOLDS
    }

    /// Prepares for [`Folds::take_out`].
    pub fn note_places(&mut self) {
        self.places_left = Some(MAX_PLACES);
    }

    pub fn notes_places(&self) -> bool {
        self.places_left.is_some()
    }

    /// Forgets the Xids that an earlier daemon has stored, and ignores those yet to be read.
    pub fn take_out(&mut self, was_stored: impl Fn(Place) -> bool + Send + 'static) {
        self.folds.retain_mut(|fold| {
            let places = std::mem::take(&mut fold.places).into_iter();
            let old = places.filter(|place| was_stored(*place)).count() as u64;
            for count in [&mut fold.event.count, &mut fold.counted, &mut fold.logged] {
                *count = count.saturating_sub(old);
            }
            fold.event.count > 0
        });
        self.index();
        self.places_left = None;
        self.was_stored = Some(Box::new(was_stored));
    }

    pub fn add(&mut self, sighting: &Sighting, attribution: &mut Attribution) {
        let known = self.was_stored.as_ref().zip(sighting.place);
        if known.is_some_and(|(was_stored, place)| was_stored(place)) {
            return;
        }
        let time_ms = sighting.when.wall_ms;
        let index = self.fold_in(sighting, time_ms, attribution);
        if let (Some(left @ 1..), Some(place)) = (&mut self.places_left, sighting.place) {
            *left -= 1;
            self.folds[index].places.push(place);
        }
        if sighting.xid.xid == CHANNEL_STOPPED && sighting.xid.pid.is_some() {
            let actor = self.folds[index].event.actor.clone();
            self.attribute_exception(&sighting.xid, actor, time_ms);
        }
    }

    /// Returns the index of the fold that took it.
    fn fold_in(
        &mut self,
        sighting: &Sighting,
        time_ms: u64,
        attribution: &mut Attribution,
    ) -> usize {
        let xid = &sighting.xid;
        let mut key = self.key_of_process(xid, time_ms);
        if let Some(index) = self.repeat(key, time_ms) {
            return index;
        }
        let overflows = self.is_crowded() && self.store_is_down;
        let mut actor = match overflows {
            true => Actor::default(),
            false => attribution.actor(sighting),
        };
        if overflows || !self.may_start_event(time_ms) {
            let culprit = if overflows {
                Culprit::Anyone
            } else {
                Culprit::User(actor.uid)
            };
            key = Key::new(xid, culprit);
            if let Some(index) = self.repeat(key, time_ms) {
                return index;
            }
            actor = Actor {
                uid: actor.uid,
                ..Actor::default()
            };
        }
        let event = attribution.event(sighting, actor);
        let of_gpu = Series::XidsOfGpu {
            gpu: event.gpu.clone().unwrap_or_default(),
            pci: xid.pci.to_string(),
            xid: xid.xid,
        };
        let index = self.folds.len();
        self.latest.insert(key, index);
        self.folds.push(Fold {
            key: Some(key),
            event,
            message: xid.message.clone(),
            series: [Series::Xids(xid.meaning().blame.word()), of_gpu],
            saved: 0,
            counted: 0,
            logged: 0,
            logged_at: Instant::now(),
            places: Vec::new(),
        });
        index
    }

    fn key_of_process(&self, xid: &Xid, time_ms: u64) -> Key {
        let mut key = Key::new(xid, Culprit::Process(xid.pid));
        let is_taken = |key: &Key| {
            let fold = self.latest.get(key).map(|index| &self.folds[*index]);
            fold.is_some_and(|fold| fold.takes_repeat_at(time_ms) && fold.message != xid.message)
        };
        // One exception of a kernel is logged in several lines for each multiprocessor.
        while xid.xid != KERNEL_EXCEPTION && key.variant + 1 < VARIANTS && is_taken(&key) {
            key.variant += 1;
        }
        key
    }

    fn repeat(&mut self, key: Key, time_ms: u64) -> Option<usize> {
        let index = *self.latest.get(&key)?;
        let fold = &mut self.folds[index];
        fold.takes_repeat_at(time_ms).then(|| {
            fold.event.count += 1;
            fold.event.last_time_ms = fold.event.last_time_ms.max(time_ms);
            index
        })
    }

    fn may_start_event(&mut self, time_ms: u64) -> bool {
        if time_ms > self.gap.0 + GAP_MS || time_ms + SPAN_MS < self.gap.0 {
            self.gap = (time_ms, 0);
        }
        self.gap.1 = self.gap.1.saturating_add(1);
        self.gap.1 <= EVENTS_PER_GAP
    }

    /// Gives the nameless exception just before `stop` to the process that was stopped.
    fn attribute_exception(&mut self, stop: &Xid, actor: Actor, time_ms: u64) {
        let nameless = Key {
            xid: KERNEL_EXCEPTION,
            ..Key::new(stop, Culprit::Process(None))
        };
        let Some(index) = self.latest.remove(&nameless) else {
            return;
        };
        let fold = &mut self.folds[index];
        fold.key = None;
        if fold.saved == 0 && time_ms.abs_diff(fold.event.time_ms) <= STOP_DELAY_MS {
            fold.event.actor = actor;
        }
    }

    /// Stores what has changed, together with the `cursor` that it was read up to.
    pub fn save(&mut self, store: &Store, cursor: &str) -> Result<()> {
        let changed = self.folds.iter_mut().filter(|it| it.saved < it.event.count);
        let changed: Vec<_> = changed.collect();
        let ids: Vec<u64> = store.write(|batch| {
            batch.set_xid_cursor(cursor)?;
            changed.iter().map(|fold| batch.save(&fold.event)).collect()
        })?;
        for (fold, id) in changed.into_iter().zip(ids) {
            (fold.event.id, fold.saved) = (id, fold.event.count);
        }
        Ok(())
    }

    /// Adds new Xids to the counters, stored or not, and returns their number.
    pub fn count(&mut self, metrics: &Metrics) -> u64 {
        let mut total = 0;
        for fold in self
            .folds
            .iter_mut()
            .filter(|it| it.counted < it.event.count)
        {
            let new = fold.event.count - fold.counted;
            for series in &fold.series {
                metrics.add(series.clone(), new);
            }
            fold.counted += new;
            total += new;
        }
        total
    }

    /// Logs new events at once and their repeats now and then, and forgets those that are over.
    ///
    /// Until the log `is_read` to its end, even an old event may have repeats to come.
    pub fn log_and_close(&mut self, is_read: bool) {
        let (now_ms, crowded) = (clock::wall_ms(), self.is_crowded());
        // From here on lines are new, even where a file is written over.
        self.was_stored.take_if(|_| is_read);
        let before = self.folds.len();
        self.folds.retain_mut(|fold| {
            let count = fold.event.count;
            let lapsed = is_read && !fold.takes_repeat_at(now_ms);
            let over = fold.saved == count && (crowded || lapsed);
            let due = over || fold.logged == 0 || fold.logged_at.elapsed() >= LOG_INTERVAL;
            if due && fold.logged < count {
                logging::event(&fold.event, fold.logged > 0);
                (fold.logged, fold.logged_at) = (count, Instant::now());
            }
            !over
        });
        if self.folds.len() < before {
            self.index();
        }
    }

    fn index(&mut self) {
        let keys = self.folds.iter().enumerate();
        self.latest = keys
            .filter_map(|(at, fold)| Some((fold.key?, at)))
            .collect();
    }
}

#[cfg(test)]
mod tests {
    use gpusafe_control::Source;

    use super::*;

    /// Above the largest pid.
    const GONE: u32 = 5_000_000;

    /// The pid and count of each event, for Xids given by number, pid and time.
    fn fold(xids: impl IntoIterator<Item = (u32, Option<u32>, u64)>) -> Vec<(Option<u32>, u64)> {
        let (mut folds, mut attribution) = (Folds::default(), Attribution::default());
        for (number, pid, boot_ms) in xids {
            let xid = Xid::from_driver("0000:3b:00".parse().unwrap(), number, "");
            let (xid, source) = (Xid { pid, ..xid }, Source::KernelLog);
            folds.add(&Sighting::of(xid, source, boot_ms), &mut attribution);
        }
        let events = folds.folds.iter().map(|fold| &fold.event);
        events.map(|event| (event.actor.pid, event.count)).collect()
    }

    #[test]
    fn repeats_fold_until_a_pause_or_the_end_of_the_span() {
        let (a, b) = (Some(GONE), Some(GONE + 1));
        let xids = [(31, a, 0), (31, b, 1), (31, a, 9000), (31, a, 30_000)];
        assert_eq!(fold(xids), [(a, 2), (b, 1), (a, 1)]);
        let steady = (0..1000).map(|second| (79, None, second * 1000));
        assert_eq!(fold(steady), [(None, 601), (None, 399)]);
    }

    #[test]
    fn a_storm_of_different_processes_keeps_its_count() {
        let events = fold((0..5000).map(|index| (31, Some(GONE + index), 0)));
        assert_eq!((events.len(), events[1000]), (1001, (None, 4000)));
    }

    #[test]
    fn with_the_store_down_every_xid_is_still_taken_in_bounded_room() {
        let (mut folds, mut attribution) = (Folds::default(), Attribution::default());
        folds.store_is_down = true;
        for (minute, number) in (0..20_000).map(|_| 31).chain([79]).enumerate() {
            let xid = Xid::from_driver("0000:3b:00".parse().unwrap(), number, "");
            let sighting = Sighting::of(xid, Source::KernelLog, minute as u64 * 60_000);
            folds.add(&sighting, &mut attribution);
        }
        assert_eq!((folds.folds.len(), folds.is_full()), (MAX_FOLDS + 2, false));
        assert_eq!(folds.count(&Metrics::new()), 20_001);
    }

    #[test]
    fn a_nameless_exception_goes_to_the_process_that_was_stopped() {
        let (a, b) = (Some(GONE), Some(GONE + 1));
        let xids = [
            (13, None, 0),
            (13, None, 0),
            (43, a, 5),
            (13, None, 9),
            (43, b, 5000),
        ];
        assert_eq!(fold(xids), [(a, 2), (a, 1), (None, 1), (b, 1)]);
    }
}
