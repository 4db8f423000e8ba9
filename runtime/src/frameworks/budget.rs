//! Limits the time that goes into page tables when tensors never settle into a pattern.

use std::time::{Duration, Instant};

/// What may be spent at once, as in the first steps of a training run.
const BURST: Duration = Duration::from_secs(4);
/// After that, one part in this many of the time that passes.
const SHARE: u32 = 32;
/// The most that one piece of work counts against guards. Longer ones have waited for other
/// processes' calls of the driver, and a busy machine must not cost a program its guards.
const DEAREST: Duration = Duration::from_micros(400);

/// How much an alias is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Without it, a tensor has no guard pages.
    Guards,
    /// Without it, freed addresses are used again sooner.
    Quarantine,
}

/// A leaky bucket of time spent, for each need.
pub struct Budget {
    /// When all that has been spent will have been earned.
    even_at: [Instant; 2],
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            even_at: [Instant::now(); 2],
        }
    }
}

impl Budget {
    pub fn affords(&self, need: Need) -> bool {
        self.allows(need, Instant::now())
    }

    fn allows(&self, need: Need, now: Instant) -> bool {
        let owed = self.even_at[need as usize].saturating_duration_since(now) / SHARE;
        owed < match need {
            Need::Guards => BURST,
            Need::Quarantine => BURST / 2,
        }
    }

    /// Runs `work`, and pays for it.
    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.charge(start, start.elapsed());
        result
    }

    fn charge(&mut self, start: Instant, time: Duration) {
        for (need, time) in [(Need::Guards, time.min(DEAREST)), (Need::Quarantine, time)] {
            let even_at = &mut self.even_at[need as usize];
            *even_at = start.max(*even_at) + time * SHARE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quarantine_yields_first_and_idle_time_is_not_saved_up() {
        let mut budget = Budget::default();
        let now = Instant::now() + Duration::from_secs(3600);
        let half = BURST.as_micros() / DEAREST.as_micros() / 2;
        (0..half).for_each(|_| budget.charge(now, DEAREST));
        assert!(budget.allows(Need::Guards, now) && !budget.allows(Need::Quarantine, now));
        (0..half).for_each(|_| budget.charge(now, DEAREST));
        assert!(!budget.allows(Need::Guards, now));
        assert!(budget.allows(Need::Guards, now + Duration::from_millis(1)));
    }

    #[test]
    fn a_busy_driver_costs_the_quarantine_but_not_the_guards() {
        let (mut budget, now) = (Budget::default(), Instant::now());
        budget.charge(now, 2 * BURST);
        assert!(budget.allows(Need::Guards, now) && !budget.allows(Need::Quarantine, now));
    }
}
