//! Picks random launches whose outcome does not depend on the hardware, and works that out.

use std::collections::BTreeSet;

use gpusafe_evaluator::random::{Kernel, Setup, Tape};
use gpusafe_evaluator::{Gpu, Program};

const MAX_OBJECT_BYTES: u64 = 1 << 20;
/// Fewer accesses than this show too little to be worth a module.
const MIN_ACCESSES: usize = 12;
const LAUNCHES_TRIED: usize = 6;

/// An object's bytes around the launch.
pub struct Object {
    pub before: Vec<u8>,
    pub after: Vec<u8>,
    pub freed: bool,
}

/// A kernel, a launch, and what the oracle says of it.
pub struct Sample {
    pub seed: u64,
    pub name: String,
    pub ptx: String,
    pub setup: Setup,
    /// In the order of [`Setup::sizes`].
    pub objects: Vec<Object>,
    /// The source lines with a bad access.
    pub lines: BTreeSet<u32>,
}

impl Sample {
    /// The object that holds addresses, which differ from the oracle's.
    pub const TABLE: usize = 1;

    /// The sample of this seed, if its kernel has a fit launch.
    pub fn draw(seed: u64) -> Option<Self> {
        let (name, mut tape) = (format!("k{seed}"), Tape::seeded(seed));
        let ptx = Kernel::generate(&mut tape).to_ptx(&name);
        (0..LAUNCHES_TRIED).find_map(|_| Self::try_launch(seed, &name, &ptx, &mut tape))
    }

    fn try_launch(seed: u64, name: &str, ptx: &str, tape: &mut Tape) -> Option<Self> {
        let mut before = Gpu::default();
        let program = Program::load(&mut before, ptx).ok()?;
        let setup = Setup::generate(tape, &before, &program, name).ok()??;
        let (call, bases) = setup.place(&mut before, name);
        if setup.sizes().iter().any(|&size| size > MAX_OBJECT_BYTES)
            || !Setup::is_quick(&before, &program, &call).ok()?
        {
            return None;
        }
        let mut after = before.clone();
        let trace = program.run_oracle(&mut after, &call).ok()?;
        let object = |base| {
            let object = before.objects().find(|object| object.base == base)?;
            let size = usize::try_from(object.size).ok()?;
            Some(Object {
                before: before.read(base, size),
                after: after.read(base, size),
                freed: !object.live,
            })
        };
        (trace.accesses.len() >= MIN_ACCESSES && trace.is_determined()).then_some(Self {
            seed,
            name: name.to_owned(),
            ptx: ptx.to_owned(),
            objects: bases.into_iter().map(object).collect::<Option<_>>()?,
            lines: trace.flagged.iter().map(|bad| bad.line).collect(),
            setup,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_have_both_correct_and_buggy_launches() {
        let samples: Vec<_> = (0..60).filter_map(Sample::draw).collect();
        let buggy = samples
            .iter()
            .filter(|sample| !sample.lines.is_empty())
            .count();
        assert!(
            buggy >= 5 && samples.len() - buggy >= 5,
            "{buggy} of {}",
            samples.len()
        );
    }
}
