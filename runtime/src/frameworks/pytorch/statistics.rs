//! Takes gpusafe's padding out of the memory statistics that PyTorch shows.

use super::abi::{DeviceStats, Stat, Stats};
use crate::frameworks::tensors::Request;

/// PyTorch rounds every size up to a multiple of this.
const ROUNDING: u64 = 512;
/// It counts larger blocks apart.
const LARGEST_SMALL: u64 = 1 << 20;

/// One device's tensors, added up by three measures of their size.
#[derive(Default)]
pub struct Ledger {
    padded: Stats,
    rounded: Stats,
    requested: Stats,
}

impl Ledger {
    fn each(&mut self, request: &Request, change: impl Fn(&mut Stat, i64)) {
        let pool = if request.size <= LARGEST_SMALL { 1 } else { 2 };
        for (stats, bytes) in [
            (&mut self.padded, request.block.bytes),
            (&mut self.rounded, request.size.next_multiple_of(ROUNDING)),
            (&mut self.requested, request.size),
        ] {
            for index in [0, pool] {
                change(&mut stats[index], bytes.cast_signed());
            }
        }
    }

    pub fn allocated(&mut self, request: &Request) {
        self.each(request, |stat, bytes| {
            stat.current += bytes;
            stat.allocated += bytes;
            stat.peak = stat.peak.max(stat.current);
        });
    }

    pub fn freed(&mut self, request: &Request) {
        self.each(request, |stat, bytes| {
            stat.current -= bytes;
            stat.freed += bytes;
        });
    }

    pub fn reset(&mut self, reset: impl Fn(&mut Stat)) {
        [&mut self.padded, &mut self.rounded, &mut self.requested]
            .into_iter()
            .flatten()
            .for_each(reset);
    }

    pub fn correct(&self, stats: &mut DeviceStats) {
        for (shown, plain) in [
            (&mut stats.allocated_bytes, &self.rounded),
            (&mut stats.active_bytes, &self.rounded),
            (&mut stats.requested_bytes, &self.requested),
        ] {
            for ((shown, padded), plain) in shown.iter_mut().zip(&self.padded).zip(plain) {
                shown.current -= padded.current - plain.current;
                shown.peak = shown.current.max(shown.peak - (padded.peak - plain.peak));
                shown.allocated -= padded.allocated - plain.allocated;
                shown.freed -= padded.freed - plain.freed;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::Stream;
    use crate::frameworks::shape::Block;

    #[test]
    fn the_program_sees_the_sizes_that_it_asked_for() {
        let request = |size| Request {
            block: Block {
                start: 0,
                bytes: 4096,
            },
            size,
            device: 0,
            stream: Stream(0),
            in_pool: false,
        };
        let mut ledger = Ledger::default();
        ledger.allocated(&request(1000));
        ledger.allocated(&request(4));
        ledger.freed(&request(1000));
        let mut stats = DeviceStats {
            allocated_bytes: ledger.padded,
            requested_bytes: ledger.padded,
            ..DeviceStats::default()
        };
        ledger.correct(&mut stats);
        let small = Stat {
            current: 512,
            peak: 1536,
            allocated: 1536,
            freed: 1024,
        };
        assert_eq!(stats.allocated_bytes, [small, small, Stat::default()]);
        assert_eq!(
            (
                stats.requested_bytes[0].current,
                stats.requested_bytes[0].peak
            ),
            (4, 1004)
        );
    }
}
