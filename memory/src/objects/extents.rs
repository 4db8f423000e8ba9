//! Objects in the order of their addresses, where they may be direct neighbours.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;

use gpusafe_plan::{Gaps, Neighbours, Resolved};
use gpusafe_uapi::device::shadow::BIAS_BYTES;

use super::lists::hull;
use super::{INDEX_REACH, Object, Source};

/// Objects with disjoint extents, each of which starts at its base.
#[derive(Default)]
pub struct Extents(BTreeMap<u64, Object>);

impl Extents {
    /// Adds `object` in place of those that it overlaps.
    pub fn insert(&mut self, object: Object) {
        self.clear(&object.extent);
        self.0.insert(object.base, object);
    }

    /// Adds an object that overlaps none but the one at its base, and gives that.
    pub(super) fn replace(&mut self, object: Object) -> Option<Object> {
        self.0.insert(object.base, object)
    }

    /// The objects that overlap `range`, the last first.
    #[inline]
    pub(super) fn overlapping_from_last(&self, range: Range<u64>) -> impl Iterator<Item = &Object> {
        let below = self.0.range(..range.end).rev().map(|(_, object)| object);
        below.take_while(move |object| object.extent.end > range.start)
    }

    pub(super) fn remove_if(
        &mut self,
        base: u64,
        unwanted: impl Fn(&Object) -> bool,
    ) -> Option<Object> {
        match self.0.entry(base) {
            Entry::Occupied(entry) if unwanted(entry.get()) => Some(entry.remove()),
            _ => None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn at(&self, base: u64) -> Option<&Object> {
        self.0.get(&base)
    }

    /// Removes the objects that overlap `range`.
    pub fn clear(&mut self, range: &Range<u64>) {
        while let Some(base) = self.overlapping(range) {
            self.0.remove(&base);
        }
    }

    /// The objects that overlap `range`, in order.
    pub fn within(&self, range: &Range<u64>) -> impl DoubleEndedIterator<Item = &Object> + use<'_> {
        let start = self
            .owner(range.start)
            .map_or(range.start, |first| first.base);
        let end = if range.is_empty() { start } else { range.end };
        self.0.range(start..end).map(|(_, object)| object)
    }

    /// The objects that start in `range`.
    pub fn starting_in(&mut self, range: Range<u64>) -> impl Iterator<Item = &mut Object> {
        self.0.range_mut(range).map(|(_, object)| object)
    }

    pub(super) fn remove(&mut self, base: u64) -> Option<Object> {
        self.0.remove(&base)
    }

    /// The object that starts at `base`.
    pub fn at_mut(&mut self, base: u64) -> Option<&mut Object> {
        self.0.get_mut(&base)
    }

    /// All, in order.
    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.0.values()
    }

    /// The base of some object that overlaps `range`.
    pub fn overlapping(&self, range: &Range<u64>) -> Option<u64> {
        let (&base, object) = self.0.range(..range.end).next_back()?;
        (object.extent.end > range.start).then_some(base)
    }

    /// The object whose extent holds `address`.
    pub fn owner(&self, address: u64) -> Option<&Object> {
        let (_, object) = self.0.range(..=address).next_back()?;
        object.extent.contains(&address).then_some(object)
    }

    /// The object that a pointer argument is meant for. One to its very start may be `chunk - first` for
    /// another, here or beyond the `known` addresses.
    pub fn resolve(&self, pointer: u64, known: impl FnOnce() -> Range<u64>) -> Resolved {
        let Some(object) = self.owner(pointer) else {
            return Resolved::Unknown;
        };
        // Late in the padding, it is rather a biased pointer to whatever comes next.
        if pointer >= object.end() && pointer - object.end() >= object.extent.end - pointer {
            return self
                .0
                .get(&object.extent.end)
                .map_or(Resolved::Unknown, Object::resolved);
        }
        // Kernels cannot look these up to excuse a pointer that was meant for the neighbour.
        let is_part = object.is_node() || object.source == Source::Pooled;
        let other = is_part.then(|| self.also_meant(object, pointer)).flatten();
        let meant = [object].into_iter().chain(other);
        let bounds = (meant.filter(|own| own.is_live()))
            .map(|own| own.base..own.end())
            .reduce(hull);
        let resolved = bounds.as_ref().map_or(object.resolved(), |bounds| {
            Resolved::live(bounds.start, bounds.end - bounds.start)
        });
        // The nodes of a graph overlap from the start, so those get the bounds of all instead.
        let is_inside = is_part && bounds.is_some() && object.source != Source::Graph;
        resolved.among(if pointer == object.base {
            match self.gaps(bounds.unwrap_or(pointer..pointer), known()) {
                Gaps::ENDLESS => Neighbours::Any,
                gaps if is_part => Neighbours::Pooled(gaps),
                gaps => Neighbours::Chunks(gaps),
            }
        } else if is_inside && pointer < object.end() {
            // A pool need not tell of all its objects.
            Neighbours::Pooled(Gaps::both(0))
        } else {
            Neighbours::Any
        })
    }

    /// The next live objects below and above `bounds`.
    pub(super) fn neighbours(&self, bounds: &Range<u64>) -> [Option<&Object>; 2] {
        fn next<'a>(side: impl Iterator<Item = (&'a u64, &'a Object)>) -> Option<&'a Object> {
            /// After so many freed objects, the next counts as live.
            const MAX_FREED: usize = 16;
            let mut side = side.map(|(_, other)| other).enumerate();
            let next = side.find(|(passed, other)| other.is_live() || *passed == MAX_FREED);
            next.map(|(_, other)| other)
        }
        [
            next(self.0.range(..bounds.start).rev()),
            next(self.0.range(bounds.end..)),
        ]
    }

    /// How far those are from `bounds`, or else the ends of `known`.
    fn gaps(&self, bounds: Range<u64>, known: Range<u64>) -> Gaps {
        let [below, above] = self.neighbours(&bounds);
        let first = below.map_or(0, Object::end);
        let last = above.map_or(u64::MAX, |other| other.base);
        let side = |bytes| match bytes {
            ..INDEX_REACH => Gaps::side(bytes),
            _ => u32::MAX,
        };
        Gaps {
            below: side(bounds.start.saturating_sub(first.max(known.start))),
            above: side(last.min(known.end).saturating_sub(bounds.end)),
        }
    }

    /// The addresses from the first object's extent to the last one's.
    pub fn span(&self) -> Option<Range<u64>> {
        let (first, last) = (self.iter().next()?, self.0.values().next_back()?);
        Some(first.base..last.extent.end)
    }

    /// The object that ends where `pointer` starts `object`, or that `pointer` is just short of.
    fn also_meant(&self, object: &Object, pointer: u64) -> Option<&Object> {
        if pointer == object.base {
            return self
                .owner(pointer - 1)
                .filter(|below| below.end() == pointer);
        }
        self.0
            .range(pointer..=pointer.saturating_add(BIAS_BYTES))
            .next()
            .map(|(_, above)| above)
    }
}
