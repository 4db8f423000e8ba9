//! The free bytes of an arena. Those that were freed in a stream are that stream's until it has
//! passed the free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::driver::StreamId;
use crate::timeline::Point;

#[derive(Clone, Copy)]
struct Free {
    end: u64,
    /// Earlier work may use it until then.
    point: Option<Point>,
}

impl Free {
    fn owner(self) -> Option<StreamId> {
        self.point.map(|point| point.stream)
    }
}

/// Ranges that touch have different owners.
#[derive(Default)]
pub struct FreeRanges {
    by_start: BTreeMap<u64, Free>,
    /// The owner, the length and the start of each.
    by_length: BTreeSet<(Option<StreamId>, u64, u64)>,
}

impl FreeRanges {
    fn add(&mut self, start: u64, free: Free) {
        if start < free.end {
            self.by_start.insert(start, free);
            (self.by_length).insert((free.owner(), free.end - start, start));
        }
    }

    fn remove(&mut self, start: u64, free: Free) {
        self.by_start.remove(&start);
        (self.by_length).remove(&(free.owner(), free.end - start, start));
    }

    fn ending_at(&self, end: u64) -> Option<(u64, Free)> {
        let (&start, &free) = self.by_start.range(..end).next_back()?;
        (free.end == end).then_some((start, free))
    }

    pub fn insert(&mut self, range: Range<u64>, point: Option<Point>) {
        let (mut start, mut merged) = (
            range.start,
            Free {
                end: range.end,
                point,
            },
        );
        let above = self.by_start.get(&range.end).map(|&free| (range.end, free));
        for (other_start, other) in self.ending_at(range.start).into_iter().chain(above) {
            if other.owner() == merged.owner() {
                self.remove(other_start, other);
                start = start.min(other_start);
                merged.end = merged.end.max(other.end);
                merged.point = (merged.point.into_iter().chain(other.point))
                    .max_by_key(|point| point.position);
            }
        }
        self.add(start, merged);
    }

    /// Takes `range`, all of which is free.
    pub fn take(&mut self, range: &Range<u64>) {
        while let Some((&start, &free)) = self.by_start.range(..range.end).next_back()
            && free.end > range.start
        {
            self.remove(start, free);
            self.add(range.end, free);
            self.add(
                start,
                Free {
                    end: range.start,
                    ..free
                },
            );
            if start <= range.start {
                break;
            }
        }
    }

    /// The ranges of `owner` that have at least `bytes`, the shortest first.
    pub fn fitting(&self, owner: Option<StreamId>, bytes: u64) -> impl Iterator<Item = Range<u64>> {
        let ranges = self
            .by_length
            .range((owner, bytes, 0)..=(owner, u64::MAX, u64::MAX));
        ranges.map(|&(_, length, start)| start..start + length)
    }

    /// The ranges that are some stream's.
    pub fn owned(&self) -> impl Iterator<Item = (Range<u64>, Point)> {
        let owned = self.by_length.range((Some(StreamId(0)), 0, 0)..);
        owned.filter_map(|&(_, length, start)| {
            Some((start..start + length, self.by_start[&start].point?))
        })
    }

    /// The free parts of `range`, each with the point until which it may be in use.
    pub fn within(&self, range: &Range<u64>) -> Vec<(Range<u64>, Option<Point>)> {
        let below = self.by_start.range(..range.end).rev();
        let overlapping = below.take_while(|(_, free)| free.end > range.start);
        overlapping
            .map(|(&start, free)| (start.max(range.start)..free.end.min(range.end), free.point))
            .collect()
    }

    /// Makes the ranges whose frees have `passed` everyone's.
    pub fn disown(&mut self, passed: impl Fn(Point) -> bool) {
        for (range, _) in self
            .owned()
            .filter(|&(_, point)| passed(point))
            .collect::<Vec<_>>()
        {
            self.take(&range);
            self.insert(range, None);
        }
    }

    /// The start of `bytes` that span some stream's range and others beside it, all of them `usable`.
    pub fn joined(&self, bytes: u64, usable: impl Fn(Point) -> bool) -> Option<u64> {
        let is_usable = |free: &Free| free.point.is_none_or(&usable);
        let mut starts = self
            .owned()
            .filter(|&(_, point)| usable(point))
            .map(|(range, _)| range);
        starts.find_map(|mut run| {
            while run.end - run.start < bytes {
                if let Some((start, _)) = self
                    .ending_at(run.start)
                    .filter(|(_, free)| is_usable(free))
                {
                    run.start = start;
                } else {
                    run.end = self.by_start.get(&run.end).copied().filter(is_usable)?.end;
                }
            }
            Some(run.start)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(stream: u64, position: u64) -> Option<Point> {
        Some(Point {
            stream: StreamId(stream),
            position,
        })
    }

    #[test]
    fn only_ranges_of_one_owner_merge_and_the_later_free_counts() {
        let mut free = FreeRanges::default();
        for (range, point) in [(0..10, point(1, 9)), (20..30, None), (10..20, point(1, 5))] {
            free.insert(range, point);
        }
        assert_eq!(
            Vec::from_iter(free.owned()),
            [(0..20, point(1, 9).unwrap())]
        );
        assert_eq!(free.fitting(None, 11).count(), 0);
        free.disown(|point| point.position < 9);
        assert_eq!(free.owned().count(), 1);
        free.disown(|_| true);
        assert_eq!(free.fitting(None, 11).next(), Some(0..30));
    }

    #[test]
    fn a_stream_joins_its_own_range_with_free_ones_but_not_with_anothers() {
        let mut free = FreeRanges::default();
        for (range, point) in [(0..10, point(2, 1)), (10..20, point(1, 1)), (20..30, None)] {
            free.insert(range, point);
        }
        let own = |point: Point| point.stream == StreamId(1);
        assert_eq!(
            [20, 21].map(|bytes| free.joined(bytes, own)),
            [Some(10), None]
        );
        free.take(&(10..25));
        assert_eq!(free.fitting(None, 1).next(), Some(25..30));
        assert_eq!(free.owned().count(), 1);
    }
}
