//! Takes one kernel out of a cubin, and writes its checked form as a cubin of its own.

mod attributes;
mod elf;
mod kernel;
mod relocations;
mod write;

pub use kernel::{Kernel, MAX_INSTRUCTIONS, is_device_runtime, offset_of};
pub use relocations::{Link, Relocation, Variable};
pub use write::{Changes, write};

/// The bank that holds `__constant__` variables.
pub const VARIABLE_BANK: u8 = 3;
/// The bank that holds the addresses of variables and of the driver's functions.
pub const ADDRESS_BANK: u8 = 4;
