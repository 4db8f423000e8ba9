//! Building and running CUDA test programs: what the GPU suite and the benchmark have in common.

pub mod gpu;
pub mod nvcc;
pub mod parallel;
pub mod process;
