//! Picks the events that get protection which is too slow for all. Most bugs show the first time
//! that their code runs. Only counts decide, so every run of a program picks the same.

use std::hash::Hash;

use rustc_hash::FxHashSet;

/// Kinds beyond so many do not count as new.
const MAX_KINDS: usize = 4096;

pub struct FirstSeen<K> {
    /// So many more events are picked, however alike they are.
    allowance: u32,
    kinds: FxHashSet<K>,
}

impl<K: Eq + Hash> FirstSeen<K> {
    pub fn new(allowance: u32) -> Self {
        Self {
            allowance,
            kinds: FxHashSet::default(),
        }
    }

    /// Counts an event, and says whether it is among the first, or the first of its `kind`.
    #[inline]
    pub fn pick(&mut self, kind: K) -> bool {
        let is_new = self.kinds.len() < MAX_KINDS && self.kinds.insert(kind);
        let is_early = self.allowance > 0;
        self.allowance -= u32::from(is_early);
        is_new || is_early
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_soon_left_out_but_a_new_place_is_picked_once() {
        let mut first = FirstSeen::new(10);
        let picked = [1, 2, 1].map(|kind| (0..100).filter(|_| first.pick(kind)).count());
        assert_eq!(picked, [10, 1, 0]);
    }
}
