//! Runs CUDA programs under gpusafe.

fn main() {}
