//! The checks that `gpusafe-ptx` writes, run in the evaluator.

mod flow;
mod library;
mod optimiser;
mod random;
mod variants;
mod windows;
