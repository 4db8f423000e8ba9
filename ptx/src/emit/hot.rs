//! The hot path of a wave: compares that clear one flag, and one branch.

use super::Writer;
use super::bounds::address_bits;
use super::code::emit;
use super::cold::Lost;
use super::conjunction::Conjunction;
use super::operands::{Activity, compared_space};
use super::parameters::EXTRA;
use crate::access::{AccessId, Length};
use crate::ir::{InstId, StateSpace};
use crate::launch::{Limit, Subject};
use crate::plan::{Check, Placement};
use crate::roots::Root;

/// How many limits a pointer may have before accesses share those for their length.
const EXACT_LIMITS: usize = 3;
const EXACT_LIMITS_IN_LOOPS: usize = 8;

/// Accesses that happen together at constant distances from one register. An object has no
/// holes, so they are all inside it if the first and the last byte are.
struct Group<'w> {
    /// The first of them, which stands for all.
    access: AccessId,
    check: &'w Check,
    activity: Activity,
    /// The bytes that they span, from the address in `check.base`.
    start: i64,
    end: i64,
    /// Each distance from the base with what the address there must be a multiple of, and whether
    /// that follows from the root's alignment.
    alignments: Vec<(i64, u32, bool)>,
}

impl<'w> Writer<'w, '_, '_> {
    /// Writes the checks of a wave and its loads. Notes the predicates of the other accesses.
    pub(super) fn wave(&mut self, checked: &[(InstId, Placement)], lost: &mut Lost) {
        let mut roots = Vec::new();
        for (_, check) in checked
            .iter()
            .flat_map(|&(inst, _)| self.checks(inst))
            .collect::<Vec<_>>()
        {
            if !roots.contains(&check.root) {
                roots.push(check.root);
                self.fetch(check.root);
                self.refresh(check.root);
            }
        }
        let (halting, resuming): (Vec<_>, Vec<_>) =
            checked.iter().partition(|&&(inst, _)| self.halts(inst));
        if !halting.is_empty() {
            let cold = self.branch_unless_legal(&halting);
            self.halting_path(&halting, &cold);
            self.perform(&halting, lost);
            self.loaded(&halting);
        }
        if !resuming.is_empty() {
            let (cold, join) = (self.branch_unless_legal(&resuming), self.code.label("join"));
            self.perform(&resuming, lost);
            self.code.place(&join);
            self.resuming_path(&resuming, lost, [&cold, &join]);
            self.loaded(&resuming);
        }
    }

    /// Notes that the loads of a wave have replaced what was in their registers.
    fn loaded(&mut self, checked: &[(InstId, Placement)]) {
        for &(inst, _) in checked
            .iter()
            .filter(|(_, placement)| *placement == Placement::Moved)
        {
            self.code.defined(self.analysis.flow.ssa.results(inst));
        }
    }

    /// Gives the label of the cold path.
    fn branch_unless_legal(&mut self, checked: &[(InstId, Placement)]) -> String {
        let checks: Vec<_> = checked
            .iter()
            .flat_map(|&(inst, _)| self.checks(inst))
            .collect();
        let (ok, cold) = (self.passes(&checks), self.code.label("cold"));
        if let &[(store, Placement::Ahead)] = checked {
            emit!(
                self.code,
                "@{ok} {}",
                self.names.unguarded(&self.analysis.body[store])
            );
        }
        emit!(self.code, "@!{ok} bra {cold};");
        cold
    }

