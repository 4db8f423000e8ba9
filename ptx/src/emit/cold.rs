//! The cold path of a wave: asks about each access, and performs the legal ones.

use gpusafe_uapi::device::Space;
use rustc_hash::FxHashMap;

use super::Writer;
use super::code::emit;
use super::hot::compared_space;
use crate::access::AccessId;
use crate::device::{self, Failed};
use crate::plan::{Check, Placement};
use crate::roots::Root;
use crate::syntax::{InstId, Instruction, StateSpace};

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
        if self.analysis.module.version >= (9, 0) {
            emit!(self.code, ".pragma \"frequency 1\";");
        }
        for &(inst, placement) in checked {
            let flag = lost
                .get(&inst)
                .cloned()
                .unwrap_or_else(|| self.code.predicate());
            emit!(self.code, "mov.pred {flag}, 0;");
            for (access, check) in self.checks(inst) {
                self.ask(access, check, placement == Placement::Fatal, &flag);
            }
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

    /// Sets `lost` if an access happens and is a bug.
    fn ask(&mut self, id: AccessId, check: &Check, fatal: bool, lost: &str) {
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
        emit!(self.code, "@!{legal} mov.pred {lost}, 1;");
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
        emit!(self.code, "@{runs} {}", self.names.unguarded(instruction));
        for id in instruction.writes() {
            let (register, name) = (&self.analysis.body[id], self.names.register(id));
            match register.ty.bits {
                bits if register.lanes > 1 => {
                    let zeros = vec!["0"; register.lanes as usize].join(", ");
                    emit!(
                        self.code,
                        "@{lost} mov.v{}.b{bits} {name}, {{{zeros}}};",
                        register.lanes
                    );
                }
                8 => emit!(self.code, "@{lost} cvt.u8.u16 {name}, 0;"),
                128 => {
                    let zero = self.code.compute(64, "mov.b64", format_args!("0"));
                    emit!(self.code, "@{lost} mov.b128 {name}, {{{zero}, {zero}}};");
                }
                bits => emit!(self.code, "@{lost} mov.b{bits} {name}, 0;"),
            }
        }
    }
}
