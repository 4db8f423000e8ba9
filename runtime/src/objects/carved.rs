//! The registry's part for objects that a pool carves from others.

use std::ops::Range;

use gpusafe_stacks::StackId;

use super::{Object, Registry, Source, State};

impl Registry {
    /// Adds a pooled object, if it lies in a live one, in place of those that it overlaps.
    pub fn carve(&mut self, base: u64, size: u64, allocated: StackId) {
        if size == 0
            || !self
                .owner(base)
                .is_some_and(|pool| pool.is_live() && pool.holds(base, size))
        {
            return;
        }
        self.tables.announce_pools();
        self.carved
            .insert(Object::new(base, size, Source::Pooled, allocated));
    }

    /// Ends the pooled object at `base`, and gives it as it was before.
    pub fn release(&mut self, base: u64, state: State) -> Option<Object> {
        let before = self.carved.at_mut(base).cloned();
        self.release_all(base..base.saturating_add(1), state);
        before
    }

    /// Ends the pooled objects that start in `range`.
    pub fn release_all(&mut self, range: Range<u64>, state: State) {
        for object in self
            .carved
            .starting_in(range)
            .filter(|object| object.is_live())
        {
            object.state = state;
        }
    }

    /// Forgets the pooled objects that overlap `range`, live or not.
    pub fn uncarve(&mut self, range: Range<u64>) {
        self.carved.clear(&range);
    }

    /// The pooled object that holds `address`, or else the object that does.
    pub fn innermost(&self, address: u64) -> Option<&Object> {
        self.carved.owner(address).or_else(|| self.owner(address))
    }
}
