//! The access table: which bytes each instruction touches.

use smallvec::{SmallVec, smallvec};

use crate::Operation;
use crate::id::index_type;
use crate::syntax::{Body, InstId, Instruction, Operand, RegId, StateSpace};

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
    /// Lists the accesses of a body. Parameters, textures and prefetches cannot stray, and are left out.
    pub fn new(body: &Body<'a>) -> Self {
        let mut accesses = Self::default();
        let constants = &constants(body);
        for (inst, instruction) in body.iter() {
            match (Decoder {
                body,
                constants,
                inst,
                instruction,
            })
            .decode()
            {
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

/// For each register, the integer that is all it is ever given.
fn constants(body: &Body<'_>) -> Vec<Option<i64>> {
    let mut constants = vec![None; body.registers.len()];
    let mut written = vec![false; body.registers.len()];
    for instruction in &body.instructions {
        let constant = match (
            instruction.opcode,
            instruction.guard,
            &instruction.operands[..],
        ) {
            ("mov", None, [Operand::Register(_), from]) => from.int(),
            _ => None,
        };
        for register in instruction.writes() {
            let again = std::mem::replace(&mut written[register.index()], true);
            constants[register.index()] = constant.filter(|_| !again);
        }
    }
    constants
}

type Found<'a> = SmallVec<[Access<'a>; 2]>;

struct Decoder<'d, 'a> {
    body: &'d Body<'a>,
    constants: &'d [Option<i64>],
    inst: InstId,
    instruction: &'d Instruction<'a>,
}

impl<'a> Decoder<'_, 'a> {
    fn decode(&self) -> Option<Found<'a>> {
        let instruction = self.instruction;
        let bracketed =
            |operand: &Operand<'_>| matches!(operand, Operand::Address(..) | Operand::Indexed(_));
        if !instruction.operands.iter().any(bracketed) {
            let by_descriptor = instruction.opcode == "wgmma" && instruction.has("mma_async");
            return (!by_descriptor).then(Found::new);
        }
        let only = |access: Option<Access<'a>>| Some(smallvec![access?]);
        match instruction.opcode {
            "ld" | "st" if instruction.space() == StateSpace::Param => Some(Found::new()),
            "ld" | "ldu" => only(self.typed(Operation::Read)),
            "st" if instruction.has("bulk") => {
                only(self.nth(0, instruction.space(), self.sized(1)?, 8, Operation::Write))
            }
            "st" => only(self.typed(Operation::Write)),
            "atom" | "red" => only(self.typed(Operation::Atomic)),
            "ldmatrix" => only(self.matrix_row(Operation::Read)),
            "stmatrix" => only(self.matrix_row(Operation::Write)),
            "wmma" => only(self.tile()),
            "mbarrier" => only(self.barrier(0, instruction.space())),
            "cp" if instruction.has("prefetch") => Some(Found::new()),
            "cp" if instruction.has("tensor") || instruction.has("cp_mask") => None,
            "cp" if instruction.has("bulk") => self.bulk_copy(),
            "cp" if instruction.has("mbarrier") => only(self.barrier(0, instruction.space())),
            "cp" => self.copy(),
            "tex" | "tld4" | "txq" | "suld" | "sust" | "sured" | "suq" | "prefetch"
            | "prefetchu" | "applypriority" | "createpolicy" | "fence" => Some(Found::new()),
            _ => None,
        }
    }

    /// The access through the `n`th address among the operands.
    fn nth(
        &self,
        n: usize,
        space: StateSpace,
        length: Length,
        align: u32,
        operation: Operation,
    ) -> Option<Access<'a>> {
        let mut addresses = self
            .instruction
            .operands
            .iter()
            .filter_map(|operand| match operand {
                Operand::Address(base, offset) => Some(((**base).clone(), *offset)),
                _ => None,
            });
        let (base, offset) = addresses.nth(n)?;
        let usable = base
            .register()
            .is_none_or(|register| self.is_scalar(register));
        (usable && i32::try_from(offset).is_ok()).then_some(Access {
            inst: self.inst,
            space,
            base,
            offset,
            length,
            align,
            operation,
            condition: Condition::Always,
        })
    }

    fn is_scalar(&self, register: RegId) -> bool {
        let register = &self.body[register];
        register.ty.is_integer() && register.lanes == 1 && matches!(register.ty.bits, 32 | 64)
    }

    /// The length that an operand gives.
    fn sized(&self, operand: usize) -> Option<Length> {
        let operand = self.instruction.operands.get(operand)?;
        let constant = operand
            .int()
            .or_else(|| self.constants[operand.register()?.index()]);
        match *operand {
            _ if constant.is_some_and(|bytes| (0..1 << 24).contains(&bytes)) => {
                u32::try_from(constant?).ok().map(Length::Fixed)
            }
            Operand::Register(register) if self.is_scalar(register) => Some(Length::Scaled {
                register,
                scale: 1,
                constant: 0,
            }),
            _ => None,
        }
    }

    fn typed(&self, operation: Operation) -> Option<Access<'a>> {
        let bytes = self.instruction.ty()?.bytes() * self.instruction.lanes();
        self.nth(
            0,
            self.instruction.space(),
            Length::Fixed(bytes),
            bytes,
            operation,
        )
    }

    fn barrier(&self, n: usize, space: StateSpace) -> Option<Access<'a>> {
        let operation = match self.instruction.modifiers().next()? {
            "init" | "inval" => Operation::Write,
            "test_wait" | "try_wait" => Operation::Read,
            _ => Operation::Atomic,
        };
        self.nth(n, space, Length::Fixed(8), 8, operation)
    }

    /// Each of the first lanes of a warp names one 16-byte row.
    fn matrix_row(&self, operation: Operation) -> Option<Access<'a>> {
        let instruction = self.instruction;
        let matrices = instruction
            .modifiers()
            .find_map(|modifier| modifier.strip_prefix('x')?.parse::<u8>().ok())?;
        let lanes = u32::from(matrices) * if instruction.has("m16n16") { 16 } else { 8 };
        let condition = if lanes < 32 {
            Condition::LaneBelow(lanes)
        } else {
            Condition::Always
        };
        Some(Access {
            condition,
            ..self.nth(0, instruction.space(), Length::Fixed(16), 16, operation)?
        })
    }

    /// From the first to the last element of a `wmma` tile.
    fn tile(&self) -> Option<Access<'a>> {
        let instruction = self.instruction;
        let (m, n, k) = instruction.modifiers().find_map(|modifier| {
            let (m, rest) = modifier.strip_prefix('m')?.split_once('n')?;
            let (n, k) = rest.split_once('k')?;
            Some((
                m.parse::<u8>().ok()?,
                n.parse::<u8>().ok()?,
                k.parse::<u8>().ok()?,
            ))
        })?;
        let (rows, columns) = match instruction.modifiers().nth(1)? {
            "a" => (m, k),
            "b" => (k, n),
            _ => (m, n),
        };
        let (lines, width) = if instruction.has("col") {
            (columns, rows)
        } else {
            (rows, columns)
        };
        let element = instruction.ty()?.bytes();
        let (scale, constant) = (
            u32::from(lines.checked_sub(1)?) * element,
            u32::from(width) * element,
        );
        let stride = if instruction.operands.len() > 2 {
            self.sized(2)?
        } else {
            Length::Fixed(width.into())
        };
        let length = match stride {
            Length::Fixed(stride) => {
                Length::Fixed(stride.checked_mul(scale)?.checked_add(constant)?)
            }
            Length::Scaled { register, .. } | Length::AtMost(register, _) => Length::Scaled {
                register,
                scale,
                constant,
            },
        };
        let operation = if instruction.has("store") {
            Operation::Write
        } else {
            Operation::Read
        };
        self.nth(0, instruction.space(), length, element, operation)
    }

    /// `cp.async`, which may read fewer bytes than it writes.
    fn copy(&self) -> Option<Found<'a>> {
        let operands = &self.instruction.operands;
        let bytes = u32::try_from(operands.get(2)?.int()?)
            .ok()
            .filter(|bytes| bytes.is_power_of_two())?;
        let to = self.nth(
            0,
            StateSpace::Shared,
            Length::Fixed(bytes),
            bytes,
            Operation::Write,
        )?;
        let mut from = self.nth(
            1,
            StateSpace::Global,
            Length::Fixed(bytes),
            bytes,
            Operation::Read,
        )?;
        let policies = usize::from(self.instruction.has("L2::cache_hint"));
        match operands[..operands.len() - policies].get(3) {
            None => {}
            Some(Operand::Int(0)) => return Some(smallvec![to]),
            Some(Operand::Int(_)) => from.length = self.sized(3)?,
            Some(&Operand::Register(size)) if self.is_scalar(size) => {
                from.length = Length::AtMost(size, bytes)
            }
            Some(&Operand::Register(ignore)) => {
                from.condition = Condition::Predicate(ignore, false)
            }
            Some(&Operand::Not(wanted)) => from.condition = Condition::Predicate(wanted, true),
            Some(_) => return None,
        }
        Some(smallvec![to, from])
    }

    fn bulk_copy(&self) -> Option<Found<'a>> {
        let mut spaces = self.instruction.spaces();
        let (to, from, length) = (spaces.next()?, spaces.next()?, self.sized(2)?);
        let operation = if self.instruction.has("reduce") {
            Operation::Atomic
        } else {
            Operation::Write
        };
        let mut found: Found<'a> = smallvec![
            self.nth(0, to, length, 16, operation)?,
            self.nth(1, from, length, 16, Operation::Read)?
        ];
        found.extend(self.barrier(2, to));
        Some(found)
    }
}
