//! Objects at addresses that gpusafe did not choose, where they may be direct neighbours.

use std::collections::BTreeMap;
use std::ops::Range;

use gpusafe_ptx::Resolved;

use super::{Object, Source};

/// Objects with disjoint extents, each of which starts at its base.
#[derive(Default)]
pub struct Extents(BTreeMap<u64, Object>);

impl Extents {
    /// Adds `object` in place of those that it overlaps.
    pub fn insert(&mut self, object: Object) {
        while let Some(base) = self.overlapping(&object.extent) {
            self.0.remove(&base);
        }
        self.0.insert(object.base, object);
    }

    pub fn remove(&mut self, base: u64) -> Option<Object> {
        self.0.remove(&base)
    }

    pub fn at_mut(&mut self, base: u64) -> Option<&mut Object> {
        self.0.get_mut(&base)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.0.values()
    }

    /// The base of some object that overlaps `range`.
    pub fn overlapping(&self, range: &Range<u64>) -> Option<u64> {
        let (&base, object) = self.0.range(..range.end).next_back()?;
        (object.extent.end > range.start).then_some(base)
    }

    pub fn owner(&self, address: u64) -> Option<&Object> {
        let (_, object) = self.0.range(..=address).next_back()?;
        object.extent.contains(&address).then_some(object)
    }

    /// The object that a pointer argument is meant for.
    pub fn resolve(&self, pointer: u64) -> Resolved {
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
        // Kernels cannot look graph allocations up, so a pointer that may also be the end of the
        // one just below must be good for both.
        if object.source == Source::Graph
            && pointer == object.base
            && let Some(below) = self
                .owner(pointer - 1)
                .filter(|below| below.end() == pointer && below.is_live())
        {
            let above = if object.is_live() { object.size } else { 0 };
            return Resolved::Live {
                base: below.base,
                size: below.size + above,
            };
        }
        object.resolved()
    }
}
