//! Keeps a pointer's tag while it is a local address.
//!
//! Compilers turn a generic pointer into a local one, move it, and turn it back. The result must
//! compare with the original as it did before. So each register on such a path has a shadow that
//! holds its delta: the tagged pointer less the plain one.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::device::frames::{Frame, upstream};
use crate::ir::{Body, Instruction, Operand, RegId, StateSpace};

/// The registers of a function that have a shadow.
pub(super) struct Shadows(FxHashSet<RegId>);

impl Shadows {
    pub fn new(body: &Body<'_>, frame: &Frame) -> Self {
        let is_wide = |id: &RegId| body[*id].ty.bits == 64 && body[*id].lanes == 1;
        let mut sources = FxHashMap::<RegId, Vec<RegId>>::default();
        let mut converted = Vec::new();
        for (id, inst) in body.iter() {
            let Some(to) = inst.operands.first().and_then(Operand::register) else {
                continue;
            };
            if is_from_local(inst) && Some(to) != frame.generic {
                converted.extend(inst.operands[1].register().filter(is_wide));
            } else if frame.array_at(id).is_none() {
                let from = carried(inst).iter().filter_map(Operand::register);
                sources.entry(to).or_default().extend(from.filter(is_wide));
            }
        }
        Self(upstream(&sources, converted))
    }

    /// The name of a register's shadow, if it has one.
    pub fn of(&self, register: RegId) -> Option<String> {
        self.0
            .contains(&register)
            .then(|| format!("%gs_shadow{}", register.0))
    }

    /// The names of all shadows.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let mut registers: Vec<_> = self.0.iter().copied().collect();
        registers.sort_unstable();
        registers
            .into_iter()
            .filter_map(|register| self.of(register))
    }

    /// What does to the shadow `to` as `inst` does to its register, without a guard.
    pub fn follow(&self, body: &Body<'_>, inst: &Instruction<'_>, to: &str) -> String {
        let delta = |operand: &Operand<'_>| {
            operand
                .register()
                .and_then(|id| self.of(id))
                .unwrap_or_else(|| "0".into())
        };
        match (inst.opcode, carried(inst), inst.operands.last()) {
            ("selp", [yes, no], Some(Operand::Register(which))) => {
                format!(
                    "selp.b64 {to}, {}, {}, {};",
                    delta(yes),
                    delta(no),
                    body[*which].name
                )
            }
            ("sub", [a, b], _) => format!("sub.s64 {to}, {}, {};", delta(a), delta(b)),
            // Both lie in one array, or one is an offset and has no delta.
            ("min" | "max", [a, b], _) => format!("or.b64 {to}, {}, {};", delta(a), delta(b)),
            (_, [a, b], _) => format!("add.s64 {to}, {}, {};", delta(a), delta(b)),
            (_, [only], _) => format!("mov.b64 {to}, {};", delta(only)),
            _ => format!("mov.b64 {to}, 0;"),
        }
    }
}

/// Whether it is a `cvta.local`.
pub(super) fn is_from_local(inst: &Instruction<'_>) -> bool {
    inst.opcode == "cvta"
        && inst.space() == StateSpace::Local
        && !inst.has("to")
        && inst.operands.len() == 2
}

/// The operands that may be the pointer which an instruction's result is made from.
fn carried<'i, 'a>(inst: &'i Instruction<'a>) -> &'i [Operand<'a>] {
    match (inst.opcode, &inst.operands[..]) {
        ("and", [_, _, Operand::Int(0..)]) => &[],
        ("mov" | "add" | "sub" | "and" | "or" | "xor" | "min" | "max", [_, from @ ..])
        | ("selp", [_, from @ .., _])
        | ("mad", [_, _, _, from @ ..]) => from,
        _ => &[],
    }
}
