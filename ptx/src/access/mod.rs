//! The access table: which bytes each instruction touches.

mod decode;
mod descriptor;

use crate::Operation;
use crate::flow::Ssa;
use crate::id::index_type;
use crate::ir::{Body, InstId, Operand, RegId, StateSpace};
use decode::Decoder;
pub use descriptor::Descriptor;

index_type! {
    /// An index into [`Accesses::list`].
    AccessId;
}

/// One range of memory that an instruction touches. A copy has two.
#[derive(Clone, Debug)]
pub struct Access<'a> {
    /// The instruction. The access happens only if its guard holds.
    pub inst: InstId,
    /// The space of the address.
    pub space: StateSpace,
    /// A register, a symbol or an integer.
    pub base: Operand<'a>,
    /// Bytes from `base` to the first byte.
    pub offset: i64,
    /// How many bytes.
    pub length: Length,
    /// What the address must be a multiple of.
    pub align: u32,
    /// What it does to them.
    pub operation: Operation,
    /// What must hold, besides the guard, for the address to be used.
    pub condition: Condition,
    /// `base` is no address but a matrix descriptor, which holds this one.
    pub descriptor: Option<Box<Descriptor>>,
    /// The instruction goes on past these bytes, for a length that the code does not show.
    pub is_prefix: bool,
}

/// The bytes of an [`Access`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Length {
    /// Always this many.
    Fixed(u32),
    /// As many as a register says, but no more than this. With none, the address is not used.
    AtMost(RegId, u32),
    /// As many as a register says, times `scale`, plus `constant`.
    Scaled {
        /// The register.
        register: RegId,
        /// Bytes for each unit of the register.
        scale: u32,
        /// Further bytes.
        constant: u32,
    },
}

impl Length {
    /// The most that it can be, if that is known.
    pub fn limit(self) -> Option<u32> {
        match self {
            Self::Fixed(bytes) | Self::AtMost(_, bytes) => Some(bytes),
            Self::Scaled { .. } => None,
        }
    }
}

/// When an [`Access`] happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    /// Whenever its instruction runs.
    Always,
    /// Only in lanes below this one.
    LaneBelow(u32),
    /// Only if this predicate has this value.
    Predicate(RegId, bool),
}

/// The accesses of a function, in the order of their instructions.
#[derive(Clone, Debug, Default)]
pub struct Accesses<'a> {
    /// Those that are understood.
    pub list: Vec<Access<'a>>,
    /// Instructions that touch memory in a way that is not.
    pub opaque: Vec<InstId>,
}

impl<'a> Accesses<'a> {
    /// Lists the accesses of a body. Parameters, textures and prefetches are left out.
    pub fn new(body: &Body<'a>, ssa: &Ssa) -> Self {
        let mut accesses = Self::default();
        for (inst, instruction) in body.iter() {
            let decoder = Decoder {
                body,
                ssa,
                inst,
                instruction,
            };
            match decoder.decode() {
                Some(found) => accesses.list.extend(found),
                None => accesses.opaque.push(inst),
            }
        }
        accesses
    }

    /// The accesses with their ids.
    pub fn iter(&self) -> impl Iterator<Item = (AccessId, &Access<'a>)> {
        self.list
            .iter()
            .enumerate()
            .map(|(index, access)| (AccessId::new(index), access))
    }

    /// The accesses of one instruction.
    pub fn of(&self, inst: InstId) -> impl Iterator<Item = AccessId> + use<> {
        let start = self.list.partition_point(|access| access.inst < inst);
        let count = self.list[start..]
            .iter()
            .take_while(|access| access.inst == inst)
            .count();
        (start..start + count).map(AccessId::new)
    }
}

impl<'a> std::ops::Index<AccessId> for Accesses<'a> {
    type Output = Access<'a>;

    fn index(&self, id: AccessId) -> &Access<'a> {
        &self.list[id.index()]
    }
}
