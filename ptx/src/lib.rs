//! Adds exact bounds checks to the PTX of CUDA kernels. Pure: no GPU and no I/O.

pub mod access;
pub mod analysis;
mod api;
pub mod device;
mod emit;
pub mod flow;
mod id;
pub mod ir;
mod launch;
mod link;
mod passes;
mod pipeline;
mod plan;
pub mod range;
pub mod roots;
pub mod split;

pub use api::*;
pub use launch::Layout;
pub use link::{Link, Unit};
pub use passes::padding::PADDING_BYTES;
pub use pipeline::{Error, instrument, plan};
pub use plan::register_cap;
