//! Finds the arrays in a function's frame.
//!
//! nvcc and clang put them all in one `__local_depot`, whose address is `%SPL`, or `%SP` in generic
//! form. Each array starts at an `add.u64` of a constant to one of those; other arithmetic on
//! pointers is signed. An array ends where the next begins, so its padding counts as part of it,
//! and arrays that share their place (as their lifetimes do not overlap) count as the largest.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::ir::{Body, InstId, Instruction, Operand, RegId, StateSpace, SymbolKind};

/// One array, or any other variable whose address is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Array {
    /// Bytes from the start of the depot.
    pub offset: u64,
    /// Its size, with padding.
    pub size: u64,
}

/// The local memory of one function.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    /// The depot, as an index into [`Body::variables`].
    pub(crate) depot: Option<usize>,
    /// The register that holds the depot's generic address.
    pub(crate) generic: Option<RegId>,
    /// The instructions that compute the start of an array.
    starts: FxHashMap<InstId, Array>,
    /// The function has an `alloca`.
    dynamic: bool,
}

impl Frame {
    /// Finds the arrays. A depot that is used in any unfamiliar way has none.
    pub fn new(body: &Body<'_>) -> Self {
        let dynamic = has_alloca(body);
        Self {
            dynamic,
            ..Self::split(body).unwrap_or_default()
        }
    }

    /// The array whose address, local or generic, an instruction computes.
    pub fn array_at(&self, inst: InstId) -> Option<Array> {
        self.starts.get(&inst).copied()
    }

    pub(super) fn has_arrays(&self) -> bool {
        self.dynamic || !self.starts.is_empty()
    }

    fn split(body: &Body<'_>) -> Option<Self> {
        let depot = body.variables.iter().position(|variable| {
            variable.space == StateSpace::Local && variable.name.starts_with("__local_depot")
        })?;
        let bytes = body.variables[depot].size?;
        let (mut local, mut generic) = (None, None);
        let mut offsets = Vec::new();
        for (id, inst) in body.iter() {
            let is_base = |operand: &Operand<'_>| match operand {
                Operand::Symbol(symbol, _) => symbol.kind == SymbolKind::Body(depot),
                other => other
                    .register()
                    .is_some_and(|own| [local, generic].contains(&Some(own))),
            };
            match (inst.mnemonic, &inst.operands[..]) {
                ("mov.u64", [Operand::Register(to), _]) if body[*to].name == super::ARRAY => {}
                ("mov.u64" | "mov.b64", [Operand::Register(to), from @ Operand::Symbol(_, 0)])
                    if local.is_none() && is_base(from) =>
                {
                    local = Some(*to)
                }
                ("cvta.local.u64", [Operand::Register(to), from])
                    if generic.is_none() && is_base(from) =>
                {
                    generic = Some(*to)
                }
                ("add.u64", [to @ Operand::Register(_), from, Operand::Int(offset)])
                    if is_base(from) && !is_base(to) =>
                {
                    offsets.push((id, u64::try_from(*offset).ok().filter(|&at| at < bytes)?));
                }
                _ if uses_as_value(inst, is_base) => return None,
                _ => {}
            }
        }
        let bounds: BTreeSet<u64> = offsets.iter().map(|&(_, offset)| offset).collect();
        let array = |offset: u64| {
            let end = bounds.range(offset + 1..).next().unwrap_or(&bytes);
            Array {
                offset,
                size: end - offset,
            }
        };
        let starts = offsets
            .into_iter()
            .map(|(id, offset)| (id, array(offset)))
            .collect();
        Some(Self {
            depot: Some(depot),
            generic,
            starts,
            dynamic: false,
        })
    }
}

/// Whether an instruction names a matching operand anywhere but as the base of an address.
fn uses_as_value(inst: &Instruction<'_>, matches: impl Fn(&Operand<'_>) -> bool) -> bool {
    let mut found = false;
    for operand in &inst.operands {
        if !matches!(operand, Operand::Address(..)) {
            operand.for_each_leaf(&mut |leaf| found |= matches(leaf));
        }
    }
    found
}

pub(crate) fn has_alloca(body: &Body<'_>) -> bool {
    body.instructions.iter().any(|inst| inst.opcode == "alloca")
}
