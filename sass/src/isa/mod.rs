//! The instruction set of sm_80 to sm_90: what an instruction reads, writes and jumps to, and how
//! to encode the few that checks are made of.

mod access;
mod decode;
pub(crate) mod encode;
pub(crate) mod product;
mod registers;
mod table;
mod word;

pub use access::{Access, Space};
pub use decode::{Flow, Instruction, Operand};
pub use product::Tile;
pub use registers::{Predicate, RZ, Register, RegisterSet, URZ};
pub(crate) use table::{Timing, op};
pub use word::Word;

/// Bytes in one instruction.
pub const WORD_BYTES: u32 = 16;

/// A family of GPUs that share an encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// sm_80, sm_86, sm_87 and sm_89.
    Ampere,
    /// sm_90.
    Hopper,
}

impl Arch {
    /// The family of `sm_NN`, if its machine code is understood.
    pub fn of(sm: u32) -> Option<Self> {
        match sm {
            80 | 86 | 87 | 89 => Some(Self::Ampere),
            90 => Some(Self::Hopper),
            _ => None,
        }
    }

    /// Where a kernel's parameters start in constant bank 0.
    pub(crate) fn parameter_base(self) -> u32 {
        match self {
            Self::Ampere => 0x160,
            Self::Hopper => 0x210,
        }
    }

    /// Where that bank holds the generic address of the `__constant__` variables.
    pub(crate) fn constants_address(self) -> i32 {
        match self {
            Self::Ampere => 0x50,
            Self::Hopper => 0xd0,
        }
    }

    /// The predicates that it takes to compare addresses.
    pub(crate) fn wide_compare_predicates(self) -> usize {
        match self {
            Self::Ampere => 2,
            Self::Hopper => 1,
        }
    }

    /// The shared memory that the driver keeps in front of a block's own.
    pub(crate) fn reserved_shared_bytes(self) -> u32 {
        match self {
            Self::Ampere => 0,
            Self::Hopper => 0x400,
        }
    }
}

/// Where constant bank 0 holds a thread's first stack pointer.
pub const STACK_TOP: u32 = 0x28;
/// The register that holds the stack pointer.
pub const STACK_POINTER: u8 = 1;

/// The low and the high word of `value`.
pub(crate) fn halves(value: u64) -> [u32; 2] {
    [value & u64::from(u32::MAX), value >> 32].map(|half| half.try_into().unwrap_or_default())
}
