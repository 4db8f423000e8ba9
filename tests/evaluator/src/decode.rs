//! Reads each instruction's modifiers once, before it runs.

use super::alu::{self, Compute};
use gpusafe_ptx::ir::{Instruction, StateSpace, Type, TypeKind};

/// An instruction, ready to run on its operands.
pub struct Decoded {
    pub action: Action,
    /// The type of its sources.
    pub ty: Type,
    pub space: StateSpace,
}

pub enum Action {
    Compute(Compute, Carries),
    /// Adds (or subtracts) with the carry flag: whether it reads it, and whether it sets it.
    Carry {
        subtract: bool,
        reads: bool,
        sets: bool,
    },
    Move,
    Select,
    ToGeneric,
    FromGeneric,
    IsSpace,
    Load,
    Store,
    Atomic(Compute),
    /// `cp.async`, which completes at once.
    Copy,
    Branch,
    Call,
    Return,
    Exit,
    Alloca,
    SaveStack,
    RestoreStack,
    /// Lets other threads run.
    Sleep,
    /// Needs other threads; see [`super::block`].
    Collective,
    /// Has no effect where memory is sequentially consistent.
    Nothing,
    Stop(&'static str),
}

/// Which source hands the object that it points into on to the result.
#[derive(Clone, Copy)]
pub enum Carries {
    None,
    First,
    /// The first, unless the second is a pointer too.
    Minuend,
    /// The one that is a pointer.
    Either,
    Third,
}

pub fn decode(inst: &Instruction<'_>) -> Decoded {
    let known =
        |action: Option<Action>| action.unwrap_or(Action::Stop("unknown to the interpreter"));
    let action = match inst.opcode {
        _ if inst.has("b128") || inst.has("bulk") => known(None),
        "mov" => Action::Move,
        "selp" => Action::Select,
        "cvta" if inst.has("to") => Action::FromGeneric,
        "cvta" => Action::ToGeneric,
        "isspacep" => Action::IsSpace,
        "ld" | "ldu" => Action::Load,
        "st" => Action::Store,
        "atom" | "red" => known(alu::atomic(inst).map(Action::Atomic)),
        "cp" if inst.operands.len() >= 3 => Action::Copy,
        "bra" | "brx" => Action::Branch,
        "call" => Action::Call,
        "ret" => Action::Return,
        "exit" => Action::Exit,
        "trap" | "brkpt" => Action::Stop("trap"),
        "alloca" => Action::Alloca,
        "stacksave" => Action::SaveStack,
        "stackrestore" => Action::RestoreStack,
        "nanosleep" => Action::Sleep,
        "bar" | "barrier" | "shfl" | "vote" | "match" | "redux" | "activemask" | "elect" => {
            Action::Collective
        }
        "membar" | "fence" | "prefetch" | "prefetchu" | "pmevent" | "griddepcontrol" | "cp" => {
            Action::Nothing
        }
        "add" | "sub" | "addc" | "subc" if inst.has("cc") || inst.opcode.ends_with('c') => {
            Action::Carry {
                subtract: inst.opcode.starts_with("sub"),
                reads: inst.opcode.ends_with('c'),
                sets: inst.has("cc"),
            }
        }
        opcode => {
            let carries = match opcode {
                "cvt" => Carries::First,
                "sub" => Carries::Minuend,
                "add" | "or" | "xor" => Carries::Either,
                "mad" => Carries::Third,
                _ => Carries::None,
            };
            known(alu::compute(inst).map(|compute| Action::Compute(compute, carries)))
        }
    };
    let ty = inst.ty().unwrap_or(Type {
        kind: TypeKind::Bits,
        bits: 64,
    });
    Decoded {
        action,
        ty,
        space: inst.space(),
    }
}
