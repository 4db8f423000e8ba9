//! Tests that need the real nvcc and ptxas, but no GPU. `cargo xtask test` provides them.

mod assemble;
mod container;
mod fusion;
mod idioms;
mod nvcc_shapes;
mod tools;
