//! The registry's part for objects that a pool carves from others.

use std::ops::Range;

use gpusafe_plan::{Gaps, Neighbours, Resolved};
use gpusafe_stacks::StackId;
use gpusafe_uapi::device::shadow::{BIAS_BYTES, GRANULE_BYTES};

use super::{Object, Registry, Source, State};

impl Registry {
    /// Adds a pooled object, if it lies in a live one, in place of those that it overlaps.
    pub fn carve(&mut self, base: u64, size: u64, allocated: StackId) {
        let holds = |pool: &&Object| size != 0 && pool.is_live() && pool.holds(base, size);
        let Some(pool) = self.owner(base).filter(holds) else {
            return;
        };
        let (bytes, pool) = (pool.extent.clone(), pool.base);
        let mut object = Object::new(base, size, Source::Pooled, allocated);
        self.admit(&mut object);
        self.has_tagged_pools |= self.is_tagged(pool);
        self.uncarve(object.extent.clone());
        self.tables.announce_pools(self.gap_around(&object));
        self.shadows.add_pool(pool);
        self.shadows.change(pool, &object.extent);
        // It narrows the gaps around its neighbours, which graphs may have been given. A pointer to an
        // object's start is also one to the end of any that touches it.
        let is_known = |other: &Object| self.is_known_to_graphs(other);
        let is_given = |other: &Object| {
            bytes.contains(&other.base)
                && (is_known(other) || self.carved.at(other.end()).is_some_and(is_known))
        };
        let neighbours = self.carved.neighbours(&object.extent);
        self.bounds_epoch += u64::from(neighbours.into_iter().flatten().any(is_given));
        self.carved.insert(object);
    }

    /// The kernels' least gap between live objects, once `object` is one of them.
    fn gap_around(&self, object: &Object) -> u32 {
        let known = self.tables.pool_gap();
        let near = object.base.saturating_sub(known.into())..object.end() + u64::from(known);
        let gaps = (self.carved.within(&near))
            .filter(|other| other.is_live())
            .map(|other| {
                other
                    .distance(object.base)
                    .min(other.distance(object.end()))
            });
        match gaps.min() {
            // The shadow rounds bounds up where objects share a granule.
            Some(..GRANULE_BYTES) => 0,
            gap => gap.and_then(|gap| gap.try_into().ok()).unwrap_or(known),
        }
    }

    /// Ends the pooled object at `base`, and gives it as it was before.
    pub fn release(&mut self, base: u64, state: State) -> Option<Object> {
        let before = self.carved.at_mut(base).cloned();
        self.release_all(base..base.saturating_add(1), state);
        before
    }

    /// Ends the pooled objects that start in `range`.
    pub fn release_all(&mut self, range: Range<u64>, state: State) {
        self.give_up(&range, |object| {
            object.is_live() && range.contains(&object.base)
        });
        let now = self.positions.now();
        for object in self
            .carved
            .starting_in(range)
            .filter(|object| object.is_live())
        {
            (object.state, object.died) = (state, now);
        }
    }

    /// Forgets the pooled objects that overlap `range`, live or not. Its bytes may be used anew.
    pub fn uncarve(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        self.give_up(&range, |_| true);
        while let Some(old) =
            (self.carved.overlapping(&range)).and_then(|base| self.carved.remove(base))
        {
            self.former_parts.remember(old);
        }
        if self.shadows.is_read {
            self.tables.add_arrival(range);
        }
    }

    /// Adds `range` to an object. A queued kernel would take the old bounds of that for those of a part.
    pub(super) fn grow_into(&mut self, range: Range<u64>) {
        self.uncarve(range.clone());
        if !self.shadows.is_read && !range.is_empty() {
            self.settle_arrivals();
            self.tables.add_arrival(range);
            self.grown_at = self.positions.now();
        }
    }

    /// Forgets the arrivals, unless a queued kernel may need them. None may be reading the shadow.
    pub fn settle_arrivals(&mut self) {
        if self.grown_at <= self.positions.settled() {
            self.tables.settle_arrivals();
        }
    }

    /// Notes that the chosen objects in `range` are about to end or to be forgotten.
    fn give_up(&mut self, range: &Range<u64>, chosen: impl Fn(&Object) -> bool) {
        let mut shadows = std::mem::take(&mut self.shadows);
        for object in self.carved.within(range).filter(|object| chosen(object)) {
            let Some(pool) = self.owner(object.base).map(|pool| pool.base) else {
                continue;
            };
            shadows.change(pool, &object.extent);
            if object.is_live() && object.id <= self.known_to_graphs {
                // Graphs have the whole pool's bounds for bytes that are kept already.
                self.bounds_epoch += u64::from(!shadows.keeps(pool, &object.extent));
                shadows.keep(pool, &object.extent);
            }
        }
        self.shadows = shadows;
    }

    /// Notes that graphs may hold pointers to the objects so far. If they are `unfinished`,
    /// they may come to hold pointers to later ones too.
    pub fn show_to_graphs(&mut self, unfinished: bool) {
        self.known_to_graphs = if unfinished { u64::MAX } else { self.new_id() };
    }

    /// Whether a graph may hold a pointer to `object`.
    pub fn is_known_to_graphs(&self, object: &Object) -> bool {
        object.id <= self.known_to_graphs
    }

    /// Whether a pointer to `object` may be one that a graph was given for an earlier object. A
    /// graph is replayed long after a pool has taken back what the graph was given, and that is
    /// legal while the pool keeps those bytes for it.
    pub(super) fn is_kept(&self, object: &Object) -> bool {
        let near = object.base - 1..object.end() + BIAS_BYTES;
        self.owner(object.base)
            .is_some_and(|pool| self.shadows.keeps(pool.base, &near))
    }

    /// The object that a pointer argument of a graph's node is meant for.
    pub fn resolve_for_graph(&self, pointer: u64) -> Resolved {
        let unchanged = self.carved.owner(pointer).is_some_and(|object| {
            object.is_live() && object.id <= self.known_to_graphs && !self.is_kept(object)
        });
        if !unchanged {
            return self.with_growth(self.resolve_whole(pointer));
        }
        let resolved = self.resolve(pointer);
        // The gaps may hold released objects that the graph still uses.
        let keeps = |pool: &Object| self.shadows.keeps(pool.base, &pool.extent);
        match resolved.neighbours() {
            Neighbours::Pooled(gaps) if self.owner(pointer).is_some_and(keeps) => {
                let least = Gaps::both(self.tables.pool_gap());
                resolved.among(Neighbours::Pooled(gaps.min(least)))
            }
            _ => resolved,
        }
    }

    /// The pooled object that holds `address`, or else the object that does.
    pub fn innermost(&self, address: u64) -> Option<&Object> {
        self.carved.owner(address).or_else(|| self.owner(address))
    }

    /// The pooled object that an access at `address` left, if its check had these bounds. They may
    /// take in the neighbours that the pointer was good for too.
    pub fn pooled_root(&self, base: u64, size: u64, address: u64) -> Option<&Object> {
        if size == 0 {
            return self.carved.owner(base);
        }
        let is_part = self.owner(base).is_some_and(|pool| size < pool.size);
        let edge = if address < base {
            base
        } else {
            base + size - 1
        };
        let last = self.carved.within(&(base..edge + 1)).next_back();
        last.filter(|_| is_part)
            .or_else(|| self.carved.owner(base).filter(|own| own.size == size))
    }
}
