//! The property: every entry flags what the oracle flags, and leaves the same memory.

use super::*;
use crate::eval::{Gpu, Program, Subject};

/// Names the kernels to try, as `100..5000`.
const SEEDS_VARIABLE: &str = "GPUSAFE_SEEDS";
const LAUNCHES: u64 = 4;

fn seeds() -> std::ops::Range<u64> {
    let Ok(text) = std::env::var(SEEDS_VARIABLE) else {
        return 0..300;
    };
    let (start, end) = text.split_once("..").expect("a range such as 0..1000");
    start.parse().unwrap()..end.parse().unwrap()
}

/// How many launches were of each kind.
#[derive(Debug, Default)]
struct Tally {
    clean: u32,
    buggy: u32,
    proved: u32,
}

/// Draws a kernel and tries it on launches. A failure is a full description.
fn try_kernel(tape: &mut Tape, seed: u64, tally: &mut Tally) -> Option<String> {
    let ptx = Kernel::generate(tape).to_ptx("k");
    let subject = match Subject::new(&ptx) {
        Ok(subject) => subject,
        Err(error) => return Some(format!("{error}\n{ptx}")),
    };
    (0..LAUNCHES).find_map(|launch| {
        let mut gpu = Gpu::default();
        let program = Program::load(&mut gpu, &ptx).unwrap();
        let setup = Setup::generate(&mut Tape::seeded(!(seed * LAUNCHES + launch)), &gpu, &program, "k")?;
        let (call, _) = setup.place(&mut gpu, "k");
        if !Setup::is_quick(&gpu, &program, &call) {
            return None;
        }
        match subject.compare(&gpu, &call) {
            Ok(outcome) => {
                *if outcome.hits.is_empty() { &mut tally.clean } else { &mut tally.buggy } += 1;
                tally.proved += u32::from(outcome.proved);
                None
            }
            Err(error) => Some(format!("{error}\n{setup:?}\n{ptx}")),
        }
    })
}

#[test]
fn every_entry_flags_what_the_oracle_flags() {
    let mut tally = Tally::default();
    for seed in seeds() {
        let mut tape = Tape::seeded(seed);
        if let Some(failure) = try_kernel(&mut tape, seed, &mut tally) {
            let smallest = shrink(tape, failure, 500, |tape| try_kernel(tape, seed, &mut Tally::default()));
            panic!("{SEEDS_VARIABLE}={seed}..{}: {smallest}", seed + 1);
        }
    }
    println!("{tally:?}");
    // The test says little unless all kinds of launch are common.
    let total = tally.clean + tally.buggy;
    assert!(total < 100 || tally.clean.min(tally.buggy) > total / 5, "{tally:?}");
}

#[test]
fn shrinking_keeps_only_the_cause() {
    let has_barrier = |tape: &mut Tape| Some(Kernel::generate(tape)).filter(|kernel| kernel.to_ptx("k").contains("bar.sync"));
    let (tape, kernel) = (0..)
        .map(Tape::seeded)
        .find_map(|mut tape| has_barrier(&mut tape).filter(|kernel| kernel.body.len() > 3).map(|kernel| (tape, kernel)))
        .unwrap();
    assert_eq!(shrink(tape, kernel, 500, has_barrier).body.len(), 1);
}
