//! The address of an access, and the conditions under which all its instances are aligned.

use std::rc::Rc;

use super::facts::Value;
use super::guards::Context;
use super::poly::Poly;
use super::program::Function;
use super::symbolic::Symbolic;
use crate::access::{AccessId, Condition, Length};
use crate::analysis::Analysis;

/// The most cases that are looked into for one alignment.
const MAX_CASES: u32 = 32;

/// One access, in symbols.
pub struct Extent {
    /// Congruent to the address of its first byte.
    pub address: Value,
    /// Its bytes, at most.
    pub length: Value,
    /// What holds whenever it happens.
    pub context: Rc<Context>,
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
        let address = self
            .term(access.inst, &access.base, bits)?
            .plus(&access.offset.into());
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
        Some(Extent {
            address,
            length,
            context,
        })
    }

    /// Known conditions that make `poly` a multiple of `align`, a power of two.
    pub fn alignment(&mut self, poly: &Poly, align: u32) -> Option<Vec<Poly>> {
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
