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
#[cfg(test)]
mod tests;
mod trial;

pub use kernel::Kernel;
pub use setup::{Buffer, Setup};
pub use tape::{Tape, shrink};
pub use trial::{SEEDS_VARIABLE, Tally, seeds, varied_options};
