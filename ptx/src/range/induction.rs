//! Values that change from one trip of a loop to the next.
//!
//! Each loop has a counter: an atom for the trips completed so far. A value that grows by the same
//! step on each trip is its start plus the step times the counter, and the tests that end the loop
//! bound the counter. Those tests mean what they say only while nothing in them wraps. It is enough
//! to show that for the counter's claimed range: then, trip by trip, the counter cannot leave it.

use super::atoms::LARGE;
use super::facts::{Fact, Needs, Value};
use super::guards::{Clause, Comparison, Relation};
use super::interval::Interval;
use super::poly::{Monomial, Poly};
use super::ring::{Ring, integer_type, is_signed};
use super::symbolic::{Scope, Symbolic};
use crate::analysis::Analysis;
use crate::flow::{BlockId, Definition, LoopId, ValueId};
use crate::syntax::{InstId, Operand};

/// The most definitions that one walk visits.
const MAX_VISITS: u32 = 160;
/// The most tests of one loop that are tried as bounds.
const MAX_TESTS: usize = 4;
/// How deep a value inside a loop is followed, to see that it does not change.
const INVARIANT_DEPTH: u32 = 6;

/// About how far a loop is from its end: `first + slope * trips`, in a number of so many bits.
pub struct Reserve {
    pub first: Poly,
    pub slope: Poly,
    pub bits: u32,
}

/// Follows arithmetic inside a loop back to the phis of its header.
struct Walk {
    id: LoopId,
    /// Stands for `phi` if there is one, and else for the loop's counter.
    symbol: Poly,
    phi: Option<ValueId>,
    /// How many low bits of the result matter.
    bits: u32,
    /// What was taken to fit a signed type of so many bits.
    fitting: Vec<(Poly, u32)>,
    /// What was taken not to be negative.
    natural: Vec<Poly>,
    visits: u32,
}

