//! Takes gpusafe's padding out of the memory statistics that PyTorch shows.

use super::abi::{DeviceStats, Stat, Stats, active_and_requested};
use gpusafe_memory::heap::{BLOCK_BYTES, LARGEST_SMALL};

/// Some allocations, added up as PyTorch does it.
#[derive(Default)]
struct Tally {
    count: Stats,
    rounded: Stats,
    requested: Stats,
}

impl Tally {
    fn each(&mut self, size: u64, change: impl Fn(&mut Stat, i64)) {
        let pool = if size <= LARGEST_SMALL { 1 } else { 2 };
        for (stats, amount) in [
            (&mut self.count, 1),
            (&mut self.rounded, size.next_multiple_of(BLOCK_BYTES)),
            (&mut self.requested, size),
        ] {
            for index in [0, pool] {
                change(&mut stats[index], amount.cast_signed());
            }
        }
    }

    fn allocated(&mut self, size: u64) {
        self.each(size, |stat, amount| {
            stat.current += amount;
            stat.allocated += amount;
            stat.peak = stat.peak.max(stat.current);
        });
    }

    fn freed(&mut self, size: u64) {
        self.each(size, |stat, amount| {
            stat.current -= amount;
            stat.freed += amount;
        });
    }
}

/// One device's memory, from both sides.
#[derive(Default)]
pub struct Ledger {
    /// What gpusafe has from PyTorch.
    blocks: Tally,
    /// What the program has from gpusafe.
    tensors: Tally,
}

impl Ledger {
    /// Counts a tensor of `size` bytes, for which PyTorch was asked for `requested`.
    #[inline]
    pub fn allocated(&mut self, size: u64, requested: u64) {
        self.tensors.allocated(size);
        self.blocks.allocated(requested);
    }

    #[inline]
    pub fn freed(&mut self, size: u64, requested: u64) {
        self.tensors.freed(size);
        self.blocks.freed(requested);
    }

    pub fn reset(&mut self, reset: impl Fn(&mut Stat)) {
        [&mut self.blocks, &mut self.tensors]
            .into_iter()
            .flat_map(|tally| [&mut tally.count, &mut tally.rounded, &mut tally.requested])
            .flatten()
            .for_each(reset);
    }

    pub fn correct(&self, stats: &mut DeviceStats) {
        let Self { blocks, tensors } = self;
        let correct = |shown: &mut Stats, of: fn(&Tally) -> &Stats| {
            for ((shown, counted), meant) in shown.iter_mut().zip(of(blocks)).zip(of(tensors)) {
                shown.current += meant.current - counted.current;
                shown.peak = shown.current.max(shown.peak + meant.peak - counted.peak);
                shown.allocated += meant.allocated - counted.allocated;
                shown.freed += meant.freed - counted.freed;
            }
        };
        correct(&mut stats.allocation, |tally| &tally.count);
        correct(&mut stats.active, |tally| &tally.count);
        correct(&mut stats.allocated_bytes, |tally| &tally.rounded);
        if let Some([active, requested]) = active_and_requested(&mut stats.rest) {
            correct(active, |tally| &tally.rounded);
            correct(requested, |tally| &tally.requested);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_sees_the_sizes_that_it_asked_for() {
        let mut ledger = Ledger::default();
        for size in [1000, 4] {
            ledger.blocks.allocated(4096);
            ledger.tensors.allocated(size);
        }
        ledger.tensors.freed(1000);
        let Tally {
            count,
            rounded,
            requested,
        } = ledger.blocks;
        let mut stats = DeviceStats {
            allocation: count,
            allocated_bytes: rounded,
            ..DeviceStats::default()
        };
        stats.rest[6..9].copy_from_slice(&requested);
        let mut newer = DeviceStats::default();
        let map = Stat {
            current: 0x7f00_0000,
            ..Stat::default()
        };
        newer.rest[0] = map;
        newer.rest[7..].copy_from_slice(&requested);
        ledger.correct(&mut stats);
        ledger.correct(&mut newer);
        assert_eq!((newer.rest[0], &newer.rest[1..]), (map, &stats.rest[..9]));
        let small = Stat {
            current: 512,
            peak: 1536,
            allocated: 1536,
            freed: 1024,
        };
        assert_eq!(stats.allocated_bytes, [small, small, Stat::default()]);
        assert_eq!((stats.allocation[0].current, stats.rest[6].peak), (1, 1004));
    }
}
