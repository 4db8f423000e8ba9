//! A rate limit that makes its caller wait.

use std::time::{Duration, Instant};

/// Short, since a worker that sleeps does not see its client end.
const PERIODS_PER_SECOND: u32 = 10;

pub struct Throttle {
    per_period: u32,
    left: u32,
    period_ends: Instant,
}

impl Throttle {
    pub fn per_second(limit: u32) -> Self {
        Self {
            per_period: limit.div_ceil(PERIODS_PER_SECOND),
            left: 0,
            period_ends: Instant::now(),
        }
    }

    /// Counts one event, after sleeping out the period if that has had its share.
    pub fn pass(&mut self) {
        if self.left == 0 {
            std::thread::sleep(self.period_ends.saturating_duration_since(Instant::now()));
            self.period_ends = Instant::now() + Duration::from_secs(1) / PERIODS_PER_SECOND;
            self.left = self.per_period;
        }
        self.left -= 1;
    }
}
