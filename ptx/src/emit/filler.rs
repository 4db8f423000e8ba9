//! Keeps warps reconverging after loops whose checks can end the thread.
//!
//! When every way out of a loop leads to the end of the kernel, ptxas lets the warp meet again on
//! the one with the most code behind it. That must be the program's own, and not a cold path. So
//! the kernel's end is given more instructions than any cold path has, which never run.

use super::Writer;
use super::code::emit;
use crate::ir::{InstId, LabelKind, Operand};

/// More than the instructions that a cold path spends on one check.
const INSTRUCTIONS_PER_CHECK: usize = 24;
const END: &str = "$gs_end";

impl Writer<'_, '_, '_> {
    /// Whether this copy needs filler.
    pub(super) fn halts_in_loop(&self) -> bool {
        let analysis = self.analysis;
        let in_loop = |inst| {
            analysis
                .flow
                .loops
                .innermost(analysis.flow.cfg.block_of(inst))
                .is_some()
        };
        let mut checked = analysis
            .accesses
            .iter()
            .filter(|&(id, _)| self.check(id).is_some());
        analysis.function.is_kernel
            && checked.any(|(_, access)| in_loop(access.inst) && self.halts(access.inst))
    }

    /// An instruction that leads to the kernel's end, as it must be written with filler. Early
    /// returns bypass it, so that they cost the rest of the warp nothing.
    pub(super) fn ending(&self, inst: InstId) -> Option<String> {
        self.filler?;
        let body = self.analysis.body;
        let is_return = |at: InstId| {
            body.instructions
                .get(at.index())
                .is_some_and(|last| last.opcode == "ret" && last.guard.is_none())
        };
        match (body[inst].guard, &body[inst].operands[..]) {
            (None, _) if is_return(inst) => Some(format!("bra {END};")),
            (Some(guard), &[Operand::Label(to)]) if matches!(body[to].kind, LabelKind::Code(at) if is_return(at)) => {
                Some(format!("@{} ret;", self.names.guard(guard)))
            }
            _ => None,
        }
    }

    pub(super) fn write_filler(&mut self) {
        let Some(checks) = self.filler else { return };
        self.code.place(END);
        let (blocks, always) = (
            self.code.compute(32, "mov.u32", format_args!("%nctaid.x")),
            self.code.predicate(),
        );
        emit!(self.code, "setp.ne.u32 {always}, {blocks}, 0;");
        emit!(self.code, "@{always} ret;");
        for _ in 0..checks {
            emit!(
                self.code,
                "{}",
                ["pmevent 0;"; INSTRUCTIONS_PER_CHECK].join(" ")
            );
        }
        emit!(self.code, "ret;");
    }
}
