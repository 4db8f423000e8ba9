//! Loop variables that are halved or doubled: the strides of reductions and scans.

use super::facts::Value;
use super::guards::Relation;
use super::interval::Interval;
use super::ring::integer_type;
use super::symbolic::Symbolic;
use super::walk::Walk;
use crate::analysis::Analysis;
use crate::flow::{LoopId, ValueId};
use crate::ir::Operand;

/// The most copies that a value is followed through.
const MAX_COPIES: usize = 6;

impl Symbolic<'_> {
    /// A phi that is halved on each trip, or doubled up to a limit.
    pub(super) fn geometric(&mut self, id: LoopId, phi: ValueId) -> Option<Value> {
        let header = self.analysis.flow.loops[id].header;
        let [_, returning] = self.inputs(id, phi);
        let shrinks = returning.iter().all(|input| self.shrinks(input.1, phi));
        let symbol = self.atoms().free(Interval::ANY);
        let mut walk = Walk::new(id, &symbol, Some(phi), self.bits(phi));
        let next = if shrinks {
            0.into()
        } else {
            self.walk_all(&returning, &mut walk)?
        };
        let factor = next
            .poly
            .over(&symbol)?
            .as_constant()
            .filter(|&factor| factor >= 0 && walk.fitting.is_empty())?;
        let start = self.start(id, phi)?;
        let start = self.read(&start, self.bits(phi), true, header);
        let start = start
            .clone()
            .needing(&self.prove(&start.poly, header)?)
            .needing(&next.needs);
        if shrinks {
            return Some(start.with(self.atoms().up_to(&start.poly)));
        }
        let entry = self.context(header);
        self.tests(id)
            .into_iter()
            .filter(|test| test.relation != Relation::Unequal)
            .find_map(|test| {
                let mut walk = Walk::new(id, &symbol, Some(phi), test.ty.bits);
                let gap = self.gap(test, &mut walk)?;
                let (slope, limit) = gap.poly.around(symbol.as_atom()?);
                let slope = -slope
                    .as_constant()
                    .filter(|&slope| slope < 0 && factor > 0)?;
                let limit = self.atoms().div(&limit, &slope.into()) * factor;
                let most = self.atoms().max(&start.poly, &limit);
                let atom = self.atoms().up_to(&most);
                self.atoms().constrain(&atom, &atom - &start.poly);
                let needs = self.discharge(&walk, &atom, &entry.facts)?;
                Some(start.join(&gap, atom).needing(&needs))
            })
    }

    /// The value that `value` is a copy of.
    fn original(&self, value: ValueId) -> ValueId {
        let Analysis { flow, body, .. } = self.analysis;
        let source = |&copy: &ValueId| {
            let inst = flow.ssa.defining(copy)?;
            match (body[inst].opcode, &body[inst].operands[..]) {
                ("mov", [Operand::Register(_), source]) => flow.ssa.operand(inst, source),
                _ => None,
            }
        };
        std::iter::successors(Some(value), source)
            .take(MAX_COPIES)
            .last()
            .unwrap_or(value)
    }

    /// Whether `next` lies between zero and `phi`, whenever that is not negative.
    fn shrinks(&self, next: ValueId, phi: ValueId) -> bool {
        let Analysis { flow, body, .. } = self.analysis;
        // The opcode behind a value, its first source, and its second as a value and as a constant.
        let parts = |value| {
            let inst = flow.ssa.defining(self.original(value))?;
            let [_, source, other] = &body[inst].operands[..] else {
                return None;
            };
            integer_type(&body[inst]).filter(|ty| ty.bits == self.bits(phi))?;
            Some((
                body[inst].opcode,
                self.original(flow.ssa.operand(inst, source)?),
                flow.ssa.operand(inst, other),
                other.int(),
            ))
        };
        let is_sign =
            |value| parts(value) == Some(("shr", phi, None, Some(i64::from(self.bits(phi)) - 1)));
        // A signed halving first adds the sign bit, which is clear.
        let is_rounded = |value| match parts(value) {
            Some(("add", source, Some(sign), _)) => source == phi && is_sign(sign),
            _ => false,
        };
        match parts(next) {
            Some(("shr", source, ..) | ("div", source, _, Some(1..0x8000))) => {
                source == phi || is_rounded(source)
            }
            _ => false,
        }
    }
}
