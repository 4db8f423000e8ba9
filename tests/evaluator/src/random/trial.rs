//! Tries an instrumented random kernel on several launches.

use std::ops::Range;

use super::{Setup, Tape};
use crate::{Error, Gpu, Program, Result, Subject};
use gpusafe_ptx::Options;

/// Names the kernels that the tests try, as `100..5000`.
pub const SEEDS_VARIABLE: &str = "GPUSAFE_SEEDS";
const LAUNCHES: u64 = 4;

/// The seeds that [`SEEDS_VARIABLE`] names, or else the first `count`.
///
/// # Panics
/// If the variable is not a range.
pub fn seeds(count: u64) -> Range<u64> {
    let parse = |text: &str| {
        let (start, end) = text.split_once("..")?;
        Some(start.parse().ok()?..end.parse().ok()?)
    };
    std::env::var(SEEDS_VARIABLE).map_or(0..count, |text| {
        parse(&text).expect("a range such as 0..1000")
    })
}

/// Options for `kernel` that go through all ways of writing the cold path as `seed` counts up.
pub fn varied_options(kernel: &str, seed: u64) -> Options {
    let tight = (seed & 2 != 0).then(|| (kernel.to_owned(), 32));
    Options {
        halt: seed & 1 != 0,
        registers: tight.into_iter().collect(),
        ..Options::default()
    }
}

/// How many launches were of each kind.
#[derive(Debug, Default)]
pub struct Tally {
    clean: u32,
    buggy: u32,
    proved: u32,
    /// They also ran as an entry that was compiled apart from its module.
    apart: u32,
}

impl Tally {
    /// Holds launches of `kernel` against the oracle.
    pub fn try_launches(&mut self, subject: &Subject<'_>, kernel: &str, seed: u64) -> Result<()> {
        let mut loaded = Gpu::default();
        let program = Program::load(&mut loaded, subject.original)?;
        for launch in 0..LAUNCHES {
            let mut tape = Tape::seeded(!(seed * LAUNCHES + launch));
            let Some(setup) = Setup::generate(&mut tape, &loaded, &program, kernel)? else {
                continue;
            };
            let mut gpu = loaded.clone();
            let (call, _) = setup.place(&mut gpu, kernel);
            if Setup::is_quick(&gpu, &program, &call)? {
                // Instrumenting again takes most of the time, so only every other launch does.
                let apart = || {
                    (launch % 2 == 0)
                        .then(|| subject.compare_apart(&gpu, &call))
                        .transpose()
                };
                let both = || Ok((subject.compare(&gpu, &call)?, apart()?.flatten()));
                let (outcome, apart) = match both() {
                    Ok(both) => both,
                    // Checks that vote give the threads other turns, so a race may go the other way.
                    Err(_) if program.run_oracle(&mut gpu, &call)?.races_within_block() => continue,
                    Err(Error(why)) => return Err(Error(format!("{why}\n{setup:?}"))),
                };
                self.clean += u32::from(outcome.hits.is_empty());
                self.buggy += u32::from(!outcome.hits.is_empty());
                self.apart += u32::from(apart.is_some());
                self.proved += u32::from(outcome.proved);
            }
        }
        Ok(())
    }

    /// Whether all kinds of launch were common, without which a test says little. A handful of
    /// launches, as when one seed is replayed, always pass.
    pub fn is_varied(&self) -> bool {
        let total = self.clean + self.buggy;
        total < 100 || self.clean.min(self.buggy).min(self.proved).min(self.apart) > total / 5
    }
}
