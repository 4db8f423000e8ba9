//! Recognises code that may wait for another kernel or for the host, or learn from them.

use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::flow::ValueId;
use crate::ir::{InstId, Operand, StateSpace, SymbolKind};

/// The qualifiers with which a load can see what another kernel has just written.
const FRESH: [&str; 5] = ["volatile", "relaxed", "acquire", "mmio", "cv"];

impl Analysis<'_, '_> {
    /// Whether it may read the same memory again and again until that changes. A device function
    /// needs no loop of its own for that.
    pub fn polls(&self) -> bool {
        let loop_of = |inst| self.flow.loops.innermost(self.flow.cfg.block_of(inst));
        (self.fresh_reads()).any(|inst| !self.function.is_kernel || loop_of(inst).is_some())
    }

    /// The instructions that can see what was written after the launch.
    pub fn fresh_reads(&self) -> impl Iterator<Item = InstId> {
        let ssa = &self.flow.ssa;
        self.flow.cfg.instructions().filter(move |&inst| {
            let own = &self.body[inst];
            let is_used =
                |value| !ssa.users(value).is_empty() || !ssa.merged_into(value).is_empty();
            matches!(own.space(), StateSpace::Global | StateSpace::Generic)
                && match own.opcode {
                    "ld" => FRESH.iter().any(|qualifier| own.has(qualifier)),
                    "atom" => ssa.results(inst).any(is_used),
                    _ => false,
                }
        })
    }

    /// Whether some address may be the distance between two objects away from its root, by what was
    /// read from memory. Only so can it reach an object that was made after the launch.
    pub fn loads_offsets(&self) -> bool {
        let ssa = &self.flow.ssa;
        let reads = (self.flow.cfg.instructions()).filter(|&inst| self.reads_memory(inst));
        let mut pending: Vec<ValueId> = reads.flat_map(|inst| ssa.results(inst)).collect();
        let mut is_loaded = vec![false; ssa.values.len()];
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut is_loaded[value.index()], true) {
                pending.extend(ssa.merged_into(value));
                pending.extend(ssa.users(value).iter().flat_map(|&user| ssa.results(user)));
            }
        }
        (self.accesses.list.iter().enumerate()).any(|(index, access)| {
            let provenance = self.roots.of(AccessId::new(index));
            provenance.is_some_and(|own| own.ambiguous)
                && (ssa.operand(access.inst, &access.base)).is_some_and(|at| is_loaded[at.index()])
        })
    }

    /// Whether it may give anything but the function's own parameters, and what is computed from registers.
    fn reads_memory(&self, inst: InstId) -> bool {
        let own = &self.body[inst];
        own.opcode == "call"
            || own.operands.iter().any(|operand| match operand {
                Operand::Address(base, _) => !matches!(
                    **base,
                    Operand::Symbol(symbol, _) if matches!(symbol.kind, SymbolKind::Param(_))
                ),
                _ => matches!(operand, Operand::Indexed(_)),
            })
    }
}
