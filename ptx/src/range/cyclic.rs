//! Loop variables that go round in circles: the stage of a pipeline, or the slot of a hash table.

use super::atoms::Case;
use super::facts::Value;
use super::guards::Relation;
use super::poly::{Poly, gcd};
use super::ring::{Ring, integer_type, is_signed, wrap};
use super::symbolic::Symbolic;
use crate::analysis::Analysis;
use crate::flow::{LoopId, ValueId};
use crate::ir::{InstId, Operand};

const MAX_STATES: usize = 33;
const MAX_DEPTH: u32 = 6;

impl Symbolic<'_> {
    /// A phi that starts at a constant and follows from itself alone, found by running it.
    pub(super) fn cyclic(&mut self, id: LoopId, phi: ValueId) -> Option<Value> {
        let [_, returning] = self.inputs(id, phi);
        let start = self.start(id, phi)?;
        let first = wrap(start.poly.as_constant()?, self.bits(phi));
        let mut states = vec![first];
        for index in 0..MAX_STATES {
            let Some(&state) = states.get(index) else {
                let (least, most) = (*states.iter().min()?, *states.iter().max()?);
                let step = states
                    .iter()
                    .fold(0, |step, state| gcd(step, state - least))
                    .max(1);
                return Some(
                    start.with(self.atoms().up_to(&((most - least) / step).into()) * step + least),
                );
            };
            for input in &returning {
                let next = self
                    .run(input.1, (phi, state), MAX_DEPTH)
                    .filter(|&next| i32::try_from(next).is_ok())?;
                states.extend(Some(next).filter(|next| !states.contains(next)));
            }
            i32::try_from(state).ok()?;
        }
        None
    }

    /// What `value` is, as a signed number, while a phi has a given value. A predicate is 0 or -1.
    fn run(&self, value: ValueId, given: (ValueId, i64), depth: u32) -> Option<i64> {
        let Analysis { flow, body, .. } = self.analysis;
        if value == given.0 {
            return Some(given.1);
        }
        let inst = flow.ssa.defining(value).filter(|_| depth > 0)?;
        let instruction = &body[inst];
        let ty =
            integer_type(instruction).filter(|_| instruction.operands[0].register().is_some())?;
        let operand = |operand: &Operand<'_>| match flow.ssa.operand(inst, operand) {
            Some(source) => self.run(source, given, depth - 1),
            None => operand.int(),
        };
        let operands: Vec<_> = instruction.operands[1..]
            .iter()
            .map(operand)
            .collect::<Option<_>>()?;
        let result = match (instruction.opcode, &operands[..]) {
            ("and", &[a, b]) => a & b,
            ("xor", &[a, b]) => a ^ b,
            ("selp", &[a, b, predicate]) => {
                if predicate != 0 {
                    a
                } else {
                    b
                }
            }
            ("rem", &[a, b]) => wrap(a, ty.bits)
                .checked_rem(wrap(b, ty.bits))
                .filter(|_| wrap(a | b, ty.bits) >= 0)?,
            ("setp", &[a, b]) => self.holds(inst, [a, b])?.into(),
            _ => {
                let ring =
                    Ring::decode(body, instruction).filter(|ring| ring.extends(1).is_none())?;
                ring.apply(&operands.into_iter().map(Poly::from).collect::<Vec<_>>())
                    .as_constant()?
            }
        };
        Some(wrap(result, self.bits(value)))
    }

    fn holds(&self, inst: InstId, operands: [i64; 2]) -> Option<bool> {
        let comparison = self.comparison(inst, true)?;
        let ty = comparison.ty;
        let read = |index: usize| {
            let signed = i128::from(wrap(operands[index - 1], ty.bits));
            if is_signed(ty) {
                signed
            } else {
                signed.rem_euclid(1 << ty.bits)
            }
        };
        let [a, b] = comparison.operands.map(read);
        Some(match comparison.relation {
            Relation::Below(least) => b - a >= least.into(),
            Relation::Equal => a == b,
            Relation::Unequal => a != b,
        })
    }

    /// A phi whose later values lie in a range whatever it was before: they are masked, say, or are
    /// the address of a pipeline's stage.
    pub(super) fn confined(&mut self, id: LoopId, phi: ValueId, start: Value) -> Option<Value> {
        let [_, returning] = self.inputs(id, phi);
        let &[(_, next)] = &returning[..] else {
            return None;
        };
        self.suppose_unknown(phi);
        let next = self.value(next);
        let (variable, rest) = next
            .poly
            .partition(|monomial, _| monomial.atoms().any(|atom| self.is_symbol(atom)));
        let (rest, base) = self.atoms().split(&rest);
        let step = Poly::from(Poly::content([&rest]).leading());
        let steps = rest.over(&step)?;
        self.fits_anywhere(&steps, self.bits(phi).min(32) - 1)?;
        let (least, most) = (
            self.solver.lower(&steps, &[])?,
            self.solver.upper(&steps, &[])?,
        );
        let later = (self.atoms().up_to(&(&most.poly - &least.poly)) + &least.poly) * step + base;
        let cases = [&start.poly - &variable, later].map(|value| Case {
            value,
            facts: Vec::new(),
        });
        let poly = variable + self.atoms().one_of(cases.into());
        Some(
            start
                .join(&next, poly)
                .needing(&least.needs)
                .needing(&most.needs),
        )
    }
}
