//! Reads one instruction's accesses off its modifiers and operands.

use smallvec::{SmallVec, smallvec};

use super::descriptor::{Descriptor, Tile};
use super::{Access, Condition, Length};
use crate::Operation;
use crate::flow::Ssa;
use crate::ir::{Body, InstId, Instruction, Operand, RegId, StateSpace};

/// The bytes of a tensor map, and what its address is a multiple of.
const TENSOR_MAP: (u32, u32) = (128, 64);
/// The least that a copy through a tensor map moves.
const LEAST_BOX: u32 = 16;
/// The bytes of one `discard`.
const CACHE_LINE: u32 = 128;

type Found<'a> = SmallVec<[Access<'a>; 2]>;

pub(super) struct Decoder<'d, 'a> {
    pub body: &'d Body<'a>,
    pub ssa: &'d Ssa,
    pub inst: InstId,
    pub instruction: &'d Instruction<'a>,
}

fn has_brackets(operand: &Operand<'_>) -> bool {
    match operand {
        Operand::Expression(parts) => parts.iter().any(has_brackets),
        _ => matches!(operand, Operand::Address(..) | Operand::Indexed(_)),
    }
}

/// The base and offset of `[a+4]`, which a word such as `.unified` may follow.
fn address<'o, 'a>(operand: &'o Operand<'a>) -> Option<(&'o Operand<'a>, i64)> {
    match operand {
        Operand::Address(base, offset) => Some((base, *offset)),
        Operand::Expression(parts) => match &parts[..] {
            [first, Operand::Punctuation(".unified")] => address(first),
            _ => None,
        },
        _ => None,
    }
}

