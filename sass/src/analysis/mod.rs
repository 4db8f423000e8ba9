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
pub use value::{Array, Known, Origin, RootSet, Rounding, Source, Value};

/// Fails once an analysis has passed over the whole code too often.
fn limit_passes(passes: usize) -> Result<(), crate::Refusal> {
    const MAX_PASSES: usize = 200;
    if passes > MAX_PASSES {
        Err(crate::Refusal::Limit("nested loops"))
    } else {
        Ok(())
    }
}
