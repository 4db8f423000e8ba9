//! Reads CUDA binaries and adds exact bounds checks to their PTX. Pure: no GPU and no I/O.

mod api;
pub mod container;

pub use api::*;
