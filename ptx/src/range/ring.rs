//! The instructions whose result is a polynomial of their operands, modulo its width.

use super::poly::Poly;
use crate::ir::{Body, Instruction, StateSpace, Type, TypeKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Copy,
    Add,
    Subtract,
    Multiply,
    MultiplyAdd,
    Negate,
    Complement,
    Scale(i64),
}

/// Such an instruction.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub kind: Kind,
    /// The type from which its first two operands are extended, if they are.
    narrow: Option<Type>,
}

/// The type of an instruction on scalar integers that neither saturates nor clamps.
pub fn integer_type(instruction: &Instruction<'_>) -> Option<Type> {
    let plain = |ty: &Type| ty.is_integer() && ty.bits <= 64;
    let special = instruction
        .modifiers()
        .any(|modifier| matches!(modifier, "sat" | "relu" | "pack"));
    instruction
        .ty()
        .filter(|_| !special && instruction.types().all(|ty| plain(&ty)))
}

pub fn is_signed(ty: Type) -> bool {
    ty.kind == TypeKind::Signed
}

/// An immediate as the signed number that its low `bits` make.
pub fn wrap(value: i64, bits: u32) -> i64 {
    (value << (64 - bits)) >> (64 - bits)
}

impl Ring {
    pub fn decode(body: &Body<'_>, instruction: &Instruction<'_>) -> Option<Self> {
        let ty = integer_type(instruction)?;
        let target = &body[instruction.operands.first()?.register()?];
        let low = instruction.has("lo") || instruction.has("wide");
        let (kind, operands) = match instruction.opcode {
            "mov" | "cvt" => (Kind::Copy, 1),
            // A global address is its own generic address.
            "cvta" if instruction.space() == StateSpace::Global => (Kind::Copy, 1),
            "add" => (Kind::Add, 2),
            "sub" => (Kind::Subtract, 2),
            "mul" if low => (Kind::Multiply, 2),
            "mad" if low => (Kind::MultiplyAdd, 3),
            "neg" => (Kind::Negate, 1),
            "not" => (Kind::Complement, 1),
            "shl" => {
                let shift = instruction
                    .operands
                    .get(2)?
                    .int()
                    .filter(|s| (0..63).contains(s))?;
                (Kind::Scale(1 << shift), 2)
            }
            _ => return None,
        };
        let bits = instruction.types().next()?.bits << u32::from(instruction.has("wide"));
        let fits = target.lanes == 1
            && target.ty.bits == bits
            && instruction.operands.len() == operands + 1;
        fits.then_some(Self {
            kind,
            narrow: (bits > ty.bits).then_some(ty),
        })
    }

    /// The type from which operand `index` is extended, if it is. The destination is operand 0.
    pub fn extends(self, index: usize) -> Option<Type> {
        self.narrow.filter(|_| index <= 2)
    }

    /// The result, given the operands after the destination.
    pub fn apply(self, operands: &[Poly]) -> Poly {
        match (self.kind, operands) {
            (Kind::Copy, [a]) => a.clone(),
            (Kind::Add, [a, b]) => a + b,
            (Kind::Subtract, [a, b]) => a - b,
            (Kind::Multiply, [a, b]) => a * b,
            (Kind::MultiplyAdd, [a, b, c]) => a * b + c,
            (Kind::Negate, [a]) => -a,
            (Kind::Complement, [a]) => -a - 1,
            (Kind::Scale(factor), [a, _]) => a * factor,
            _ => Poly::LOST,
        }
    }
}
