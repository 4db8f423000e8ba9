//! Finding, building and running CUDA test programs, for the GPU suite and other test tools.

pub mod case;
pub mod catalog;
pub mod gpu;
pub mod nvcc;
pub mod parallel;
pub mod process;
