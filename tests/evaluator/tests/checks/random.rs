//! The property: every entry flags what the oracle flags, and leaves the same memory.

use gpusafe_evaluator::Subject;
use gpusafe_evaluator::random::*;

/// Draws a kernel and tries it on launches. A failure is a full description.
fn try_kernel(tape: &mut Tape, seed: u64, tally: &mut Tally) -> Option<String> {
    let ptx = Kernel::generate(tape).to_ptx("k");
    let result = Subject::with_options(&ptx, varied_options("k", seed))
        .and_then(|subject| tally.try_launches(&subject, "k", seed));
    result.err().map(|error| format!("{error}\n{ptx}"))
}

#[test]
fn every_entry_flags_what_the_oracle_flags() {
    let mut tally = Tally::default();
    for seed in seeds(300) {
        let mut tape = Tape::seeded(seed);
        if let Some(failure) = try_kernel(&mut tape, seed, &mut tally) {
            let smallest = shrink(tape, failure, 500, |tape| {
                try_kernel(tape, seed, &mut Tally::default())
            });
            panic!("{SEEDS_VARIABLE}={seed}..{}: {smallest}", seed + 1);
        }
    }
    println!("{tally:?}");
    assert!(tally.is_varied(), "{tally:?}");
}