impl<'a> Decoder<'_, 'a> {
    /// `None` if the instruction touches memory in a way that is not understood.
    pub fn decode(&self) -> Option<Found<'a>> {
        let instruction = self.instruction;
        if instruction.opcode == "wgmma" && instruction.has("mma_async") {
            return self.matrices();
        } else if !instruction.operands.iter().any(has_brackets) {
            return Some(Found::new());
        }
        let space = instruction.space();
        let only = |access: Option<Access<'a>>| Some(smallvec![access?]);
        let signalling = |access: Option<Access<'a>>| {
            Some(
                [access?]
                    .into_iter()
                    .chain(self.barrier(1, space))
                    .collect(),
            )
        };
        let written = |n, space, (bytes, align)| {
            self.nth(n, space, Length::Fixed(bytes), align, Operation::Write)
        };
        match (
            instruction.opcode,
            instruction.modifiers().next().unwrap_or_default(),
        ) {
            ("ld" | "st", _) if space == StateSpace::Param => Some(Found::new()),
            ("ld" | "ldu", _) | ("multimem", "ld_reduce") => only(self.typed(Operation::Read)),
            ("st", "bulk") => only(self.nth(0, space, self.sized(1)?, 8, Operation::Write)),
            ("st", _) | ("multimem", "st") => signalling(self.typed(Operation::Write)),
            ("atom" | "red", _) | ("multimem", "red") => signalling(self.typed(Operation::Atomic)),
            ("clusterlaunchcontrol", "try_cancel") => signalling(self.typed(Operation::Write)),
            ("ldmatrix", _) => only(self.matrix_row(Operation::Read)),
            ("stmatrix", _) => only(self.matrix_row(Operation::Write)),
            ("wmma", _) => only(self.tile()),
            ("mbarrier", _) => only(self.barrier(0, space)),
            ("discard", _) => only(written(0, space, (CACHE_LINE, CACHE_LINE))),
            ("tensormap", "replace") => only(written(0, space, TENSOR_MAP)),
            ("tensormap", "cp_fenceproxy") => {
                let to = written(0, StateSpace::Global, TENSOR_MAP)?;
                let from = self.nth(1, StateSpace::Shared, to.length, to.align, Operation::Read)?;
                Some(smallvec![to, from])
            }
            // Compilers leave the space out of these, and pass a shared address all the same.
            ("tcgen05", "alloc") => only(written(0, StateSpace::Shared, (4, 4))),
            ("tcgen05", "commit") => only(self.barrier(0, StateSpace::SharedCluster)),
            ("cp", _) if instruction.has("prefetch") => Some(Found::new()),
            ("cp", _) if instruction.has("tensor") => self.tensor_copy(),
            ("cp", _) | ("multimem", "cp") if instruction.has("bulk") => self.bulk_copy(),
            ("cp", _) if instruction.has("mbarrier") => only(self.barrier(0, space)),
            ("cp", _) => self.copy(),
            (
                "tex" | "tld4" | "txq" | "suld" | "sust" | "sured" | "suq" | "prefetch"
                | "prefetchu" | "applypriority" | "createpolicy" | "fence",
                _,
            ) => Some(Found::new()),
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
        let mut addresses = self.instruction.operands.iter().filter_map(address);
        let (base, offset) = addresses.nth(n)?;
        self.at(base, offset, space, length, align, operation)
    }

    fn at(
        &self,
        base: &Operand<'a>,
        offset: i64,
        space: StateSpace,
        length: Length,
        align: u32,
        operation: Operation,
    ) -> Option<Access<'a>> {
        let usable = base
            .register()
            .is_none_or(|register| self.is_scalar(register));
        (usable && i32::try_from(offset).is_ok()).then_some(Access {
            inst: self.inst,
            space,
            base: base.clone(),
            offset,
            length,
            align,
            operation,
            condition: Condition::Always,
            descriptor: None,
            is_prefix: false,
        })
    }

    fn is_scalar(&self, register: RegId) -> bool {
        let register = &self.body[register];
        register.ty.is_integer() && register.lanes == 1 && matches!(register.ty.bits, 32 | 64)
    }

    /// The length that an operand gives.
    fn sized(&self, operand: usize) -> Option<Length> {
        let operand = self.instruction.operands.get(operand)?;
        let constant = operand.int().or_else(|| {
            let definition = self.ssa.defining(self.ssa.operand(self.inst, operand)?)?;
            match (
                self.body[definition].opcode,
                &self.body[definition].operands[..],
            ) {
                ("mov", [Operand::Register(_), from]) => from.int(),
                _ => None,
            }
        });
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
        let used = match operation {
            Operation::Read => u32::BITS - self.instruction.used_bytes.leading_zeros(),
            _ => bytes,
        };
        self.nth(
            0,
            self.instruction.space(),
            Length::Fixed(bytes.min(used)),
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

    /// The numbers of a modifier such as `m16n8k32`.
    fn shape(&self) -> Option<[u32; 3]> {
        self.instruction.modifiers().find_map(|modifier| {
            let (m, rest) = modifier.strip_prefix('m')?.split_once('n')?;
            let (n, k) = rest.split_once('k')?;
            let size = |text: &str| text.parse().ok().filter(|size| (1..=512).contains(size));
            Some([size(m)?, size(n)?, size(k)?])
        })
    }

    /// The factors of a `wgmma`. The first may lie in registers.
    fn matrices(&self) -> Option<Found<'a>> {
        let Instruction { operands, .. } = self.instruction;
        let [m, n, _] = self.shape()?;
        // Only 16-bit elements can be transposed. The last operands then tell which are.
        let can_transpose = self.instruction.types().skip(1).any(|ty| ty.bits == 16);
        let sparse = u32::from(self.instruction.has("sp"));
        let mut found = Found::new();
        for (index, lines, halves) in [(1, m, 1), (2, n, 1 + sparse)] {
            let base = operands.get(index)?;
            if matches!(base, Operand::Vector(_)) {
                continue;
            }
            let flag = &operands[operands.len().checked_sub(3 - index)?];
            let tile = Tile {
                lines,
                line_bytes: 32 * halves,
                is_transposed: can_transpose && flag.int()? != 0,
            };
            let value = self.ssa.operand(self.inst, base)?;
            let length = Length::Fixed(tile.span(self.body, self.ssa, value));
            found.push(Access {
                descriptor: Some(Box::new(Descriptor::new(self.body, self.ssa, value))),
                ..self.at(base, 0, StateSpace::Shared, length, 16, Operation::Read)?
            });
        }
        Some(found)
    }

    /// From the first to the last element of a `wmma` tile.
    fn tile(&self) -> Option<Access<'a>> {
        let instruction = self.instruction;
        let [m, n, k] = self.shape()?;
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
        let bits = match instruction.modifiers().next_back()? {
            "b1" => 1,
            "s4" | "u4" => 4,
            _ => instruction.ty()?.bits,
        };
        let (gaps, constant) = (lines - 1, width * bits / 8);
        let stride = if instruction.operands.len() > 2 {
            self.sized(2)?
        } else {
            Length::Fixed(width)
        };
        let length = match stride {
            Length::Fixed(stride) => {
                Length::Fixed((stride.checked_mul(gaps * bits)? / 8).checked_add(constant)?)
            }
            Length::Scaled { register, .. } | Length::AtMost(register, _) => Length::Scaled {
                register,
                scale: (bits >= 8).then_some(gaps * bits / 8)?,
                constant,
            },
        };
        let operation = if instruction.has("store") {
            Operation::Write
        } else {
            Operation::Read
        };
        self.nth(0, instruction.space(), length, bits.div_ceil(8), operation)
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

    /// The shared side of a copy through a tensor map, whose length only that map knows.
    fn tensor_copy(&self) -> Option<Found<'a>> {
        let (space, operation) = match self.instruction.space() {
            StateSpace::Global => (StateSpace::Shared, Operation::Read),
            space => (space, Operation::Write),
        };
        let start = Access {
            is_prefix: true,
            ..self.nth(0, space, Length::Fixed(LEAST_BOX), LEAST_BOX, operation)?
        };
        Some([start].into_iter().chain(self.barrier(1, space)).collect())
    }

    fn bulk_copy(&self) -> Option<Found<'a>> {
        // Bytes that the mask leaves out need not exist.
        (!self.instruction.has("cp_mask")).then_some(())?;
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
