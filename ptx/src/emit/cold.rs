//! The cold path of a wave: asks about each access, and performs the legal ones.

use gpusafe_uapi::device::Space;
use rustc_hash::FxHashMap;

use super::CALL_LABELS;
use super::Writer;
use super::bounds::Bounds;
use super::code::emit;
use super::operands::compared_space;
use crate::access::AccessId;
use crate::device::{self, Failed, Library};
use crate::ir::{InstId, Instruction, RegId, StateSpace};
use crate::plan::{Check, Placement};
use crate::roots::Root;

/// For each instruction that waits under a predicate, the one that is set if it must not run.
pub(super) type Lost = FxHashMap<InstId, String>;

impl Writer<'_, '_, '_> {
    /// Writes code that control reaches only through the label `start`.
    pub(super) fn out_of_line(&mut self, start: &str, write: impl FnOnce(&mut Self)) {
        let hot = std::mem::take(&mut self.code.text);
        self.is_cold = true;
        self.code.place(start);
        write(self);
        self.is_cold = false;
        let cold = std::mem::replace(&mut self.code.text, hot);
        if let Some(scope) = self.cold.last_mut() {
            scope.push_str(&cold);
        }
    }

    /// Reports the first access that is a bug, and ends the thread. Nothing lives across a call.
    pub(super) fn halting_path(&mut self, checked: &[(InstId, Placement)], start: &str) {
        let checks: Vec<_> = checked
            .iter()
            .flat_map(|&(inst, _)| self.checks(inst))
            .collect();
        self.filler = self.filler.map(|most| most.max(checks.len()));
        self.out_of_line(start, |writer| {
            for (index, &(access, check)) in checks.iter().enumerate() {
                let next = (index + 1 < checks.len()).then(|| {
                    let (ok, next) = (writer.passes(&[(access, check)]), writer.code.label("next"));
                    emit!(writer.code, "@{ok} bra {next};");
                    next
                });
                writer.describe(access, check, false, |library, out, failed| {
                    library.report(out, failed)
                });
                emit!(writer.code, "exit;");
                if let Some(next) = next {
                    writer.code.place(&next);
                }
            }
        });
    }

    /// Asks about each access, performs the legal loads, and comes back at `join`.
    pub(super) fn resuming_path(
        &mut self,
        checked: &[(InstId, Placement)],
        lost: &Lost,
        [start, join]: [&str; 2],
    ) {
        self.out_of_line(start, |writer| {
            writer.sort_out(checked, lost);
            emit!(writer.code, "bra {join};");
        });
    }

    fn sort_out(&mut self, checked: &[(InstId, Placement)], lost: &Lost) {
        // Predicates would not outlive the calls, so each verdict is a bit.
        let [before, after] = CALL_LABELS.map(|stem| self.code.label(stem));
        self.code.place(&before);
        let findings = self.code.compute(32, "mov.b32", format_args!("0"));
        for (bit, &(inst, placement)) in checked.iter().enumerate() {
            for (access, check) in self.checks(inst) {
                let skip = self
                    .idle(self.activity(&self.analysis.accesses[access]))
                    .map(|idle| {
                        let skip = self.code.label("idle");
                        emit!(self.code, "@{idle} bra {skip};");
                        skip
                    });
                let legal = self.code.predicate();
                self.describe(
                    access,
                    check,
                    placement == Placement::Fatal,
                    |library, out, failed| library.verdict(out, failed, &legal),
                );
                emit!(
                    self.code,
                    "@!{legal} or.b32 {findings}, {findings}, {};",
                    1_u32 << bit
                );
                if let Some(skip) = skip {
                    self.code.place(&skip);
                }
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
    }

    /// Computes what the library needs to know about an access, and hands that to `call`.
    fn describe(
        &mut self,
        id: AccessId,
        check: &Check,
        fatal: bool,
        call: impl FnOnce(&mut Library, &mut String, &Failed<'_>),
    ) {
        let access = &self.analysis.accesses[id];
        let compared = compared_space(access, check.root);
        let mut address = self.address(access, check, check.offset, compared);
        let mut bounds = self.bounds(check.root, compared);
        if compared != StateSpace::Generic {
            // Keeps an address below its object there, though it has wrapped around.
            let distance =
                self.code
                    .compute(32, "sub.s32", format_args!("{}, {address}", bounds.base));
            let distance = self
                .code
                .compute(64, "cvt.s64.s32", format_args!("{distance}"));
            bounds = self.widened(bounds);
            address = self
                .code
                .compute(64, "sub.s64", format_args!("{}, {distance}", bounds.base));
        }
        let params = self.given_params(check.root);
        let given = params.is_some();
        let in_zone =
            params.and_then(|params| self.in_zone(&params, check.ambiguous, &bounds, &address));
        let failed = Failed {
            site: self.subject.sites.get(&id).copied().unwrap_or_default(),
            address: &address,
            length: &self.length(access, 64),
            align: access.align,
            space: match compared {
                StateSpace::Shared => Some(Space::Shared),
                StateSpace::Local => Some(Space::Local),
                StateSpace::Const => Some(Space::Constant),
                _ if check.root.space() == StateSpace::Const => Some(Space::Constant),
                _ => (access.space == StateSpace::Global).then_some(Space::Global),
            },
            base: &bounds.base,
            size: &bounds.size,
            root: trust(check),
            given,
            in_zone: in_zone.as_deref(),
            looked_up: !given && matches!(check.root, Root::Param { .. } | Root::Value(_)),
            fatal,
        };
        call(self.library, &mut self.code.text, &failed);
    }

    /// The offsets of the parameters that `root` is, or chooses between, if the host gives the bounds of all.
    fn given_params(&self, root: Root) -> Option<Vec<u32>> {
        let sources = self.analysis.roots.sources([root]);
        let given = sources.into_iter().map(|source| match source {
            Root::Param { offset, .. } => self.layout.bounds(offset).map(|_| offset),
            _ => None,
        });
        given
            .collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty())
    }

    /// A predicate: `address` is in the zone of each of `params` that has these `bounds`.
    fn in_zone(
        &mut self,
        params: &[u32],
        is_wide: bool,
        bounds: &Bounds,
        address: &str,
    ) -> Option<String> {
        /// Each adds to the cold path of every access.
        const MAX_CHOICES: usize = 4;
        (params.len() <= MAX_CHOICES).then_some(())?;
        let places = |&param: &u32| {
            Some((
                self.layout.bounds(param)?,
                self.layout.zone(param, is_wide)?,
            ))
        };
        let places = params.iter().map(places).collect::<Option<Vec<_>>>()?;
        let (all, one) = (self.code.predicate(), self.code.predicate());
        // A choice may also be of no pointer.
        emit!(self.code, "setp.ne.u64 {all}, {}, 0;", bounds.base);
        for (own, zone) in places {
            let Bounds { base, size } = self.given_bounds(zone);
            let offset = (self.code).compute(64, "sub.s64", format_args!("{address}, {base}"));
            emit!(self.code, "setp.lt.u64 {one}, {offset}, {size};");
            if params.len() > 1 {
                let own = self.given_bounds(own).base;
                emit!(
                    self.code,
                    "setp.ne.or.u64 {one}, {own}, {}, {one};",
                    bounds.base
                );
            }
            emit!(self.code, "and.pred {all}, {all}, {one};");
        }
        Some(all)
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

/// How far the bounds of a check can be trusted.
fn trust(check: &Check) -> device::Root {
    match check.root {
        Root::Variable { .. } | Root::SharedWindow => device::Root::Exact,
        _ if check.ambiguous => device::Root::Ambiguous,
        _ => device::Root::Pointer,
    }
}
