//! Which pools have shadow memory, where it lies, and what must be painted again.

use std::collections::BTreeSet;
use std::ops::Range;

use gpusafe_uapi::device::Entry;
use gpusafe_uapi::device::canvas::{Canvas, Reach};
use gpusafe_uapi::device::shadow::{BIAS_BYTES, GRANULE_BYTES, Stroke, UNIT_BYTES};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::{Object, Registry};

#[derive(Default)]
struct Pool {
    /// Its part of the shadow memory.
    place: Option<Range<u64>>,
    /// Where that no longer tells the truth.
    stale: RangeSet<u64>,
    /// See [`Registry::is_kept`].
    kept: RangeSet<u64>,
}

/// The live objects that have had pooled ones in them.
#[derive(Default)]
pub struct Shadows {
    /// By base, as are the sets below.
    pools: FxHashMap<u64, Pool>,
    /// Those that have no place yet.
    waiting: BTreeSet<u64>,
    stale: BTreeSet<u64>,
    taken: RangeSet<u64>,
    /// Launches that read the shadow may be queued or running.
    pub is_read: bool,
}

impl Shadows {
    pub(super) fn add_pool(&mut self, base: u64) {
        self.pools.entry(base).or_insert_with(|| {
            self.waiting.insert(base);
            Pool::default()
        });
    }

    pub(super) fn remove_pool(&mut self, base: u64) {
        if self.pools.contains_key(&base) {
            self.displace(base);
            self.pools.remove(&base);
            self.waiting.remove(&base);
        }
    }

    /// Makes the pool at `base`, if there is one, wait for a new place.
    pub(super) fn displace(&mut self, base: u64) {
        let Some(pool) = self.pools.get_mut(&base) else {
            return;
        };
        if let Some(place) = pool.place.take() {
            self.taken.remove(place);
        }
        pool.stale.clear();
        self.stale.remove(&base);
        self.waiting.insert(base);
    }

    pub(super) fn change(&mut self, base: u64, range: &Range<u64>) {
        if let Some(pool) = self
            .pools
            .get_mut(&base)
            .filter(|pool| pool.place.is_some())
        {
            pool.stale.insert(range.clone());
            self.stale.insert(base);
        }
    }

    pub(super) fn keep(&mut self, base: u64, range: &Range<u64>) {
        if let Some(pool) = self.pools.get_mut(&base) {
            pool.kept.insert(range.clone());
            self.change(base, &(range.start - BIAS_BYTES..range.end + 1));
        }
    }

    pub(super) fn keeps(&self, base: u64, range: &Range<u64>) -> bool {
        (self.pools.get(&base)).is_some_and(|pool| pool.kept.overlaps(range))
    }

    /// Whether there is anything to paint.
    pub fn is_stale(&self) -> bool {
        !self.stale.is_empty()
    }
}

/// `range`, out to the edges of its granules.
fn rounded(range: &Range<u64>) -> Range<u64> {
    range.start - range.start % GRANULE_BYTES..range.end.next_multiple_of(GRANULE_BYTES)
}

/// The bytes of shadow that `pool` needs, if it can have any. A tagged object has no entry of its
/// own, and those of tensors and nodes are rewritten in ways that would lose the shadow's place.
pub(super) fn shadow_bytes(objects: &Registry, pool: &Object) -> Option<u64> {
    let Range { start, end } = rounded(&(pool.base..pool.end()));
    let fits = pool.size >> Entry::SHADOW_SHIFT == 0;
    (fits && !pool.source.is_tensor() && !pool.is_node() && !objects.is_tagged(pool.base))
        .then(|| ((end - start) / GRANULE_BYTES).next_multiple_of(UNIT_BYTES))
}

impl Registry {
    /// Enough shadow memory for all pools, if some wait for theirs.
    pub fn shadow_demand(&self) -> Option<u64> {
        let Shadows { waiting, taken, .. } = &self.shadows;
        let wanted = (waiting.iter()).filter_map(|&base| shadow_bytes(self, self.at(base)?));
        let used = taken.last().map_or(UNIT_BYTES, |last| last.end);
        (!waiting.is_empty()).then(|| used + wanted.sum::<u64>())
    }

    /// Gives the waiting pools places in `capacity` bytes, and tells kernels. No kernel may be
    /// reading the shadow, nor read it before it is painted. False if some pool did not fit.
    pub fn place_shadows(&mut self, capacity: u64) -> bool {
        let mut all_fit = true;
        for base in std::mem::take(&mut self.shadows.waiting) {
            let sized = |pool: &Object| Some((pool.size, shadow_bytes(self, pool)?));
            let Some((size, bytes)) = self.at(base).and_then(sized) else {
                continue;
            };
            let all = UNIT_BYTES..capacity.max(UNIT_BYTES);
            let room = (self.shadows.taken.gaps(&all)).find(|gap| gap.end - gap.start >= bytes);
            let (Some(room), Some(pool)) = (room, self.shadows.pools.get_mut(&base)) else {
                all_fit = false;
                continue;
            };
            let place = room.start..room.start + bytes;
            pool.place = Some(place.clone());
            self.shadows.taken.insert(place);
            self.shadows.change(base, &(base..base + size));
            let placed = self.owns(base);
            self.tables
                .set_parts(Entry { base, size }, room.start, placed);
        }
        all_fit
    }

    /// Takes the shadow from all pools, since its memory is gone.
    pub fn lose_shadows(&mut self) {
        for base in self.shadows.pools.keys().copied().collect::<Vec<_>>() {
            self.shadows.displace(base);
        }
        self.shadows.is_read = false;
        self.tables.set_shadow(0, 0);
        self.tables.pause_shadow(false);
        self.tables.settle_arrivals();
    }

    /// The strokes that bring the shadow up to date. The caller must have them painted.
    pub fn take_strokes(&mut self) -> Vec<Stroke> {
        let mut strokes = Vec::new();
        for base in std::mem::take(&mut self.shadows.stale) {
            let end = self.at(base).map_or(base, Object::end);
            let Some(Pool {
                place: Some(place),
                stale,
                ..
            }) = self.shadows.pools.get_mut(&base)
            else {
                continue;
            };
            let (offset, stale) = (place.start, std::mem::take(stale));
            let inside = (stale.iter()).map(|range| range.start.max(base)..range.end.min(end));
            let ranges: RangeSet<u64> = inside
                .filter(|range| !range.is_empty())
                .map(|range| self.with_whole_objects(&range, &(base..end)))
                .collect();
            for range in ranges {
                let objects = (self.carved.within(&range))
                    .filter(|object| object.base >= base && object.end() <= end)
                    .filter_map(|object| Some((object.extent.clone(), self.reach(object)?)));
                Canvas { base, offset }.draw(range.clone(), objects, &mut strokes);
            }
        }
        strokes
    }

    /// The granules of `range` in `pool`, and of the objects in them.
    fn with_whole_objects(&self, range: &Range<u64>, pool: &Range<u64>) -> Range<u64> {
        let range = rounded(range);
        let objects = || self.carved.within(&range);
        let start = objects().next().map_or(range.start, |first| first.base);
        let end = objects().next_back().map_or(range.end, Object::end);
        rounded(&(start.min(range.start).max(pool.start)..end.max(range.end).min(pool.end)))
    }

    fn reach(&self, object: &Object) -> Option<Reach> {
        match (object.is_live(), self.is_kept(object)) {
            (true, false) => Some(Reach::Object),
            (true, true) => Some(Reach::Pool),
            (false, false) => Some(Reach::Nothing),
            (false, true) => None,
        }
    }
}
