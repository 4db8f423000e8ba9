//! Values that depend on the way taken: selections, and the phis of joins.

use super::atoms::{Case, Definition};
use super::facts::{Fact, Needs, Value};
use super::guards::Context;
use super::poly::{Atom, Poly};
use super::program::Function;
use super::symbolic::Symbolic;
use crate::analysis::Analysis;
use crate::flow::{BlockId, Definition as Origin, ValueId};

const MAX_CASES: usize = 8;

impl Symbolic<'_> {
    /// A value that a `selp` or a guarded definition gives.
    pub fn select(&mut self, id: ValueId) -> Option<Value> {
        let alternatives = self.alternatives(id)?;
        let around = self.context(self.analysis.flow.block_of_value(id));
        self.one_of(alternatives, &around)
    }

    /// What a selection or a join may give, and what holds if it does. They are in the order of the
    /// join's inputs, or else the one for a true condition comes first.
    pub fn alternatives(&mut self, id: ValueId) -> Option<Vec<(Value, Vec<Fact>)>> {
        let Analysis { flow, body, .. } = self.analysis;
        let (predicate, holds, choices) = match &flow.ssa[id].definition {
            Origin::Phi { block, inputs }
                if inputs.iter().all(|input| self.is_forward(input.0, *block)) =>
            {
                return self.arrivals(*block, inputs);
            }
            &Origin::Instruction {
                inst,
                index,
                previous: Some(previous),
            } => {
                let guard = body[inst].guard.filter(|_| body[inst].opcode != "selp")?;
                let choices = [self.result(id, inst, index)?, self.value(previous)];
                self.masks.remove(&id);
                (
                    flow.ssa.read(inst, guard.register)?,
                    !guard.negated,
                    choices,
                )
            }
            &Origin::Instruction { inst, .. } if body[inst].opcode == "selp" => {
                let bits = self.bits(id);
                (
                    flow.ssa.operand(inst, body[inst].operands.get(3)?)?,
                    true,
                    [self.operand(inst, 1, bits)?, self.operand(inst, 2, bits)?],
                )
            }
            _ => return None,
        };
        let around = self.context(flow.block_of_value(id));
        let alternatives = choices
            .into_iter()
            .zip([holds, !holds])
            .map(|(value, holds)| {
                let mut context = Context::clone(&around);
                self.assume(predicate, holds, &mut context);
                (value, context.facts)
            });
        Some(alternatives.collect())
    }

    fn arrivals(
        &mut self,
        block: BlockId,
        inputs: &[(BlockId, ValueId)],
    ) -> Option<Vec<(Value, Vec<Fact>)>> {
        let arrival = |&(from, value): &(BlockId, ValueId)| {
            (self.value(value), self.edge_context(from, block).facts)
        };
        (inputs.len() <= MAX_CASES).then(|| inputs.iter().map(arrival).collect())
    }

    /// The value that arrives at `block` along one of the edges in `inputs`.
    pub fn merge(&mut self, block: BlockId, inputs: &[(BlockId, ValueId)]) -> Option<Value> {
        if inputs.len() > MAX_CASES {
            return None;
        }
        let values: Vec<_> = inputs.iter().map(|input| self.value(input.1)).collect();
        let first = values.first()?.clone();
        if values.iter().all(|value| value.poly == first.poly) {
            return Some(
                values
                    .iter()
                    .fold(first, |all, value| all.needing(&value.needs)),
            );
        }
        let around = self.context(self.analysis.flow.dominators.parent(block)?);
        let alternatives = self.arrivals(block, inputs)?;
        self.one_of(alternatives, &around)
    }

    fn one_of(&mut self, alternatives: Vec<(Value, Vec<Fact>)>, around: &Context) -> Option<Value> {
        let (mut needs, mut cases) = (Needs::default(), Vec::new());
        for (mut value, mut facts) in alternatives {
            facts.retain(|fact| !around.facts.contains(fact));
            // A loop that has run to its end leaves its counter at a value that can be named.
            for zero in &self.zeros(&facts) {
                let counter = zero
                    .poly
                    .atoms()
                    .filter(|&atom| self.solver.atoms[atom].definition == Definition::Counter)
                    .max();
                let Some(counter) = counter else { continue };
                let (factor, rest) = zero.poly.around(counter);
                if let Some(end) = rest
                    .over(&-&factor)
                    .filter(|_| factor.as_constant().is_some())
                {
                    value = value.join(zero, value.poly.substitute(counter, &end));
                }
            }
            // What one way needs does not matter to a launch that never takes it.
            let live = self.solver.liveness(&facts);
            if live.is_zero() || value.needs.conditions().is_empty() {
                needs.add(&value.needs);
            } else {
                let met = self.atoms().all(value.needs.conditions().iter().cloned());
                needs.add(&Needs::one(self.atoms().when(&live, &met, &Poly::ZERO)));
            }
            cases.push(Case {
                value: value.poly,
                facts,
            });
        }
        let result = self
            .formula(&cases, around)
            .or_else(|| self.decided(&cases));
        Some(
            result
                .unwrap_or_else(|| self.atoms().one_of(cases).into())
                .needing(&needs),
        )
    }

    /// One polynomial that gives the value of each case. Where an unrolled loop has dealt with the
    /// trips left over, there is one.
    fn formula(&mut self, cases: &[Case], around: &Context) -> Option<Value> {
        let zeros: Vec<_> = cases.iter().map(|case| self.zeros(&case.facts)).collect();
        let pinned = || {
            cases
                .iter()
                .zip(&zeros)
                .flat_map(|(case, zeros)| zeros.iter().map(|zero| (&case.value, &zero.poly)))
        };
        // The line through two cases that each fix the same number.
        let line = pinned().find_map(|(value, zero)| {
            pinned().find_map(|(other_value, other_zero)| {
                let run = (zero - other_zero).as_constant()?;
                Some(value + (other_value - value).over(&run.into())? * zero)
            })
        });
        let is_formula = |case: &&Case| cases.len() == 2 && case.value.as_constant().is_none();
        let candidates: Vec<_> = line
            .into_iter()
            .chain(
                cases
                    .iter()
                    .filter(is_formula)
                    .map(|case| case.value.clone()),
            )
            .collect();
        candidates.into_iter().find_map(|poly| {
            let mut needs = Needs::default();
            for case in cases {
                needs.add(&self.agrees(&poly, case, around)?);
            }
            Some(Value { poly, needs })
        })
    }

    /// What makes `poly` equal to the value of a case, in that case.
    fn agrees(&mut self, poly: &Poly, case: &Case, around: &Context) -> Option<Needs> {
        let error = poly - &case.value;
        if error.is_zero() {
            return Some(Needs::default());
        }
        // An atom from another way need not exist on this one, and its facts need not hold.
        let mut present: Vec<_> = case
            .facts
            .iter()
            .flat_map(|fact| fact.poly.atoms())
            .collect();
        present.extend(case.value.atoms());
        let cancels = |zero: &&Fact| {
            // A constant says that the case never occurs.
            let never = zero.poly.as_constant().is_some();
            let times = error.over(&zero.poly);
            times.is_some_and(|times| never || self.adds_no_facts(&times, &present))
        };
        if let Some(zero) = self.zeros(&case.facts).iter().find(cancels) {
            return Some(zero.needs.clone());
        }
        let has_quotient = error.atoms().any(|atom| {
            matches!(
                self.solver.atoms[atom].definition,
                Definition::Apply(Function::Div, _)
            )
        });
        if !has_quotient
            || !error
                .atoms()
                .all(|atom| self.solver.follows_from(atom, &present, &[], 0))
        {
            return None;
        }
        let facts = [&case.facts[..], &around.facts].concat();
        Some(
            self.solver
                .prove_always(&error, &facts)?
                .and(&self.solver.prove_always(&-error, &facts)?),
        )
    }

    /// Whether the atoms of `poly` that are not `present` say nothing about any other. Even times
    /// zero, the counter of a loop would bring along the guard before that loop.
    fn adds_no_facts(&self, poly: &Poly, present: &[Atom]) -> bool {
        let atoms = &self.solver.atoms;
        let stands_alone = |atom: Atom| {
            let is_own = |fact| atoms.varying(fact).iter().all(|&other| other == atom);
            atoms[atom].cases.is_empty() && atoms[atom].facts.iter().all(is_own)
        };
        let mut harmless = self.solver.sources(poly);
        harmless.retain(|&atom| stands_alone(atom));
        harmless.extend(present);
        poly.atoms()
            .all(|atom| self.solver.follows_from(atom, &harmless, &[], 0))
    }

    /// One polynomial for two cases that the test can tell apart, and that differ by a known amount.
    fn decided(&mut self, cases: &[Case]) -> Option<Value> {
        let ([a, b], atoms) = (
            cases.first_chunk().filter(|_| cases.len() == 2)?,
            self.atoms(),
        );
        let difference =
            Some(&a.value - &b.value).filter(|difference| atoms.is_known(difference))?;
        let mut pairs = a
            .facts
            .iter()
            .flat_map(|test| b.facts.iter().map(move |other| (test, other)));
        let (test, other) = pairs.find(|(test, other)| {
            atoms.is_known(&test.poly) && atoms.is_natural(&(-&test.poly - &other.poly - 1))
        })?;
        let (varying, known) = atoms.split(&b.value);
        let chosen = atoms.apply(
            Function::When,
            [test.poly.clone(), &known + difference, known],
        );
        Some(test.join(other, varying + chosen))
    }

    /// Those of `facts` that can only be zero.
    fn zeros(&self, facts: &[Fact]) -> Vec<Fact> {
        let zero = |fact: &Fact| match facts
            .iter()
            .find(|other| (&fact.poly + &other.poly).is_zero())
        {
            Some(opposite) => Some(fact.clone().needing(&opposite.needs)),
            None => self
                .solver
                .atoms
                .is_natural(&-&fact.poly)
                .then(|| fact.clone()),
        };
        facts.iter().filter_map(zero).collect()
    }
}
