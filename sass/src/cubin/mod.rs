//! Takes one kernel out of a cubin, and writes its checked form as a cubin of its own or into that one.

mod attributes;
mod changes;
mod elf;
mod extend;
mod kernel;
mod relocations;
mod write;

pub use changes::Changes;
pub use extend::extend;
pub use kernel::{
    Kernel, MAX_INSTRUCTIONS, is_device_runtime, is_device_runtime_kernel, offset_of,
};
pub use relocations::{Link, Relocation, Variable};
pub use write::write;

/// The bank that holds `__constant__` variables.
pub const VARIABLE_BANK: u8 = 3;
/// The bank that holds the addresses of variables and of the driver's functions.
pub const ADDRESS_BANK: u8 = 4;
