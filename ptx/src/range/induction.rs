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
use super::symbolic::{Scope, Symbolic};
use super::walk::Walk;
use crate::flow::{BlockId, Definition, LoopId, ValueId};

/// The most tests of one loop that are tried as bounds.
const MAX_TESTS: usize = 4;

/// About how far a loop is from its end: `first + slope * trips`, in a number of so many bits.
pub struct Reserve {
    pub first: Poly,
    pub slope: Poly,
    pub bits: u32,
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
            None => self.cyclic(id, phi).or_else(|| self.geometric(id, phi)),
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
    pub(super) fn progression(&mut self, id: LoopId, phi: ValueId) -> Option<(Value, Value)> {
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

    /// Comparisons that hold on every trip that is followed by another.
    pub(super) fn tests(&mut self, id: LoopId) -> Vec<Comparison> {
        // Finding them walks the loop, and each of its phis may ask.
        if !self.loop_tests.contains_key(&id) {
            self.loop_tests.insert(id, self.find_tests(id));
        }
        self.loop_tests[&id].clone()
    }

    fn find_tests(&self, id: LoopId) -> Vec<Comparison> {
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
}
