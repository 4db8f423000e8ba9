//! The aliases of freed tensors, and which of them the next tensor gets. Makes no CUDA call.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::shape::Block;
use crate::cuda::{ContextHandle, Stream};

/// An alias rests until this many more tensors have been freed.
const QUARANTINE: u64 = 16;
/// Each alias has page tables of its own, so with more than these the older half is given up.
const MOST_PARKED: usize = 8192;

/// A guarded mapping of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alias {
    /// Its first page.
    pub start: u64,
    pub block: Block,
    /// The stream in whose order the framework reuses the block.
    pub stream: Stream,
    pub context: ContextHandle,
    pub device: i8,
    /// The kernels' table has a live entry for it.
    pub published: bool,
}

/// An alias, and the count of frees when its last tensor was freed.
pub type Resting = (Alias, u64);

#[derive(Default)]
pub struct Shelf {
    frees: u64,
    /// Flat, since the framework's code empties the processor's cache between any two uses.
    parked: FxHashMap<Block, SmallVec<[Resting; 1]>>,
    parked_count: usize,
    /// Never to be used again, but mapped while queued work may need them. By block and alias.
    condemned: BTreeMap<(u64, u64), Alias>,
}

impl Shelf {
    /// Counts a free, and gives the count so far.
    pub fn count_free(&mut self) -> u64 {
        self.frees += 1;
        self.frees
    }

    pub fn has_rested(&self, freed_at: u64) -> bool {
        has_rested(self.frees, freed_at)
    }

    /// Keeps an alias whose block goes back to the framework. True if that condemned old ones.
    pub fn park(&mut self, resting: Resting) -> bool {
        self.parked
            .entry(resting.0.block)
            .or_default()
            .push(resting);
        self.parked_count += 1;
        if self.parked_count <= MOST_PARKED {
            return false;
        }
        let median = median_age(self.parked.values().flatten());
        for alias in self.unpark(|&(_, freed_at)| freed_at < median) {
            self.condemn(alias);
        }
        true
    }

    fn unpark(&mut self, unwanted: impl Fn(&Resting) -> bool) -> Vec<Alias> {
        let mut taken = Vec::new();
        self.parked.retain(|_, queue| {
            taken.extend(
                queue
                    .iter()
                    .filter(|resting| unwanted(resting))
                    .map(|resting| resting.0),
            );
            queue.retain(|resting| !unwanted(resting));
            !queue.is_empty()
        });
        self.parked_count -= taken.len();
        taken
    }

    pub fn condemn(&mut self, alias: Alias) {
        self.condemned
            .insert((alias.block.start, alias.start), alias);
    }

    pub fn has_parked(&self, block: Block) -> bool {
        self.parked.contains_key(&block)
    }

    /// Takes the alias of `block` that has been parked longest, if it has rested or need not.
    pub fn take(&mut self, block: Block, must_rest: bool) -> Option<Alias> {
        let queue = self.parked.get_mut(&block)?;
        if must_rest && !has_rested(self.frees, queue[0].1) {
            return None;
        }
        let (alias, _) = queue.remove(0);
        if queue.is_empty() {
            self.parked.remove(&block);
        }
        self.parked_count -= 1;
        Some(alias)
    }

    /// Takes the condemned aliases whose blocks start in `starts` and that are `wanted`.
    pub fn take_condemned(
        &mut self,
        starts: Range<u64>,
        wanted: impl Fn(&Alias) -> bool,
    ) -> Vec<Alias> {
        let candidates = self.condemned.range((starts.start, 0)..(starts.end, 0));
        let taken: Vec<Alias> = candidates.map(|(_, &alias)| alias).filter(wanted).collect();
        for alias in &taken {
            self.condemned.remove(&(alias.block.start, alias.start));
        }
        taken
    }

    pub fn any_condemned(&self) -> bool {
        !self.condemned.is_empty()
    }

    /// Takes all aliases of blocks in `segment`.
    pub fn clear(&mut self, segment: &Range<u64>) -> Vec<Alias> {
        let mut taken = self.take_condemned(segment.clone(), |_| true);
        taken.extend(self.unpark(|(alias, _)| segment.contains(&alias.block.start)));
        taken
    }
}

fn has_rested(frees: u64, freed_at: u64) -> bool {
    frees - freed_at >= QUARANTINE
}

/// The count of frees before which half of `all` came. There must be some.
pub fn median_age<'a>(all: impl Iterator<Item = &'a Resting>) -> u64 {
    let mut times: Vec<u64> = all.map(|&(_, freed_at)| freed_at).collect();
    let middle = times.len() / 2;
    *times.select_nth_unstable(middle).1
}

#[cfg(test)]
impl Alias {
    pub fn of_page(start: u64, block: u64) -> Self {
        Self {
            start,
            block: Block {
                start: block,
                bytes: 4096,
            },
            stream: Stream(0),
            context: ContextHandle(1),
            device: 0,
            published: true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free(shelf: &mut Shelf, alias: Alias) -> bool {
        let now = shelf.count_free();
        shelf.park((alias, now))
    }

    #[test]
    fn a_loop_over_one_block_needs_few_aliases_and_keeps_the_quarantine() {
        let (mut shelf, mut used) = (Shelf::default(), Vec::new());
        for fresh in 0..1000 {
            let fresh = Alias::of_page(fresh, 4096);
            let alias = shelf.take(fresh.block, true).unwrap_or(fresh);
            assert!(
                !used
                    .iter()
                    .rev()
                    .zip(0..QUARANTINE)
                    .any(|(&start, _)| start == alias.start)
            );
            used.push(alias.start);
            free(&mut shelf, alias);
        }
        assert_eq!(used.into_iter().max(), Some(QUARANTINE));
    }

    #[test]
    fn the_oldest_make_room_and_a_segment_takes_its_own_along() {
        let mut shelf = Shelf::default();
        let (most, nth) = (MOST_PARKED as u64, |n| Alias::of_page(n, n << 12));
        assert!(!(0..most).any(|n| free(&mut shelf, nth(n))));
        assert!(free(&mut shelf, nth(most)));
        let older = Vec::from_iter((0..most / 2).map(nth));
        assert_eq!(shelf.take_condemned(0..u64::MAX, |_| true), older);
        let condemned = Alias::of_page(77, most << 12);
        shelf.condemn(condemned);
        assert_eq!(shelf.clear(&(most << 12..u64::MAX)), [condemned, nth(most)]);
        assert_eq!(shelf.take(nth(most).block, false), None);
        assert_eq!(shelf.take(nth(most - 1).block, true), None);
        assert_eq!(shelf.take(nth(most - 1).block, false), Some(nth(most - 1)));
        assert_eq!(shelf.parked.len(), shelf.parked_count);
    }
}
