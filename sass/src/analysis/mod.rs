//! What can be known of a kernel without running it.

mod blocks;
mod liveness;
mod roots;
mod swaps;
mod transfer;
mod value;

pub use blocks::Blocks;
pub use liveness::{busy, live};
pub use roots::{Address, Addresses, Root};
pub use value::{Known, Origin, RootSet, Rounding, Source, Value};
