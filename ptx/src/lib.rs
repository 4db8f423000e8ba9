//! Adds exact bounds checks to the PTX of CUDA kernels. Pure: no GPU and no I/O.

pub mod access;
pub mod analysis;
mod api;
pub mod device;
mod emit;
#[cfg(any(test, feature = "eval"))]
pub mod eval;
pub mod flow;
mod id;
mod instrument;
mod launch;
mod plan;
pub mod range;
pub mod roots;
pub mod split;
pub mod syntax;
mod text;

pub use api::*;
pub use instrument::{Error, Link, Unit, instrument};
pub use launch::Layout;
pub use plan::register_cap;
