//! Finds the object that an address belongs to, and keeps the kernels' tables in step.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::discriminant;
use std::ops::Range;
use std::sync::Arc;

use gpusafe_plan::{Gaps, Neighbours, Resolved};
use gpusafe_report::MemoryStats;
use gpusafe_uapi::address::{WINDOW_BYTES, class_of, slot_bytes};
use gpusafe_uapi::device::{Entry, NULL_BYTES};
use rustc_hash::{FxHashMap, FxHashSet};

use super::graphed::Cluster;
use super::shadows::{Shadows, shadow_bytes};
use super::snapshots::Changes;
use super::windows::Window;
use super::{Extents, INDEX_REACH, Object, Source, State, TableWriter};
use crate::timeline::Positions;

/// Records in slots that are no longer mapped, which reports can still name. A use of an older one
/// is caught all the same.
pub(super) const PLACED_HISTORY: usize = 1 << 18;

/// What has a slot.
pub(super) enum Slot {
    Object(Object),
    Window(Box<Window>),
}

/// The last objects whose addresses went to others.
#[derive(Default)]
pub(super) struct Former(VecDeque<Object>);

impl Former {
    /// More than the launches that CUDA queues are likely to have been given.
    const CAPACITY: usize = 1 << 13;

    #[inline]
    pub fn remember(&mut self, object: Object) {
        if self.0.len() == Self::CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back(object);
    }

    /// The latest first.
    fn iter(&self) -> impl Iterator<Item = &Object> {
        self.0.iter().rev()
    }
}

/// All objects.
pub struct Registry {
    /// What kernels read.
    pub tables: TableWriter,
    pub(super) positions: Arc<Positions>,
    owned_classes: u64,
    /// Live and freed, by the slot's first address.
    pub(super) slots: FxHashMap<u64, Slot>,
    /// The first addresses of those that are still mapped.
    mapped: BTreeSet<u64>,
    /// Each slot that is no longer mapped, with the id and the number of records of what had it.
    unmapped: VecDeque<(u64, u64, usize)>,
    unmapped_records: usize,
    /// An address in each window whose list has freed objects.
    pub(super) unpruned: Vec<u64>,
    /// The bases of the objects with a slot whose entry allows more than a new launch may use.
    pub(super) outdated: FxHashSet<u64>,
    pub(super) changes: Changes,
    /// A freed one stays while its addresses are held back.
    pub(super) foreign: Extents,
    /// By base.
    pub(super) clusters: BTreeMap<u64, Cluster>,
    /// By cluster, the position of its last free, or of the end of its last graph.
    pub(super) freed_nodes: FxHashMap<u64, u64>,
    pub(super) former: Former,
    /// Each lies inside a live object of the other kinds.
    pub(super) carved: Extents,
    pub(super) former_parts: Former,
    /// The position at which a range last grew while no kernel read the shadow.
    pub(super) grown_at: u64,
    /// Some pool has lain in a window, so the gaps around its objects need not be vacant.
    pub has_tagged_pools: bool,
    /// The pools' shadow memory.
    pub shadows: Shadows,
    /// The last id of an object that a graph may have been given.
    pub(super) known_to_graphs: u64,
    last_id: u64,
    pub(super) bounds_epoch: u64,
    live_bytes: u64,
    placed_bytes: u64,
    /// For the summary.
    pub stats: MemoryStats,
    /// Some foreign object did not fit in the kernels' table.
    pub overflowed: bool,
}

impl Registry {
    /// A registry without objects. gpusafe has the regions of `owned_classes` to itself.
    pub fn new(tables: TableWriter, owned_classes: u64, positions: Arc<Positions>) -> Self {
        Self {
            tables,
            positions,
            owned_classes,
            slots: FxHashMap::default(),
            mapped: BTreeSet::new(),
            unmapped: VecDeque::new(),
            unmapped_records: 0,
            unpruned: Vec::new(),
            outdated: FxHashSet::default(),
            changes: Changes::default(),
            foreign: Extents::default(),
            former: Former::default(),
            carved: Extents::default(),
            former_parts: Former::default(),
            grown_at: 0,
            has_tagged_pools: false,
            clusters: BTreeMap::new(),
            freed_nodes: FxHashMap::default(),
            shadows: Shadows::default(),
            known_to_graphs: 0,
            last_id: 0,
            bounds_epoch: 0,
            live_bytes: 0,
            placed_bytes: 0,
            stats: MemoryStats::default(),
            overflowed: false,
        }
    }

