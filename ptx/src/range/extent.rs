//! The address of an access, and the bytes that all its instances stay within.

use std::rc::Rc;

use super::atoms::{Definition, SMALL};
use super::facts::Value;
use super::guards::Context;
use super::poly::Poly;
use super::program::Function;
use super::symbolic::Symbolic;
use crate::access::{AccessId, Condition, Descriptor, Length};
use crate::analysis::Analysis;
use crate::flow::ValueId;
use crate::ir::Operand;

/// The most cases that are looked into for one alignment.
const MAX_CASES: u32 = 32;
/// The most selections that a length is followed through.
const MAX_MASKS: u32 = 4;

/// No buffer has a bound this far from its pointer on the small made-up launch, unless its index
/// comes from data.
const IMPLAUSIBLE_BYTES: i64 = 1 << 30;
/// Nor does a program rely on a doubtful span of more than this: a table for 16-bit indexes.
const MAX_DOUBTFUL_BYTES: i64 = 1 << 19;

/// Where the instances of an access lie, from some origin. All its polynomials are known.
#[derive(Clone)]
pub struct Span {
    pub first: Poly,
    pub end: Poly,

    /// What makes the span right, and each instance aligned.
    pub conditions: Vec<Poly>,
    /// A correct program may well stay inside a smaller span, for a reason that is not seen.
    pub is_doubtful: bool,
}

/// One access, in symbols.
#[derive(Clone)]
pub struct Extent {
    /// Congruent to the address of its first byte.
    pub address: Value,
    /// Its bytes, at most.
    pub length: Value,
    /// What holds whenever it happens.
    pub context: Rc<Context>,
    /// It may touch fewer bytes, or happen less often, than the above says.
    pub is_partial: bool,
}

