//! How freely an instruction can be moved, and what may be moved past it.

use crate::ir::{Instruction, Operand, StateSpace, Symbol, SymbolKind, TypeKind};

/// What an instruction does besides writing its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// Nothing, and it may be moved: the stuff of addresses.
    Pure,
    /// Nothing to memory, but it stays where it is.
    Fixed,
    /// A weak load; `None` from memory that no kernel writes.
    Load(Option<StateSpace>),
    /// A weak store.
    Store(StateSpace),
    /// Anything else, which no load may pass.
    Fence,
    /// It may not return, so what follows may not even be checked before it.
    Stop,
}

const MOVABLE: [&str; 27] = [
    "add", "sub", "mul", "mad", "mul24", "mad24", "div", "rem", "neg", "abs", "min", "max", "and",
    "or", "xor", "not", "lop3", "shl", "shr", "shf", "bfe", "bfi", "prmt", "popc", "clz", "brev",
    "cvta",
];
/// Movable whatever their type, since they never fuse with anything.
const MOVABLE_FLOAT: [&str; 5] = ["mov", "cvt", "setp", "selp", "set"];
const REGISTERS_ONLY: [&str; 22] = [
    "fma", "rcp", "sqrt", "rsqrt", "sin", "cos", "lg2", "ex2", "tanh", "copysign", "testp", "addc",
    "subc", "madc", "dp4a", "dp2a", "bfind", "mma", "shfl", "vote", "ldmatrix", "isspacep",
];
const ORDERED: [&str; 6] = ["volatile", "relaxed", "acquire", "release", "mmio", "async"];
const STEADY_SPECIALS: [&str; 5] = ["%tid", "%ntid", "%ctaid", "%nctaid", "%laneid"];

impl Effect {
    pub fn of(instruction: &Instruction<'_>) -> Self {
        let opcode = instruction.opcode;
        let weak = !instruction
            .modifiers()
            .any(|modifier| ORDERED.contains(&modifier));
        let space = instruction.space();
        match opcode {
            "call" => Self::Stop,
            "ld" | "st" if space == StateSpace::Param => {
                let own = matches!(instruction.operands.get(1), Some(Operand::Address(base, _))
                    if matches!(**base, Operand::Symbol(Symbol { kind: SymbolKind::Param(_), .. }, _)));
                if own { Self::Pure } else { Self::Fixed }
            }
            "ld" | "ldu" if weak => Self::Load(
                Some(space).filter(|_| space != StateSpace::Const && !instruction.has("nc")),
            ),
            "st" if weak && !instruction.has("bulk") => Self::Store(space),
            _ if MOVABLE_FLOAT.contains(&opcode) => {
                if instruction.operands.iter().any(is_unsteady) {
                    Self::Fence
                } else {
                    Self::Pure
                }
            }
            _ if MOVABLE.contains(&opcode) => {
                let float = instruction.types().any(|ty| ty.kind == TypeKind::Float);
                if float || instruction.has("cc") {
                    Self::Fixed
                } else {
                    Self::Pure
                }
            }
            _ if REGISTERS_ONLY.contains(&opcode) => Self::Fixed,
            _ => Self::Fence,
        }
    }
}

fn is_unsteady(operand: &Operand<'_>) -> bool {
    matches!(operand, Operand::Special(name) if !STEADY_SPECIALS.iter().any(|steady| name.starts_with(steady)))
}

/// Whether ptxas turns the instruction into code with branches.
pub(super) fn splits_block(instruction: &Instruction<'_>) -> bool {
    match (instruction.opcode, instruction.ty()) {
        ("call", _) => true,
        ("bar" | "barrier" | "membar" | "fence", _) => instruction.guard.is_some(),
        _ if instruction
            .operands
            .iter()
            .any(|operand| matches!(operand, Operand::Address(..) | Operand::Indexed(_))) =>
        {
            instruction.guard.is_some()
        }
        ("div" | "rem", Some(ty)) if ty.is_integer() => {
            ty.bits != 32 || ty.kind != TypeKind::Unsigned
        }
        ("div" | "rcp" | "sqrt", _) => !instruction.has("approx") && !instruction.has("full"),
        _ => false,
    }
}

/// Whether addresses in two spaces can name the same byte.
pub(super) fn may_alias(a: StateSpace, b: StateSpace) -> bool {
    let any = |space| matches!(space, StateSpace::Generic | StateSpace::SharedCluster);
    a == b || any(a) || any(b)
}