impl Walk {
    fn new(id: LoopId, symbol: &Poly, phi: Option<ValueId>, bits: u32) -> Self {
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
    pub(super) fn phi(&mut self, phi: ValueId) -> Option<Value> {
        let flow = &self.analysis.flow;
        let Definition::Phi { block, inputs } = &flow.ssa[phi].definition else {
            return None;
        };
        if inputs.iter().all(|input| self.is_forward(input.0, *block)) {
            return self.merge(*block, inputs);
        }
        let id = flow
            .loops
            .innermost(*block)
            .filter(|&id| flow.loops[id].header == *block && !self.pending.contains(&id))?;
        self.pending.push(id);
        let value = match self.progression(id, phi).or_else(|| self.lagging(id, phi)) {
            Some((start, step)) if step.poly.is_zero() => Some(start.plus(&step)),
            Some((start, step)) => {
                let counter = self.counter(id);
                Some(start.plus(&step.join(&counter, &step.poly * &counter.poly)))
            }
            None => self.orbit(id, phi).or_else(|| self.geometric(id, phi)),
        };
        let start = value.is_none().then(|| self.start(id, phi)).flatten();
        self.pending.pop();
        value.or_else(|| self.confined(id, phi, start?))
    }

    /// The inputs of a header's phi that enter the loop, and those that come round it.
    pub(super) fn inputs(&self, id: LoopId, phi: ValueId) -> [Vec<(BlockId, ValueId)>; 2] {
        let flow = &self.analysis.flow;
        let Definition::Phi { inputs, .. } = &flow.ssa[phi].definition else {
            return Default::default();
        };
        let (entering, returning) = inputs
            .iter()
            .partition(|input| !flow.loops[id].contains(input.0));
        [entering, returning]
    }

    pub(super) fn start(&mut self, id: LoopId, phi: ValueId) -> Option<Value> {
        if let Some(start) = self.starts.get(&phi) {
            return start.clone();
        }
        let [entering, _] = self.inputs(id, phi);
        let start = match self.scope {
            Scope::Loop(scope) if scope == id && entering.len() > 1 => {
                Some(self.register_at_entry(phi))
            }
            _ => self.merge(self.analysis.flow.loops[id].header, &entering),
        };
        self.starts.insert(phi, start.clone());
        start
    }

    /// The start of a header's phi and its step, if that is known and always the same.
    fn progression(&mut self, id: LoopId, phi: ValueId) -> Option<(Value, Value)> {
        let symbol = self.atoms().free(Interval::ANY);
        let mut walk = Walk::new(id, &symbol, Some(phi), self.bits(phi));
        let [_, returning] = self.inputs(id, phi);
        let step = self.walk_all(&returning, &mut walk)?.minus(&symbol.into());
        let is_steady = self.atoms().is_known(&step.poly) && walk.fitting.is_empty();
        is_steady.then(|| self.start(id, phi).map(|start| (start, step)))?
    }

    /// The same for a phi that holds what a progression was on the trip before.
    fn lagging(&mut self, id: LoopId, phi: ValueId) -> Option<(Value, Value)> {
        let symbol = self.atoms().free(Interval::ANY);
        let mut walk = Walk::new(id, &symbol, None, self.bits(phi));
        let [_, returning] = self.inputs(id, phi);
        let next = self
            .walk_all(&returning, &mut walk)
            .filter(|_| walk.fitting.is_empty())?;
        let (step, second) = next.poly.around(symbol.as_atom()?);
        let start = self
            .start(id, phi)
            .filter(|_| self.solver.atoms.is_known(&step))?;
        let error = second - &step - &start.poly;
        let needs = self
            .solver
            .prove(&error, &[])?
            .and(&self.solver.prove(&-error, &[])?);
        Some((start, next.with(step).needing(&needs)))
    }

    fn walk_all(&mut self, inputs: &[(BlockId, ValueId)], walk: &mut Walk) -> Option<Value> {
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

    /// Comparisons that hold on every trip that is followed by another.
    fn tests(&self, id: LoopId) -> Vec<Comparison> {
        let flow = &self.analysis.flow;
        let the_loop = &flow.loops[id];
        let way = std::iter::successors(the_loop.latches.first().copied(), |&block| {
            flow.dominators.parent(block)
        });
        let mut tests = Vec::new();
        for block in way.take_while(|&block| the_loop.contains(block)) {
            let mut onward = flow.cfg[block]
                .successors
                .iter()
                .filter(|&&to| the_loop.contains(to));
            if let (Some(&to), None) = (onward.next(), onward.next())
                && flow.loops.innermost(block) == Some(id)
                && the_loop
                    .latches
                    .iter()
                    .all(|&latch| flow.dominators.dominates(block, latch))
                && let Some((predicate, holds)) = self.edge_predicate(block, to)
            {
                tests.extend(
                    self.clauses(predicate, holds)
                        .into_iter()
                        .filter_map(|clause| match clause {
                            Clause::Holds(test)
                                if the_loop.contains(flow.cfg.block_of(test.inst)) =>
                            {
                                Some(test)
                            }
                            _ => None,
                        }),
                );
            }
            if tests.len() >= MAX_TESTS {
                break;
            }
        }
        tests.truncate(MAX_TESTS);
        tests
    }

    /// For an ordering, what is not negative if the loop goes on; for an inequality, what is not zero.
    fn gap(&mut self, test: Comparison, walk: &mut Walk) -> Option<Value> {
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
    fn discharge(&mut self, walk: &Walk, atom: &Poly, entry: &[Fact]) -> Option<Needs> {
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

    /// The number of trips completed, bounded by as many of the loop's tests as possible.
    pub(super) fn counter(&mut self, id: LoopId) -> Value {
        if let Some(counter) = self.counters.get(&id) {
            return counter.clone();
        }
        let entry = self.context(self.analysis.flow.loops[id].header);
        let symbol = self.atoms().counter(Interval::ANY.high);
        let mut counter = Value::from(symbol.clone());
        let mut tests = self.tests(id);
        tests.sort_by_key(|test| test.relation == Relation::Unequal);
        for test in tests {
            // Beside another bound an inequality is an early exit, which may well never be taken.
            if test.relation == Relation::Unequal && counter.poly != symbol {
                break;
            }
            let mut walk = Walk::new(id, &symbol, None, test.ty.bits);
            if let Some(bounded) = self.bounded(&counter, test, &mut walk, &entry.facts) {
                counter = bounded;
            }
        }
        self.counters.insert(id, counter.clone());
        counter
    }

    /// A counter with the facts of `counter`, and the bound that `test` gives.
    fn bounded(
        &mut self,
        counter: &Value,
        test: Comparison,
        walk: &mut Walk,
        entry: &[Fact],
    ) -> Option<Value> {
        let gap = self.gap(test, walk)?;
        let (slope, first) = gap.poly.around(walk.symbol.as_atom()?);
        if slope.is_zero() || !self.atoms().is_known(&slope) || !self.atoms().is_linear(&first) {
            return None;
        }
        let is_tested = matches!(self.scope, Scope::Loop(id) if id == walk.id);
        if is_tested && self.atoms().is_known(&first) {
            let sign = if self.atoms().samples(&slope)[LARGE] < 0 {
                1
            } else {
                -1
            };
            self.reserve.get_or_insert(Reserve {
                first: &first * sign,
                slope: &slope * sign,
                bits: test.ty.bits,
            });
        }
        let (step, room) = if test.relation == Relation::Unequal {
            // The gap is zero on this trip, if not on an earlier one.
            let last = self.exact_quotient(&first, &-slope, entry)?;
            let natural = self.solver.prove(&last.poly, entry)?;
            (1.into(), last.needing(&natural))
        } else {
            let positive = self.solver.prove(&(-&slope - 1), &[])?;
            let (step, room) = (
                -&slope,
                Value {
                    poly: first - &slope,
                    needs: positive,
                },
            );
            let (step, room) = match self.whole_steps(&room.poly, &step) {
                Some(steps) => (1.into(), steps.needing(&room.needs)),
                None => (step, room),
            };
            // The first trip runs whatever the test would have said.
            match self.solver.prove_always(&room.poly, entry) {
                Some(needs) => (step, room.needing(&needs)),
                // A thread that makes only that trip may as well fail the test.
                None if is_tested && self.atoms().is_known(&room.poly) => {
                    (step, room.clone().needing(&Needs::one(room.poly)))
                }
                None => (step, room.with(self.atoms().max(&room.poly, &Poly::ZERO))),
            }
        };
        let before = counter.poly.as_atom()?;
        let atoms = self.atoms();
        let most = atoms
            .range(&room.poly)
            .over(atoms.range(&step))
            .high
            .min(atoms[before].range.high);
        let atom = atoms.counter(most);
        for fact in atoms[before]
            .facts
            .clone()
            .into_iter()
            .filter(|fact| *fact != counter.poly)
        {
            atoms.constrain(&atom, fact.substitute(before, &atom));
        }
        atoms.constrain(&atom, &room.poly - step * &atom);
        let needs = self.discharge(walk, &atom, entry)?;
        Some(
            counter
                .join(&room, atom)
                .needing(&gap.needs)
                .needing(&needs),
        )
    }

    /// `room / step`, rounded down, if the code has computed that already, as it does to unroll a loop.
    fn whole_steps(&mut self, room: &Poly, step: &Poly) -> Option<Value> {
        let is_multiple = |monomial, factor| {
            monomial != Monomial::ONE && Poly::term(monomial, factor).over(step).is_some()
        };
        let (whole, rest) = room.partition(is_multiple);
        let whole = whole
            .over(step)
            .filter(|whole| !whole.is_zero() && !rest.is_zero())?;
        (-1..=0).find_map(|steps| {
            let left = &rest - step * steps;
            let needs = self
                .solver
                .prove_always(&left, &[])?
                .and(&self.solver.prove_always(&(step - left - 1), &[])?);
            Some(Value {
                poly: &whole + steps,
                needs,
            })
        })
    }

    /// `dividend / divisor`, with the need that nothing remains.
    fn exact_quotient(
        &mut self,
        dividend: &Poly,
        divisor: &Poly,
        context: &[Fact],
    ) -> Option<Value> {
        if let Some(quotient) = dividend.over(divisor) {
            return Some(quotient.into());
        }
        let sign = if self.atoms().samples(divisor)[LARGE] < 0 {
            -1
        } else {
            1
        };
        let (dividend, divisor) = (dividend * sign, divisor * sign);
        let positive = self.solver.prove(&(&divisor - 1), &[])?;
        let poly = self.atoms().div(&dividend, &divisor);
        let excess = &poly * divisor - dividend;
        let exact = match self.atoms().is_known(&excess) {
            true => Needs::one(excess),
            false => self.solver.prove_always(&excess, context)?,
        };
        Some(Value {
            poly,
            needs: positive.and(&exact),
        })
    }

    /// A phi that is halved on each trip, or doubled up to a limit: the stride of a reduction or scan.
    fn geometric(&mut self, id: LoopId, phi: ValueId) -> Option<Value> {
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

    /// Whether `next` lies between zero and `phi`, whenever that is not negative.
    fn shrinks(&self, next: ValueId, phi: ValueId) -> bool {
        let Analysis { flow, body, .. } = self.analysis;
        // The instruction behind a value, its first source, and its second operand.
        let parts = |value: ValueId| {
            let copied = |&value: &ValueId| {
                let inst = flow.ssa.defining(value).filter(|&inst| {
                    body[inst].opcode == "mov" && body[inst].operands[0].register().is_some()
                })?;
                flow.ssa.operand(inst, body[inst].operands.get(1)?)
            };
            let value = std::iter::successors(Some(value), copied)
                .take(INVARIANT_DEPTH as usize)
                .take_while(|&v| v != phi)
                .last()?;
            let inst = flow.ssa.defining(value)?;
            let [_, source, other] = &body[inst].operands[..] else {
                return None;
            };
            integer_type(&body[inst]).filter(|ty| ty.bits == self.bits(phi))?;
            Some((inst, flow.ssa.operand(inst, source)?, other))
        };
        let is_phi = |value: ValueId| {
            let copy = flow.ssa.defining(value).filter(|&inst| {
                body[inst].opcode == "mov" && body[inst].operands[0].register().is_some()
            });
            value == phi
                || copy.and_then(|inst| flow.ssa.operand(inst, body[inst].operands.get(1)?))
                    == Some(phi)
        };
        // A signed halving first adds the sign bit, which is clear.
        let is_rounded = |value| {
            parts(value).is_some_and(|(inst, source, sign)| {
                let sign = flow.ssa.operand(inst, sign).and_then(parts);
                let top = i64::from(self.bits(phi)) - 1;
                body[inst].opcode == "add"
                    && is_phi(source)
                    && sign.is_some_and(|(shift, of, count)| {
                        body[shift].opcode == "shr" && is_phi(of) && count.int() == Some(top)
                    })
            })
        };
        parts(next).is_some_and(|(inst, source, other)| {
            let divides = body[inst].opcode == "div"
                && other
                    .int()
                    .is_some_and(|divisor| (1..1 << 15).contains(&divisor));
            (body[inst].opcode == "shr" || divides) && (is_phi(source) || is_rounded(source))
        })
    }
}
