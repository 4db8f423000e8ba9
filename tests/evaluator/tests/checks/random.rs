//! The property: every entry flags what the oracle flags, and leaves the same memory.

use gpusafe_evaluator::Subject;
use gpusafe_evaluator::random::*;
use gpusafe_ptx::Options;
use gpusafe_uapi::device::unwritten::PATTERN;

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

/// Code in which the first thread writes the pattern all over the static shared arrays.
fn write_pattern() -> String {
    let mut code = "{ .reg .pred %first; .reg .b32 %x, %y; mov.u32 %x, %tid.x; mov.u32 %y, %tid.y;
        or.b32 %x, %x, %y; mov.u32 %y, %tid.z; or.b32 %x, %x, %y;
        setp.eq.u32 %first, %x, 0; @!%first bra WRITTEN;"
        .to_owned();
    for (array, words) in SHARED_WORDS.into_iter().enumerate() {
        code += &format!(
            "mov.u32 %x, shared{array}; add.u32 %y, %x, {}; NEXT{array}: st.shared.u32 [%x], {PATTERN};
            add.u32 %x, %x, 4; setp.lt.u32 %first, %x, %y; @%first bra NEXT{array};",
            4 * words
        );
    }
    code + "WRITTEN: bar.sync 0; }"
}

/// The pattern then spreads through loads, stores and atomics, and sends them down their cold paths.
#[test]
fn a_written_pattern_changes_no_finding_and_no_result() {
    const START: &str = "mov.u64 %SPL,";
    let mut tally = Tally::default();
    for seed in seeds(60) {
        let ptx = Kernel::generate(&mut Tape::seeded(seed)).to_ptx("k");
        // A launch's dynamic shared memory is sized by what it touches.
        if ptx.contains("dynamic") {
            continue;
        }
        let ptx = ptx.replacen(START, &(write_pattern() + START), 1);
        let options = Options {
            uninitialised: true,
            ..varied_options("k", seed)
        };
        let subject = Subject::with_options(&ptx, options).unwrap();
        if let Err(error) = tally.try_launches(&subject, "k", seed) {
            panic!("{SEEDS_VARIABLE}={seed}..{}: {error}\n{ptx}", seed + 1);
        }
    }
}
