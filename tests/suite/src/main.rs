//! Runs the test programs of gpusafe on a GPU.

fn main() {}
