//! The cold path of a wave: asks about each access, and performs the legal ones.

use gpusafe_uapi::device::Space;
use rustc_hash::FxHashMap;

use super::Writer;
use super::code::emit;
use super::hot::compared_space;
use super::shelter::MARKS;
use crate::access::AccessId;
use crate::device::{self, Failed};
use crate::plan::{Check, Placement};
use crate::roots::Root;
use crate::syntax::{InstId, Instruction, RegId, StateSpace};

/// For each instruction that waits under a predicate, the one that is set if it must not run.
pub(super) type Lost = FxHashMap<InstId, String>;

impl Writer<'_, '_, '_> {
    /// Writes out of line the code that runs from `start` and comes back at `join`.
    pub(super) fn cold_path(
        &mut self,
        checked: &[(InstId, Placement)],
        lost: &Lost,
        [start, join]: [&str; 2],
    ) {
        let hot = std::mem::take(&mut self.code.text);
        self.code.place(start);
        // Predicates would not outlive the calls, so each verdict is a bit.
        let [before, after] = MARKS.map(|stem| self.code.label(stem));
        self.code.place(&before);
        let findings = self.code.compute(32, "mov.b32", format_args!("0"));
        for (bit, &(inst, placement)) in checked.iter().enumerate() {
            for (access, check) in self.checks(inst) {
                self.ask(
                    access,
                    check,
                    placement == Placement::Fatal,
                    (&findings, 1 << bit),
                );
            }
        }
        self.code.place(&after);
        for (bit, &(inst, placement)) in checked
            .iter()
            .enumerate()
            .filter(|(_, (_, how))| *how != Placement::Fatal)
        {
            let flag = lost
                .get(&inst)
                .cloned()
                .unwrap_or_else(|| self.code.predicate());
            let own =
                self.code
                    .compute(32, "and.b32", format_args!("{findings}, {}", 1_u32 << bit));
            emit!(self.code, "setp.ne.u32 {flag}, {own}, 0;");
            if placement == Placement::Moved {
                self.suppressible(&self.analysis.body[inst], &flag);
            }
        }
        emit!(self.code, "bra {join};");
        let cold = std::mem::replace(&mut self.code.text, hot);
        if let Some(scope) = self.cold.last_mut() {
            scope.push_str(&cold);
        }
    }

    /// Sets `bit` in the register `findings` if an access happens and is a bug.
    fn ask(&mut self, id: AccessId, check: &Check, fatal: bool, (findings, bit): (&str, u32)) {
        let access = &self.analysis.accesses[id];
        let skip = self.idle(self.activity(access)).map(|idle| {
            let skip = self.code.label("idle");
            emit!(self.code, "@{idle} bra {skip};");
            skip
        });
        let compared = compared_space(access, check.root);
        let mut address = self.address(access, check, check.offset, compared);
        let mut bounds = self.bounds(check.root, compared);
        if compared != StateSpace::Generic {
            // Keeps an address below its object there, though it has wrapped around.
            let distance =
                self.code
                    .compute(32, "sub.s32", format_args!("{address}, {}", bounds.base));
            let distance = self
                .code
                .compute(64, "cvt.s64.s32", format_args!("{distance}"));
            bounds = self.widened(bounds);
            address = self
                .code
                .compute(64, "add.s64", format_args!("{distance}, {}", bounds.base));
        }
        let failed = Failed {
            site: self.subject.sites.get(&id).copied().unwrap_or_default(),
            address: &address,
            length: &self.length(access, 64),
            align: access.align,
            space: match compared {
                StateSpace::Shared => Some(Space::Shared),
                StateSpace::Local => Some(Space::Local),
                StateSpace::Const => Some(Space::Constant),
                _ => (access.space == StateSpace::Global).then_some(Space::Global),
            },
            base: &bounds.base,
            size: &bounds.size,
            root: match check.root {
                Root::Variable { .. } | Root::SharedWindow => device::Root::Exact,
                _ if check.ambiguous => device::Root::Ambiguous,
                _ => device::Root::Pointer,
            },
            fatal,
        };
        let legal = self.code.predicate();
        self.library.verdict(&mut self.code.text, &failed, &legal);
        emit!(self.code, "@!{legal} or.b32 {findings}, {findings}, {bit};");
        if let Some(skip) = skip {
            self.code.place(&skip);
        }
    }

    /// Writes an instruction that gives zeros, and does nothing, if `lost` is set.
    pub(super) fn suppressible(&mut self, instruction: &Instruction<'_>, lost: &str) {
        let mut runs = format!("!{lost}");
        if let Some(guard) = instruction.guard {
            runs = self.code.predicate();
            emit!(
                self.code,
                "setp.eq.and.u32 {runs}, 0, 0, {};",
                self.names.guard(guard)
            );
            emit!(self.code, "@{lost} mov.pred {runs}, 0;");
        }
        // Zeros that come first tell ptxas that the old contents are dead.
        let reads = instruction.reads();
        let (early, late): (Vec<_>, Vec<_>) = instruction
            .writes()
            .into_iter()
            .partition(|to| instruction.guard.is_none() && !reads.contains(to));
        for register in early {
            self.clear(register, "");
        }
        emit!(self.code, "@{runs} {}", self.names.unguarded(instruction));
        for register in late {
            self.clear(register, &format!("@{lost} "));
        }
    }

    fn clear(&mut self, id: RegId, guard: &str) {
        let (register, name) = (&self.analysis.body[id], self.names.register(id));
        match register.ty.bits {
            bits if register.lanes > 1 => {
                let zeros = vec!["0"; register.lanes as usize].join(", ");
                emit!(
                    self.code,
                    "{guard}mov.v{}.b{bits} {name}, {{{zeros}}};",
                    register.lanes
                );
            }
            8 => emit!(self.code, "{guard}cvt.u8.u16 {name}, 0;"),
            128 => {
                let zero = self.code.compute(64, "mov.b64", format_args!("0"));
                emit!(self.code, "{guard}mov.b128 {name}, {{{zero}, {zero}}};");
            }
            bits => emit!(self.code, "{guard}mov.b{bits} {name}, 0;"),
        }
    }
}
