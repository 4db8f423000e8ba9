//! The property: every entry flags what the oracle flags, and leaves the same memory.

use super::*;
use crate::eval::Subject;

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

#[test]
fn shrinking_keeps_only_the_cause() {
    let has_barrier = |tape: &mut Tape| {
        Some(Kernel::generate(tape)).filter(|kernel| kernel.to_ptx("k").contains("bar.sync"))
    };
    let (tape, kernel) = (0..)
        .map(Tape::seeded)
        .find_map(|mut tape| {
            has_barrier(&mut tape)
                .filter(|kernel| kernel.body.len() > 3)
                .map(|kernel| (tape, kernel))
        })
        .unwrap();
    assert_eq!(shrink(tape, kernel, 500, has_barrier).body.len(), 1);
}