impl Symbolic<'_> {
    pub fn extent(&mut self, id: AccessId) -> Option<Extent> {
        let Analysis {
            flow,
            body,
            accesses,
            ..
        } = self.analysis;
        let access = &accesses[id];
        let block = flow.cfg.block_of(access.inst);
        let bits = access
            .base
            .register()
            .map_or(64, |register| body[register].ty.bits);
        let address = match &access.descriptor {
            Some(descriptor) => self.described(descriptor)?,
            None => self
                .term(access.inst, &access.base, bits)?
                .plus(&access.offset.into()),
        };
        let length = match access.length {
            Length::Fixed(bytes) | Length::AtMost(_, bytes) => i64::from(bytes).into(),
            Length::Scaled {
                register,
                scale,
                constant,
            } => {
                let id = flow.ssa.read(access.inst, register)?;
                let count = self.value(id);
                let count = self.read(&count, self.bits(id), false, block);
                count.with(&count.poly * i64::from(scale) + i64::from(constant))
            }
        };
        let mut context = self.context(block);
        let guard = body[access.inst]
            .guard
            .map(|guard| (guard.register, !guard.negated));
        let condition = match access.condition {
            Condition::Predicate(register, holds) => Some((register, holds)),
            Condition::Always | Condition::LaneBelow(_) => None,
        };
        for (register, holds) in guard.into_iter().chain(condition) {
            self.assume(
                flow.ssa.read(access.inst, register)?,
                holds,
                Rc::make_mut(&mut context),
            );
        }
        let mut is_partial = matches!(access.condition, Condition::LaneBelow(_));
        if let Length::AtMost(register, bytes) = access.length {
            is_partial = self.assume_nonzero(
                flow.ssa.read(access.inst, register)?,
                Rc::make_mut(&mut context),
            ) != Some(bytes.into());
        }
        Some(Extent {
            address,
            length,
            context,
            is_partial,
        })
    }

    /// Congruent to the address in a descriptor, modulo a reach that all shared memory lies within.
    fn described(&mut self, descriptor: &Descriptor) -> Option<Value> {
        let mut address = self
            .value(descriptor.bytes?)
            .plus(&descriptor.constant.into());
        for &term in &descriptor.units {
            let term = self.value(term);
            address = address.plus(&term.with(&term.poly * 16));
        }
        Some(address)
    }

    /// Adds what follows if a length is not zero, where it is a constant under masks. Gives that constant.
    fn assume_nonzero(&mut self, mut length: ValueId, context: &mut Context) -> Option<i64> {
        let Analysis { flow, body, .. } = self.analysis;
        for _ in 0..MAX_MASKS {
            let inst = flow
                .ssa
                .defining(length)
                .filter(|&inst| !self.is_outside(flow.cfg.block_of(inst)))?;
            let (kept, mask) = match (body[inst].opcode, &body[inst].operands[..]) {
                ("selp", [_, kept, Operand::Int(0), mask]) => (kept, Some((mask, true))),
                ("selp", [_, Operand::Int(0), kept, mask]) => (kept, Some((mask, false))),
                ("mov", [Operand::Register(_), kept]) => (kept, None),
                _ => return None,
            };
            if let Some((mask, holds)) = mask {
                self.assume(flow.ssa.operand(inst, mask)?, holds, context);
            }
            match flow.ssa.operand(inst, kept) {
                Some(inner) => length = inner,
                None => return kept.int(),
            }
        }
        None
    }

    /// The span of an access at `offset` from an origin, which is as aligned as `phase`.
    /// `is_fixed` says that the size of its object is written in the code.
    pub fn span(
        &mut self,
        id: AccessId,
        extent: &Extent,
        offset: &Poly,
        phase: &Poly,
        is_fixed: bool,
    ) -> Option<Span> {
        let (
            access,
            Extent {
                address,
                length,
                context,
                is_partial,
            },
        ) = (&self.analysis.accesses[id], extent);
        let mut conditions = self.alignment(&(offset + phase), access.align)?;
        let first = self.solver.lower(offset, &context.facts)?;
        let mut end = self
            .solver
            .upper(&(offset + &length.poly), &context.facts)?;
        // The last address is an aligned one, which the bound on a remainder does not show.
        let align = i64::from(access.align.max(1));
        let excess = (&end.poly - &length.poly)
            .partition(|_, factor| factor % align != 0)
            .0;
        if !excess.is_zero() && length.poly.as_constant().is_some() {
            end.poly = end.poly
                - self.atoms().apply(
                    Function::And,
                    [excess + phase, (align - 1).into(), Poly::ZERO],
                );
        }
        let atoms = &self.solver.atoms;
        let is_far =
            |bound: &Poly| atoms.samples(bound)[SMALL].saturating_abs() >= IMPLAUSIBLE_BYTES;
        let is_never = atoms.range(&(&end.poly - &first.poly)).high < 0;
        if !is_never && (is_far(&first.poly) || is_far(&end.poly)) {
            return None;
        }
        for value in [address, length, &first, &end] {
            conditions.extend_from_slice(value.needs.conditions());
        }
        let is_loose = |&atom| {
            context.doubts.contains(&atom)
                || (atoms[atom].definition == Definition::Data && !is_fixed)
        };

        let is_doubtful = *is_partial || self.solver.sources(offset).iter().any(is_loose);

        let is_hopeless =
            is_doubtful && atoms.samples(&(&end.poly - &first.poly))[SMALL] > MAX_DOUBTFUL_BYTES;
        (!is_hopeless).then_some(Span {
            first: first.poly,
            end: end.poly,
            conditions,
            is_doubtful,
        })
    }

    /// Known conditions that make `poly` a multiple of `align`, a power of two.
    fn alignment(&mut self, poly: &Poly, align: u32) -> Option<Vec<Poly>> {
        let (align, mut open, mut conditions) =
            (i64::from(align.max(1)), vec![poly.clone()], Vec::new());
        for _ in 0..MAX_CASES {
            let Some(poly) = open.pop() else {
                return Some(conditions);
            };
            let atoms = self.atoms();
            let (varying, known) = atoms.split(&poly.partition(|_, factor| factor % align != 0).0);
            let mut factors = vec![known];
            for atom in atoms.varying(&varying) {
                let factor = varying.around(atom).0;
                match &atoms[atom].cases[..] {
                    [] => factors.push(factor),
                    cases => open.extend(cases.iter().map(|case| &case.value * &factor)),
                }
            }
            for factor in factors {
                let remainder =
                    atoms.apply(Function::And, [factor, (align - 1).into(), Poly::ZERO]);
                match remainder.as_constant() {
                    Some(0) => {}
                    None if !remainder.is_lost() => conditions.push(-remainder),
                    _ => return None,
                }
            }
        }
        None
    }
}