    /// The slot of `address`, if it lies in a region of gpusafe's.
    #[inline]
    pub(super) fn slot(&self, address: u64) -> Option<u64> {
        let class = class_of(address).filter(|class| self.owned_classes >> class & 1 == 1)?;
        Some(address & !(slot_bytes(class) - 1))
    }

    /// Whether only gpusafe can have put anything at `address`.
    pub fn owns(&self, address: u64) -> bool {
        self.slot(address).is_some()
    }

    /// Grows whenever bounds that a graph was given may have stopped being true.
    pub fn bounds_epoch(&self) -> u64 {
        self.bounds_epoch
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Numbers and counts a new object.
    #[inline]
    pub(super) fn admit(&mut self, object: &mut Object) {
        (object.id, object.born) = (self.new_id(), self.positions.now());
        self.note_birth(object.born);
        if object.source.is_allocation() {
            self.live_bytes += object.size;
            self.placed_bytes += if object.placed { object.size } else { 0 };
            self.stats.allocations += 1;
            self.stats.bytes = self.stats.bytes.saturating_add(object.size);
            self.stats.largest = self.stats.largest.max(object.size);
            self.stats.peak_bytes = self.stats.peak_bytes.max(self.live_bytes);
        }
    }

    /// Notes how much GPU memory gpusafe holds for the objects that it placed.
    pub(crate) fn note_held(&mut self, bytes: u64) {
        let overhead = bytes.saturating_sub(self.placed_bytes);
        self.stats.peak_overhead = self.stats.peak_overhead.max(overhead);
    }

    /// Gives the slot at `start` to `holder`, and returns what had it.
    pub(super) fn occupy(&mut self, start: u64, holder: Slot) -> Option<Slot> {
        self.mapped.insert(start);
        self.slots.insert(start, holder)
    }

    /// Runs `change`, whose steps in the table of foreign objects kernels see as one. They may be
    /// waiting for its end, so it must not block.
    pub fn at_once(&mut self, change: impl FnOnce(&mut Self)) {
        self.tables.begin_change();
        change(self);
        self.tables.end_change();
    }

    /// Adds a live object that is not tagged, in place of whatever had its addresses.
    pub fn insert(&mut self, mut object: Object) {
        self.admit(&mut object);
        let (base, size) = (object.base, object.size);
        if let Some(slot) = self.slot(base).filter(|_| object.placed) {
            self.tables.set_entry(base, Entry { base, size });
            self.occupy(slot, Slot::Object(object));
            return;
        }
        self.forget_range(object.extent.clone());
        if !object.is_node() {
            self.drop_clusters(&object.extent);
            self.overflowed |= !self.tables.set_foreign(base, size);
        }
        self.foreign.insert(object);
    }

    /// Puts an object in the slot of one that was freed at `position`, and is still mapped.
    pub(crate) fn succeed(&mut self, mut object: Object, position: u64) {
        self.admit(&mut object);
        let (mut base, mut end) = (object.base, object.end());
        if position > self.positions.settled() {
            let old = self.tables.slot(base);
            (base, end) = (base.min(old.base), end.max(old.base + old.size));
            if (base, end) != (object.base, object.end()) {
                self.outdate(object.base);
            }
        }
        let entry = Entry {
            base,
            size: end - base,
        };
        if self.tables.slot(base) != entry {
            self.tables.set_entry(base, entry);
        }
        if let Some(slot) = self.slot(base)
            && let Some(Slot::Object(old)) = self.occupy(slot, Slot::Object(object))
        {
            self.former.remember(old);
        }
    }

    /// Adds a foreign object, or changes the size of the live one at its base.
    pub fn resize(&mut self, object: Object) {
        let Some(old) = self.at(object.base).filter(|old| {
            old.is_live() && discriminant(&old.source) == discriminant(&object.source)
        }) else {
            return self.insert(object);
        };
        let object = Object {
            id: old.id,
            born: old.born,
            allocated: old.allocated,
            ..object
        };
        let grown = old.extent.end..object.extent.end.max(old.extent.end);
        self.forget_range(grown.clone());
        self.grow_into(grown);
        self.drop_clusters(&object.extent);
        self.shadows.displace(object.base);
        self.tables.set_foreign(object.base, object.size);
        self.foreign.insert(object);
        self.bounds_epoch += 1;
    }

    /// Ends an object's life for launches and calls from now on. Kernels that were launched
    /// earlier may still use it, until [`Registry::withdraw`] or [`Registry::settle`].
    pub fn end(&mut self, base: u64, state: State) {
        let mut slot = self.slot(base).map(|slot| self.slots.get_mut(&slot));
        let object = match &mut slot {
            Some(Some(Slot::Object(object))) => Some(object),
            Some(Some(Slot::Window(window))) => window.records.at_mut(base),
            Some(None) => None,
            None => self.foreign.at_mut(base),
        };
        let Some(object) = object.filter(|object| object.is_live()) else {
            return;
        };
        (object.state, object.died) = (state, self.positions.now());
        // A graph can have been given only the address of an older placed object.
        self.bounds_epoch += u64::from(!object.placed || object.id <= self.known_to_graphs);
        if object.source.is_allocation() {
            self.live_bytes -= object.size;
            self.placed_bytes -= if object.placed { object.size } else { 0 };
            self.stats.frees += 1;
        }
        let (extent, is_node) = (object.extent.clone(), object.is_node());
        self.carved.clear(&extent);
        self.shadows.remove_pool(base);
        if let Some(Some(Slot::Window(window))) = slot {
            if window.ended(&mut self.tables, extent, &self.positions) {
                self.unpruned.push(base);
            }
        } else if is_node {
            self.prune_cluster(&(base..base + 1));
        } else {
            self.update(base);
        }
    }

    /// Tells running kernels too that the object at `base` is gone, unless it is tagged.
    pub fn withdraw(&mut self, base: u64) {
        let Some(object) = self.at(base).filter(|_| !self.is_tagged(base)) else {
            return;
        };
        let (size, id) = (object.size | Entry::DEAD, object.id);
        if self.owns(base) {
            self.tables.set_entry(base, Entry { base, size });
            self.update(base);
            self.remember(base, id, 1);
        } else if !object.is_node() {
            self.tables.set_foreign(base, size);
        }
    }

    /// Keeps the `records` in the slot of `address`, which is no longer mapped, for a while.
    pub(super) fn remember(&mut self, address: u64, id: u64, records: usize) {
        let Some(slot) = self.slot(address) else {
            return;
        };
        self.mapped.remove(&slot);
        self.unmapped.push_back((slot, id, records));
        self.unmapped_records += records;
        while self.unmapped_records > PLACED_HISTORY
            && let Some((slot, id, records)) = self.unmapped.pop_front()
        {
            self.unmapped_records -= records;
            let present = self.slots.get(&slot).map(|slot| match slot {
                Slot::Object(object) => object.id,
                Slot::Window(window) => window.id,
            });
            if present == Some(id) {
                self.slots.remove(&slot);
            }
        }
    }

    /// Drops a foreign object, whose addresses CUDA may now give to anything.
    pub fn forget(&mut self, base: u64) {
        self.end(base, State::Freed(Default::default()));
        let Some(object) = self.foreign.remove(base) else {
            return;
        };
        if !object.is_node() {
            self.tables.remove_foreign(base);
        }
        self.former.remember(object);
    }

    /// Drops the freed foreign objects from `source`.
    pub fn forget_freed(&mut self, source: &Source) {
        let freed = self
            .foreign
            .iter()
            .filter(|object| object.source == *source && !object.is_live());
        for base in freed.map(|object| object.base).collect::<Vec<_>>() {
            self.forget(base);
        }
    }

    /// Drops the foreign objects that overlap `range`.
    pub fn forget_range(&mut self, range: Range<u64>) {
        while let Some(base) = self.foreign.overlapping(&range) {
            self.forget(base);
        }
    }

    /// The object, live or freed, that starts at `base`.
    pub fn at(&self, base: u64) -> Option<&Object> {
        match self.slot(base).and_then(|slot| self.slots.get(&slot)) {
            Some(Slot::Window(window)) => window.records.at(base),
            _ => self.owner(base).filter(|object| object.base == base),
        }
    }

    /// The object, live or freed, whose slot or extent holds `address`.
    #[inline]
    pub fn owner(&self, address: u64) -> Option<&Object> {
        let Some(slot) = self.slot(address) else {
            return self.foreign.owner(address);
        };
        match self.slots.get(&slot)? {
            Slot::Object(object) => Some(object),
            Slot::Window(window) => window.owner(address),
        }
    }

    /// The last object that held `address` before that went to another, or back to CUDA.
    pub fn former_owner(&self, address: u64) -> Option<&Object> {
        (self.former.iter()).find(|object| object.extent.contains(&address))
    }

    /// The object that a launch at `position` was given the bounds of, by their `base` and `size`. A
    /// size of zero stands for a freed object that held `base`.
    pub fn given_at(&self, position: u64, base: u64, size: u64) -> Option<&Object> {
        let present = self
            .carved
            .owner(base)
            .into_iter()
            .chain(self.at(base))
            .chain(self.owner(base));
        let all = present
            .chain(self.former_parts.iter())
            .chain(self.former.iter());
        let fits = |object: &&Object| match size {
            0 => !object.is_live() && object.extent.contains(&base),
            _ => (object.base, object.size) == (base, size),
        };
        (all.filter(|object| object.born <= position).filter(fits)).max_by_key(|object| object.id)
    }

    /// The innermost object that held `address` for a launch at `position`.
    pub fn holder_at(&self, position: u64, address: u64) -> Option<&Object> {
        let present = self
            .carved
            .owner(address)
            .into_iter()
            .chain(self.owner(address));
        let all = present
            .chain(self.former_parts.iter())
            .chain(self.former.iter());
        all.filter(|object| object.born <= position && object.holds(address, 1))
            .max_by_key(|object| object.id)
    }

    /// The object that a stray access somewhere in `known` bytes at `address` most likely meant.
    /// Takes a walk over all.
    pub fn suspect(&self, address: u64, known: u64) -> Option<&Object> {
        let touched = |object: &&Object| {
            object.extent.start < address.saturating_add(known) && address < object.extent.end
        };
        self.owner(address)
            .or_else(|| self.former.iter().find(touched))
            .or_else(|| {
                let nearest = self.live().min_by_key(|object| object.distance(address));
                nearest.filter(|object| object.distance(address) <= INDEX_REACH)
            })
    }

    /// The object that a pointer argument is meant for.
    #[inline]
    pub fn resolve(&self, pointer: u64) -> Resolved {
        let pool = || (self.owner(pointer)).map_or(0..0, |pool| pool.base..pool.end());
        match self.carved.resolve(pointer, pool) {
            Resolved::Unknown => self.resolve_whole(pointer),
            part if self.tables.is_strict => part.among(Neighbours::Any),
            // It may be a biased pointer to a live one, which only the shadow tells from a stale one.
            Resolved::Dead { base, .. } if base != pointer => {
                let shadow = self
                    .owner(pointer)
                    .and_then(|pool| shadow_bytes(self, pool));
                shadow.map_or_else(|| self.resolve_whole(pointer), |_| Resolved::Unknown)
            }
            part => part,
        }
    }

    /// What is `resolved`, with the bytes that the program may yet map behind it. Until then they fault.
    #[inline]
    pub fn with_growth(&self, resolved: Resolved) -> Resolved {
        if let Resolved::Live { base, size, .. } = resolved
            && !self.owns(base)
            && let Some(object) = self.foreign.at(base).filter(|own| own.size == size)
            && let Source::Mapped { limit } = object.source
            && limit > object.end()
        {
            let neighbours = (resolved.neighbours().gaps()).map_or(Neighbours::Any, |gaps| {
                Neighbours::Chunks(Gaps { above: 0, ..gaps })
            });
            return Resolved::live(base, limit - base).among(neighbours);
        }
        resolved
    }

    /// As [`Registry::resolve`], but blind to pooled objects.
    #[inline]
    pub(super) fn resolve_whole(&self, pointer: u64) -> Resolved {
        if pointer < NULL_BYTES {
            return Resolved::dead(0);
        }
        match self.slot(pointer).map(|slot| self.slots.get(&slot)) {
            Some(Some(Slot::Object(object)))
                if pointer != object.base && self.is_alone(object, pointer) =>
            {
                Resolved::Live {
                    base: object.base,
                    size: object.size,
                    neighbours: Neighbours::OutOfReach,
                }
            }
            Some(Some(Slot::Object(object))) if pointer == object.base => {
                object.resolved().among(self.neighbours_in_window(object))
            }
            Some(Some(Slot::Object(object))) => object.resolved(),
            Some(Some(Slot::Window(window))) => window.resolve(pointer),
            Some(None) => Resolved::dead(0),
            None => self.among_nodes(
                pointer,
                self.foreign.resolve(pointer, || 0..u64::MAX),
                |range, own| {
                    (self.foreign.within(&range)).any(|other| other.is_live() && other.base != own)
                },
            ),
        }
    }

    /// What lies around the start of an `object` with guard pages. Small ones may share a window, where
    /// they are as far apart as in their memory.
    #[inline]
    fn neighbours_in_window(&self, object: &Object) -> Neighbours {
        let first = object.base & !(WINDOW_BYTES - 1);
        let last = first + WINDOW_BYTES;
        let is_shared = class_of(first).is_some_and(|class| slot_bytes(class) < WINDOW_BYTES);
        let Some(own) = self.slot(object.base).filter(|_| is_shared) else {
            return Neighbours::Any;
        };
        let live = |slot: &u64| match self.slots.get(slot) {
            Some(Slot::Object(other)) if other.is_live() => Some(other),
            _ => None,
        };
        let before = self.mapped.range(first..own).rev().find_map(live);
        let after = self.mapped.range(own + 1..last).find_map(live);
        if before.is_none() && after.is_none() {
            return Neighbours::Any;
        }
        let end = if object.is_live() {
            object.end()
        } else {
            object.base
        };
        Neighbours::Chunks(Gaps {
            below: Gaps::side(object.base - before.map_or(first, Object::end)),
            above: Gaps::side(after.map_or(last, |next| next.base) - end),
        })
    }

    /// Whether `pointer` is inside the live `object`, and a 32-bit index reaches no other from there.
    fn is_alone(&self, object: &Object, pointer: u64) -> bool {
        let (first, last) = (pointer.saturating_sub(INDEX_REACH), pointer + INDEX_REACH);
        let slots = self.slot(first).unwrap_or(first)..last;
        object.is_live()
            && object.holds(pointer, 1)
            && self.mapped.range(slots).nth(1).is_none()
            && self.foreign.overlapping(&(first..last)).is_none()
    }

    /// The live objects, but for the parts of pools.
    pub fn live(&self) -> impl Iterator<Item = &Object> {
        let placed = self.slots.values().flat_map(|slot| {
            let (alone, tagged) = match slot {
                Slot::Object(object) => (Some(object), None),
                Slot::Window(window) => (None, Some(window.records.iter())),
            };
            alone.into_iter().chain(tagged.into_iter().flatten())
        });
        (placed.chain(self.foreign.iter())).filter(|object| object.is_live())
    }
}
