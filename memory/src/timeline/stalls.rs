//! Waiting for queued work, which may be waiting for the program in turn.

use std::time::{Duration, Instant};

use super::{Timeline, Waits};

/// For so long the oldest work may stand still before it counts as waiting for the program: if some is
/// [`Waits::Likely`], if none is, and if all is [`Waits::Never`]. A GPU that is shared can leave any work waiting for seconds.
const STALLS: [Duration; 3] = [
    Duration::from_secs(5),
    Duration::from_secs(60),
    Duration::from_secs(600),
];

impl Timeline {
    /// Waits until `is_done`, which the work so far must bring about, however much that is. False if that
    /// work seems to wait for the program in turn.
    pub fn await_work(&self, is_done: impl FnMut() -> bool) -> bool {
        self.await_unless_stalled(STALLS, is_done)
    }

    /// [`Timeline::await_work`], with other limits for a stall.
    pub fn await_unless_stalled(
        &self,
        [short, long, longest]: [Duration; 3],
        mut is_done: impl FnMut() -> bool,
    ) -> bool {
        let end = self.positions.now();
        let (mut reached, mut since) = (0, Instant::now());
        while !is_done() {
            self.poll();
            let settled = self.positions.settled();
            if settled.min(end) > reached {
                (reached, since) = (settled.min(end), Instant::now());
            }
            let state = self.state.lock();
            let limit = match state.waits(settled) {
                // If the timeline knows of none, it is work that gpusafe does not see.
                Waits::Never if state.busy.values().any(|own| own.first < own.submitted()) => {
                    longest
                }
                Waits::Never | Waits::Unknown | Waits::Perhaps => long,
                // Each piece of work before it may take its time, with no event to show that it ends.
                Waits::Likely => {
                    let pieces = state.ends[Waits::Likely as usize] - settled;
                    long.min(short.saturating_mul(pieces.try_into().unwrap_or(u32::MAX)))
                }
            };
            drop(state);
            if since.elapsed() > limit {
                return false;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        true
    }
}
