//! Reads a loop's arithmetic in terms of one symbol, before anything is known about its trips.

use super::facts::{Fact, Needs, Value};
use super::guards::{Comparison, Relation};
use super::poly::Poly;
use super::ring::{Ring, is_signed};
use super::symbolic::Symbolic;
use crate::analysis::Analysis;
use crate::flow::{BlockId, Definition, LoopId, ValueId};
use crate::ir::{InstId, Operand};

/// The most definitions that one walk visits.
const MAX_VISITS: u32 = 160;
/// How deep a value inside a loop is followed, to see that it does not change.
const INVARIANT_DEPTH: u32 = 6;

/// Follows arithmetic inside a loop back to the phis of its header.
pub struct Walk {
    pub id: LoopId,
    /// Stands for `phi` if there is one, and else for the loop's counter.
    pub symbol: Poly,
    phi: Option<ValueId>,
    /// How many low bits of the result matter.
    bits: u32,
    /// What was taken to fit a signed type of so many bits.
    pub fitting: Vec<(Poly, u32)>,
    /// What was taken not to be negative.
    natural: Vec<Poly>,
    visits: u32,
}

impl Walk {
    pub fn new(id: LoopId, symbol: &Poly, phi: Option<ValueId>, bits: u32) -> Self {
        Self {
            id,
            bits,
            symbol: symbol.clone(),
            phi,
            fitting: Vec::new(),
            natural: Vec::new(),
            visits: 0,
        }
    }

    fn changes(&self, poly: &Poly) -> bool {
        poly.atoms().any(|atom| Some(atom) == self.symbol.as_atom())
    }
}

impl Symbolic<'_> {
    pub(super) fn walk_all(
        &mut self,
        inputs: &[(BlockId, ValueId)],
        walk: &mut Walk,
    ) -> Option<Value> {
        let (first, others) = inputs.split_first()?;
        others
            .iter()
            .try_fold(self.walk(first.1, walk)?, |all, input| {
                self.walk(input.1, walk)
                    .filter(|value| value.poly == all.poly)
                    .map(|value| value.needing(&all.needs))
            })
    }

    fn walk(&mut self, value: ValueId, walk: &mut Walk) -> Option<Value> {
        let Analysis { flow, body, .. } = self.analysis;
        walk.visits += 1;
        if walk.visits > MAX_VISITS {
            return None;
        } else if self.is_invariant(value, walk.id, INVARIANT_DEPTH) {
            return Some(self.value(value));
        }
        if let Definition::Phi { block, inputs } = &flow.ssa[value].definition {
            return match walk.phi {
                _ if *block != flow.loops[walk.id].header => inputs
                    .iter()
                    .all(|input| self.is_forward(input.0, *block))
                    .then(|| self.walk_all(inputs, walk))?,
                Some(phi) => (phi == value).then(|| walk.symbol.clone().into()),
                None => {
                    let (start, step) = self.progression(walk.id, value)?;
                    Some(start.join(&step, &start.poly + &step.poly * &walk.symbol))
                }
            };
        }
        let inst = flow.ssa.defining(value)?;
        let ring = Ring::decode(body, &body[inst])?;
        let (mut needs, mut operands) = (Needs::default(), Vec::new());
        for index in 1..body[inst].operands.len() {
            let narrow = ring.extends(index);
            let mut operand = self.walk_operand(
                inst,
                index,
                narrow.map_or(self.bits(value), |ty| ty.bits),
                walk,
            )?;
            if let Some(ty) = narrow.filter(|ty| ty.bits < walk.bits) {
                operand = self.walk_read(operand, ty.bits, is_signed(ty), walk);
            }
            needs.add(&operand.needs);
            operands.push(operand.poly);
        }
        Some(Value {
            poly: ring.apply(&operands),
            needs,
        })
    }

    fn walk_operand(
        &mut self,
        inst: InstId,
        index: usize,
        bits: u32,
        walk: &mut Walk,
    ) -> Option<Value> {
        let operand = self.analysis.body[inst].operands.get(index)?;
        match self.analysis.flow.ssa.operand(inst, operand) {
            Some(value) => (self.bits(value) >= bits).then(|| self.walk(value, walk))?,
            None => self.term(inst, operand, bits),
        }
    }

    /// Like [`Self::read`], but leaves what depends on the trip to be shown later.
    fn walk_read(&mut self, value: Value, bits: u32, signed: bool, walk: &mut Walk) -> Value {
        if !walk.changes(&value.poly) {
            return self.read(
                &value,
                bits,
                signed,
                self.analysis.flow.loops[walk.id].header,
            );
        }
        walk.fitting.push((value.poly.clone(), bits));
        walk.natural.extend((!signed).then(|| value.poly.clone()));
        value
    }

    fn is_invariant(&self, value: ValueId, id: LoopId, depth: u32) -> bool {
        let Analysis { flow, body, .. } = self.analysis;
        if !flow.loops[id].contains(flow.block_of_value(value)) {
            return true;
        }
        flow.ssa
            .defining(value)
            .filter(|_| depth > 0)
            .is_some_and(|inst| {
                let instruction = &body[inst];
                let is_pure = Ring::decode(body, instruction).is_some()
                    || matches!(instruction.opcode, "shl" | "shr" | "and" | "min" | "max");
                let is_steady = |operand: &Operand<'_>| match flow.ssa.operand(inst, operand) {
                    Some(source) => self.is_invariant(source, id, depth - 1),
                    None => operand.int().is_some(),
                };
                self.is_fixed(inst) || (is_pure && instruction.operands[1..].iter().all(is_steady))
            })
    }

    /// For an ordering, what is not negative if the loop goes on; for an inequality, what is not zero.
    pub(super) fn gap(&mut self, test: Comparison, walk: &mut Walk) -> Option<Value> {
        let [a, b] = test
            .operands
            .map(|index| self.walk_operand(test.inst, index, test.ty.bits, walk));
        match test.relation {
            Relation::Equal => None,
            Relation::Unequal => Some(b?.minus(&a?)),
            Relation::Below(least) => {
                let [a, b] = [a?, b?].map(|value| self.walk_read(value, test.ty.bits, true, walk));
                let is_high = !is_signed(test.ty) && a.poly.as_constant().is_some_and(|a| a < 0);
                if is_high && b.poly.around(walk.symbol.as_atom()?).0.leading() > 0 {
                    // Only negative numbers lie above one that is negative itself.
                    return Some(a.join(&b, -&b.poly - 1));
                }
                walk.natural
                    .extend((!is_signed(test.ty) && !is_high).then(|| b.poly.clone()));
                Some(a.join(&b, &b.poly - &a.poly - least))
            }
        }
    }

    /// What makes all true that a walk took for granted, with `atom` for its symbol.
    pub(super) fn discharge(&mut self, walk: &Walk, atom: &Poly, entry: &[Fact]) -> Option<Needs> {
        let (symbol, mut needs) = (walk.symbol.as_atom()?, Needs::default());
        for (poly, bits) in &walk.fitting {
            let poly = poly.substitute(symbol, atom);
            needs.add(
                &self
                    .fits_anywhere(&poly, *bits)
                    .or_else(|| self.fits(&poly, *bits, entry))?,
            );
        }
        for poly in &walk.natural {
            needs.add(&self.solver.prove(&poly.substitute(symbol, atom), entry)?);
        }
        Some(needs)
    }
}
