//! Reads CUDA binaries and adds exact bounds checks to their PTX. Pure: no GPU and no I/O.

pub mod access;
mod api;
pub mod container;
#[cfg(any(test, feature = "eval"))]
pub mod eval;
pub mod flow;
mod id;
pub mod syntax;
pub mod device;

pub use api::*;
