//! Random kernels as nvcc compiles them, held against the oracle.

use anyhow::Context;
use gpusafe_evaluator::Subject;
use gpusafe_evaluator::random::{Kernel, Tally, Tape, seeds, varied_options};

use crate::tools::{compile, test_each};

const KERNELS_PER_MODULE: usize = 8;

#[test]
fn every_entry_flags_what_the_oracle_flags() {
    let seeds: Vec<_> = seeds(96).collect();
    test_each(&Vec::from_iter(seeds.chunks(KERNELS_PER_MODULE)), |seeds| {
        let draw = |&seed| {
            (
                format!("k{seed}"),
                Kernel::generate(&mut Tape::seeded(seed)),
            )
        };
        let kernels: Vec<_> = seeds.iter().map(draw).collect();
        let source = Kernel::to_cuda(kernels.iter().map(|(name, kernel)| (name.as_str(), kernel)));
        let ptx = String::from_utf8(compile(&format!("random{}", seeds[0]), &source, "-ptx -w")?)?;
        let subject = Subject::with_options(
            &ptx,
            varied_options(&kernels[0].0, seeds[0] / KERNELS_PER_MODULE as u64),
        )?;
        for (&seed, (name, _)) in seeds.iter().zip(&kernels) {
            let tried = Tally::default().try_launches(&subject, name, seed);
            tried.with_context(|| {
                format!(
                    "{name} in {}",
                    crate::tools::cached(format!("random{}", seeds[0])).display()
                )
            })?;
        }
        Ok(())
    });
}
