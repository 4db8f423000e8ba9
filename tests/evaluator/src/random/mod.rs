//! Seeded random kernels and launches, to show that a removed check never hides a bug.
//!
//! A [`Kernel`] is a small program that prints as PTX in nvcc's manner, or as CUDA for nvcc itself.
//! A [`Setup`] fits buffers tightly around what it touches, then often cuts one a little short.

mod cuda;
mod generate;
mod kernel;
mod ptx;
mod setup;
mod tape;
mod trial;

pub use kernel::{Kernel, SHARED_WORDS};
pub use setup::{Buffer, Setup};
pub use tape::{Tape, shrink};
pub use trial::{SEEDS_VARIABLE, Tally, seeds, varied_options};

#[cfg(test)]
mod tests {
    use super::*;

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
}
