//! Recognises code that may wait for another kernel or for the host.

use crate::analysis::Analysis;
use crate::ir::{InstId, StateSpace};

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
}
