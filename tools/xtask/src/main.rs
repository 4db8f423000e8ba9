//! Development tasks of gpusafe.

fn main() {}
