//! What is remembered so that a finding can name it. Makes no CUDA call.

mod allocation_nodes;
mod launches;
mod writes;

use parking_lot::Mutex;

pub use allocation_nodes::{PADDING, padded, unpadded};
pub use launches::{Invocation, Launched, Pointers, Work};
pub use writes::Read;

#[derive(Default)]
pub struct History {
    pub launches: Mutex<launches::Launches>,
    pub allocation_nodes: allocation_nodes::AllocationNodes,
    pub writes: writes::Writes,
}
