//! Which tags each place of a segment has had. Makes no CUDA call.

use std::cmp::Reverse;
use std::ops::Range;

use super::BLOCK_BYTES;

/// The tags that a place cycles through.
pub const TAGS: usize = 8;
/// Permanent objects overlap and never end, so they may take more.
pub const MAX_TAGS: usize = u32::BITS as usize;

/// What is known of some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Usage {
    /// For each tag, how many objects have been here since one had it.
    ages: [u8; TAGS],
    /// A bit for each tag that a graph may use here.
    reserved: u32,
}

impl Usage {
    const NONE: Self = Self {
        ages: [u8::MAX; TAGS],
        reserved: 0,
    };

    fn with(self, other: Self) -> Self {
        Self {
            ages: std::array::from_fn(|tag| self.ages[tag].min(other.ages[tag])),
            reserved: self.reserved | other.reserved,
        }
    }
}

/// It reaches up to the next. Sixteen bytes, since a framework empties the caches between two uses.
#[derive(Clone, Copy, Debug)]
struct Place {
    /// In steps of [`BLOCK_BYTES`].
    start: u32,
    usage: Usage,
}

/// The places of one segment, in order. The first starts at zero.
pub struct TagMap(Vec<Place>);

impl Default for TagMap {
    fn default() -> Self {
        Self(vec![Place {
            start: 0,
            usage: Usage::NONE,
        }])
    }
}

fn steps(offsets: &Range<u64>) -> Range<u32> {
    let step = |offset: u64| u32::try_from(offset / BLOCK_BYTES).unwrap_or(u32::MAX);
    step(offsets.start)..step(offsets.end + BLOCK_BYTES - 1)
}

impl TagMap {
    /// The indexes of the places that overlap `steps`.
    #[inline]
    fn overlapping(&self, steps: &Range<u32>) -> Range<usize> {
        let first = self.0.partition_point(|place| place.start <= steps.start) - 1;
        let rest = self.0[first..].iter();
        first..first + rest.take_while(|place| place.start < steps.end).count()
    }

    /// The best of the `allowed` tags for a block at `offsets`: never that of a neighbour's last
    /// object, one that no graph may use if there is one, and the oldest. Of equals, the first from
    /// `first` on.
    #[inline]
    pub fn choose(&self, offsets: &Range<u64>, allowed: u32, first: usize) -> Option<usize> {
        let steps = steps(offsets);
        let around =
            self.overlapping(&(steps.start.saturating_sub(1)..steps.end.saturating_add(1)));
        let all =
            (self.0[around.clone()].iter()).fold(Usage::NONE, |all, place| all.with(place.usage));
        // A place that reaches into the block has no live object, but for a permanent one.
        let below = self
            .0
            .get(around.start + 1)
            .is_some_and(|next| next.start == steps.start);
        let above = self.0[around.end - 1].start == steps.end;
        let neighbours = [
            below.then_some(around.start),
            above.then_some(around.end - 1),
        ];
        let is_neighbours = |tag: usize| {
            (neighbours.iter().flatten())
                .any(|&index| self.0[index].usage.ages.get(tag) == Some(&0))
        };
        let usable = |&tag: &usize| allowed >> tag & 1 == 1 && !is_neighbours(tag);
        let is_reserved = |tag: usize| all.reserved >> tag & 1 == 1;
        let cycled = (0..TAGS).map(|step| (first + step) % TAGS).filter(usable);
        let best = cycled.min_by_key(|&tag| (is_reserved(tag), Reverse(all.ages[tag])));
        let further = || {
            (TAGS..MAX_TAGS)
                .filter(usable)
                .find(|&tag| !is_reserved(tag))
        };
        best.filter(|&tag| !is_reserved(tag))
            .or_else(further)
            .or(best)
    }

    /// Notes that the block at `offsets` has been given `tag`.
    #[inline]
    pub fn assign(&mut self, offsets: &Range<u64>, tag: usize) {
        let indexes = self.cut(offsets);
        let mut usage =
            (self.0[indexes.clone()].iter()).fold(Usage::NONE, |all, place| all.with(place.usage));
        usage.ages = std::array::from_fn(|other| match other == tag {
            true => 0,
            false => usage.ages[other].saturating_add(1),
        });
        self.0[indexes.start].usage = usage;
        self.0.drain(indexes.start + 1..indexes.end);
    }

    /// Keeps `tag` from later blocks at `offsets`, as far as there are others.
    pub fn reserve(&mut self, offsets: &Range<u64>, tag: usize) {
        let indexes = self.cut(offsets);
        for place in &mut self.0[indexes] {
            place.usage.reserved |= 1 << tag;
        }
    }

    /// Forgets the graphs that could use `offsets`, whose memory has gone.
    pub fn release(&mut self, offsets: &Range<u64>) {
        let indexes = self.cut(offsets);
        for place in &mut self.0[indexes] {
            place.usage.reserved = 0;
        }
    }

    /// Makes places start at both ends of `offsets`, and gives the indexes of those between.
    #[inline]
    fn cut(&mut self, offsets: &Range<u64>) -> Range<usize> {
        let steps = steps(offsets);
        let mut indexes = self.overlapping(&steps);
        if self
            .0
            .get(indexes.end)
            .is_none_or(|next| next.start != steps.end)
        {
            let usage = self.0[indexes.end - 1].usage;
            self.0.insert(
                indexes.end,
                Place {
                    start: steps.end,
                    usage,
                },
            );
        }
        if self.0[indexes.start].start != steps.start {
            let usage = self.0[indexes.start].usage;
            indexes = indexes.start + 1..indexes.end + 1;
            self.0.insert(
                indexes.start,
                Place {
                    start: steps.start,
                    usage,
                },
            );
        }
        indexes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CYCLED: u32 = (1 << TAGS) - 1;

    fn place(map: &mut TagMap, steps: Range<u64>) -> usize {
        let offsets = steps.start * BLOCK_BYTES..steps.end * BLOCK_BYTES;
        let tag = map.choose(&offsets, CYCLED, 0).unwrap();
        map.assign(&offsets, tag);
        tag
    }

    #[test]
    fn fresh_blocks_take_two_tags_and_a_place_cycles_through_those_that_its_neighbours_lack() {
        let mut map = TagMap::default();
        assert_eq!(
            [0..1, 1..4, 4..5].map(|steps| place(&mut map, steps)),
            [0, 1, 0]
        );
        assert_eq!(
            [(); 8].map(|()| place(&mut map, 1..4)),
            [2, 3, 4, 5, 6, 7, 1, 2]
        );
        assert_eq!(map.choose(&(512..1024), 1, 0), None);
    }

    #[test]
    fn a_block_avoids_the_last_tags_of_all_that_it_covers() {
        let mut map = TagMap::default();
        let mut earlier = Vec::new();
        for (start, uses) in [(0, 20), (10, 21), (20, 23)] {
            earlier.extend((0..uses).map(|_| place(&mut map, start..start + 5)).last());
        }
        assert!(!earlier.contains(&place(&mut map, 2..22)));
    }

    #[test]
    fn a_reserved_tag_is_the_last_resort() {
        let (mut map, offsets) = (TagMap::default(), 0..512);
        for tag in 0..MAX_TAGS {
            assert_eq!(map.choose(&offsets, u32::MAX, 0), Some(tag));
            map.reserve(&offsets, tag);
        }
        assert_eq!(map.choose(&offsets, u32::MAX, 0), Some(0));
    }
}