    /// A predicate that is true if all of `checks` pass.
    pub(super) fn passes(&mut self, checks: &[(AccessId, &'w Check)]) -> String {
        let mut test = Conjunction::new(&mut self.code);
        for group in &self.groups(checks) {
            let Some(idle) = self.idle(group.activity) else {
                self.compare(group, &mut test);
                continue;
            };
            let mut own = Conjunction::new(&mut self.code);
            self.compare(group, &mut own);
            let own = own.finish(&mut self.code);
            emit!(self.code, "or.pred {own}, {own}, {idle};");
            emit!(self.code, "and.pred {0}, {0}, {own};", test.ok);
        }
        test.finish(&mut self.code)
    }

    /// What the hot path does once the checks have passed.
    fn perform(&mut self, checked: &[(InstId, Placement)], lost: &mut Lost) {
        for &(inst, placement) in checked {
            match placement {
                Placement::Moved => emit!(
                    self.code,
                    "{}",
                    self.names.instruction(&self.analysis.body[inst])
                ),
                Placement::Predicated => {
                    let flag = self.code.predicate();
                    emit!(self.code, "mov.pred {flag}, 0;");
                    lost.insert(inst, flag);
                }
                Placement::Ahead | Placement::Halting | Placement::Fatal => {}
            }
        }
    }

    fn groups(&self, checks: &[(AccessId, &'w Check)]) -> Vec<Group<'w>> {
        let accesses = &self.analysis.accesses;
        let mut groups: Vec<Group<'w>> = Vec::new();
        for &(id, check) in checks {
            let access = &accesses[id];
            let activity = self.activity(access);
            let joins = |group: &Group<'_>| {
                let first = &accesses[group.access];
                let same_base = check.base.is_some()
                    && (group.check.base, group.check.root) == (check.base, check.root);
                same_base
                    && group.activity == activity
                    && first.space == access.space
                    && first.length.limit().and(access.length.limit()).is_some()
            };
            let (start, end) = (
                check.offset,
                check.offset + i64::from(access.length.limit().unwrap_or(0)),
            );
            let index = groups.iter().position(joins).unwrap_or_else(|| {
                groups.push(Group {
                    access: id,
                    check,
                    activity,
                    start,
                    end,
                    alignments: Vec::new(),
                });
                groups.len() - 1
            });
            let group = &mut groups[index];
            (group.start, group.end) = (group.start.min(start), group.end.max(end));
            let alignment = (
                start.rem_euclid(access.align.into()),
                access.align,
                check.follows_alignment,
            );
            if access.align > 1 && !group.alignments.contains(&alignment) {
                group.alignments.push(alignment);
            }
        }
        groups
    }

    /// Adds to `test` that the accesses of a group are legal.
    fn compare(&mut self, group: &Group<'_>, test: &mut Conjunction) {
        let access = &self.analysis.accesses[group.access];
        let root = group.check.root;
        let known_alignment = if self.compare_with_limit(group, &test.ok).is_some() {
            u64::MAX
        } else {
            let space = compared_space(access, root);
            let first = self.address(access, group.check, group.start, space);
            let bounds = self.bounds(root, space);
            let length = match access.length {
                Length::Scaled { .. } => self.length(access, address_bits(space)),
                _ => (group.end - group.start).min(u32::MAX.into()).to_string(),
            };
            match address_bits(space) {
                // Measuring from the other end keeps ptxas from saving the hot path's distances for this.
                32 if self.is_cold => {
                    test.within_from_end(&mut self.code, &first, &length, &bounds)
                }
                bits => test.within(&mut self.code, (root, bits), &first, &length, &bounds),
            }
            self.analysis.root_alignment(root)
        };
        let doubtful = group
            .alignments
            .iter()
            .filter(|&&(_, align, follows)| !follows || u64::from(align) > known_alignment);
        for &(offset, align, _) in doubtful {
            let base = self.base_as(access, group.check, 32);
            let address = self.plus(base, offset, 32);
            test.aligned(&mut self.code, address, align);
        }
    }

    /// Compares with what the host worked out, if the root is a parameter and there is room.
    fn compare_with_limit(&mut self, group: &Group<'_>, ok: &str) -> Option<()> {
        let access = &self.analysis.accesses[group.access];
        let Root::Param { offset: param, .. } = group.check.root else {
            return None;
        };
        access
            .length
            .limit()
            .filter(|_| matches!(access.space, StateSpace::Generic | StateSpace::Global))?;
        let (subject, value, shift) = match group.check.index {
            Some(index) => (
                Subject::Index {
                    signed: index.signed,
                    scale: index.scale,
                },
                index.value,
                index.offset - group.check.offset,
            ),
            None => (
                Subject::Address,
                group.check.base.filter(|&base| self.bits_of(base) == 64)?,
                0,
            ),
        };
        let align = group
            .alignments
            .iter()
            .filter(|(.., follows)| *follows)
            .map(|&(_, align, _)| align)
            .max();
        let limit = Limit {
            subject,
            start: group.start + shift,
            end: group.end + shift,
            align: align.unwrap_or(1),
        };
        // A limit that fits exactly spares an addition, but every launch pays for it.
        let flow = &self.analysis.flow;
        let (exact, shared) = match flow.loops.innermost(self.block) {
            _ if self.is_cold => (0, 0),
            Some(_) => (EXACT_LIMITS_IN_LOOPS, usize::MAX),
            None => (EXACT_LIMITS, usize::MAX),
        };
        let (subject, value, at) = match self.layout.limit(param, limit, exact) {
            Some(at) => (subject, self.code.value(value), at),
            None => {
                let limit = Limit {
                    subject: Subject::Address,
                    start: 0,
                    end: group.end - group.start,
                    ..limit
                };
                let at = self.layout.limit(param, limit, shared)?;
                (
                    limit.subject,
                    self.address(access, group.check, group.start, StateSpace::Generic),
                    at,
                )
            }
        };
        let bits = 8 * subject.bytes();
        let kind = if matches!(subject, Subject::Index { signed: true, .. }) {
            's'
        } else {
            'u'
        };
        for (relation, at) in [("ge", at), ("le", at + subject.bytes())] {
            let bound = self.code.compute(
                bits,
                &format!("ld.param.b{bits}"),
                format_args!("[{EXTRA}+{at}]"),
            );
            emit!(
                self.code,
                "setp.{relation}.and.{kind}{bits} {ok}, {value}, {bound}, {ok};"
            );
        }
        Some(())
    }
}
