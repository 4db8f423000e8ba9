//! What the branches on the way to a block say.

use std::rc::Rc;

use super::atoms::Definition as AtomDefinition;
use super::facts::{Fact, Value};
use super::interval::Interval;
use super::poly::{Atom, Poly};
use super::ring::{integer_type, is_signed, wrap};
use super::symbolic::Symbolic;
use crate::analysis::Analysis;
use crate::flow::{BlockId, Definition, ValueId};
use crate::ir::{InstId, Operand, Type, TypeKind};

/// The most facts, and the most doubts, that are kept for one place.
const MAX_FACTS: usize = 32;
/// How many levels of `or` a comparison is followed through.
const OR_DEPTH: u32 = 2;

/// The most definitions that one predicate is followed through.
const MAX_CLAUSES: usize = 48;

/// What holds at some place.
#[derive(Clone, Debug, Default)]
pub struct Context {
    pub facts: Vec<Fact>,
    /// Atoms that a guard restricts in a way that the facts do not show.
    pub doubts: Vec<Atom>,
}

/// How the first operand of a comparison relates to the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// It is lower by at least this much.
    Below(i64),
    Equal,
    Unequal,
}

/// A comparison of integers.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub inst: InstId,
    /// Indexes of its operands, in the order that `relation` means.
    pub operands: [usize; 2],
    pub relation: Relation,
    pub ty: Type,
}

/// One thing that follows from the value of a predicate.
#[derive(Clone, Copy, Debug)]
pub enum Clause {
    Holds(Comparison),
    /// One of several comparisons holds, and this is among them.
    Perhaps(Comparison),
    /// Control came along this edge.
    Edge(BlockId, BlockId),
    /// A predicate from before the test has this value.
    Earlier(ValueId, bool),
    /// It cannot have that value. Triton writes such guards for the padding of a row.
    Never,
}

impl Symbolic<'_> {
    /// What holds throughout a block.
    pub fn context(&mut self, block: BlockId) -> Rc<Context> {
        let flow = &self.analysis.flow;
        let pending = flow
            .loops
            .around(block)
            .filter(|id| self.pending.contains(id))
            .last();
        let mut way = Vec::new();
        let mut next = Some(pending.map_or(block, |id| flow.loops[id].header));
        let mut context = loop {
            match next.filter(|&block| !self.is_outside(block)) {
                None => break Rc::default(),
                Some(block) if self.contexts.contains_key(&block) => {
                    break self.contexts[&block].clone();
                }
                Some(block) => {
                    way.push(block);
                    next = flow.dominators.parent(block);
                }
            }
        };
        for block in way.into_iter().rev() {
            let mut entries = flow.cfg[block]
                .predecessors
                .iter()
                .filter(|&&from| !flow.dominators.dominates(block, from));
            if let (Some(&from), None) = (entries.next(), entries.next())
                && !self.is_outside(from)
                && let Some((predicate, holds)) = self.edge_predicate(from, block)
            {
                self.assume(predicate, holds, Rc::make_mut(&mut context));
            }
            self.contexts.insert(block, context.clone());
        }
        context
    }

    /// The predicate that decides whether an edge is taken, and its value if so.
    pub fn edge_predicate(&self, from: BlockId, to: BlockId) -> Option<(ValueId, bool)> {
        let Analysis { flow, body, .. } = self.analysis;
        let last = flow.cfg[from].last()?;
        let guard = body[last].guard.filter(|_| body[last].is_terminator())?;
        let taken = match (body[last].opcode, &flow.cfg[from].successors[..]) {
            ("bra", &[target, _]) => to == target,
            ("ret" | "exit" | "trap", _) => false,
            _ => return None,
        };
        Some((flow.ssa.read(last, guard.register)?, taken != guard.negated))
    }

    pub fn edge_context(&mut self, from: BlockId, to: BlockId) -> Context {
        let mut context = Context::clone(&self.context(from));
        if let Some((predicate, holds)) = self.edge_predicate(from, to) {
            self.assume(predicate, holds, &mut context);
        }
        context
    }

    /// Adds what follows if `predicate` has the value `holds`.
    pub fn assume(&mut self, predicate: ValueId, holds: bool, context: &mut Context) {
        let mut clauses = self.clauses(predicate, holds);
        // An inequality says most once the bounds that it may sharpen are there.
        clauses.sort_by_key(|clause| {
            matches!(
                clause,
                Clause::Holds(Comparison {
                    relation: Relation::Unequal,
                    ..
                })
            )
        });
        for clause in clauses {
            let facts = match clause {
                Clause::Holds(comparison) => self.compare(comparison, true, context),
                Clause::Perhaps(comparison) => self.compare(comparison, false, context),
                Clause::Edge(from, to) => {
                    self.deeper(|this| Some(this.edge_context(from, to).facts))
                }
                Clause::Earlier(predicate, holds) => {
                    let bit = self.register_at_entry(predicate).poly;
                    Some(vec![if holds { bit - 1 } else { -bit }.into()])
                }
                Clause::Never => Some(vec![Poly::from(-1).into()]),
            };
            for fact in facts.unwrap_or_default() {
                let is_false = self.atoms().is_natural(&(-&fact.poly - 1));
                let fact = if is_false {
                    fact.with((-1).into())
                } else {
                    fact
                };
                if !self.atoms().is_natural(&fact.poly) && !context.facts.contains(&fact) {
                    context.facts.push(fact);
                }
            }
        }
        // The outermost and the innermost guards tend to matter most.
        if context.facts.len() > MAX_FACTS {
            context
                .facts
                .drain(MAX_FACTS / 2..context.facts.len() - MAX_FACTS / 2);
        }
        context.doubts.sort_unstable();
        context.doubts.dedup();
        context.doubts.truncate(MAX_FACTS);
    }

    /// Takes a predicate with the value `holds` apart.
    pub fn clauses(&self, predicate: ValueId, holds: bool) -> Vec<Clause> {
        let Analysis { flow, body, .. } = self.analysis;
        let (mut clauses, mut open) = (Vec::new(), vec![(predicate, holds, true)]);
        for _ in 0..MAX_CLAUSES {
            let Some((id, holds, certain)) = open.pop() else {
                break;
            };
            let (inst, index) = match &flow.ssa[id].definition {
                _ if self.is_outside(flow.block_of_value(id)) => {
                    clauses.extend(certain.then_some(Clause::Earlier(id, holds)));
                    continue;
                }
                &Definition::Instruction {
                    inst,
                    index,
                    previous: None,
                } => (inst, index),
                Definition::Phi { block, inputs }
                    if certain && inputs.iter().all(|input| self.is_forward(input.0, *block)) =>
                {
                    let mut possible = inputs
                        .iter()
                        .filter(|input| self.truth(input.1) != Some(!holds));
                    if let (Some(&(from, input)), None) = (possible.next(), possible.next()) {
                        clauses.push(Clause::Edge(from, *block));
                        open.push((input, holds, true));
                    }
                    continue;
                }
                _ => continue,
            };
            let instruction = &body[inst];
            let source = |index: usize| match *instruction.operands.get(index)? {
                Operand::Register(register) => Some((flow.ssa.read(inst, register)?, true)),
                Operand::Not(register) => Some((flow.ssa.read(inst, register)?, false)),
                _ => None,
            };
            let mut follow = |index, holds: bool, certain| {
                open.extend(source(index).map(|(id, plain)| (id, holds == plain, certain)));
            };
            let is = |name| instruction.opcode == name || instruction.has(name);
            let both = certain
                && if is("or") {
                    !holds
                } else {
                    holds || !is("and")
                }
                && !is("xor");
            match instruction.opcode {
                "mov" if certain && self.truth(id) == Some(!holds) => clauses.push(Clause::Never),
                "mov" => follow(1, holds, certain),
                "not" => follow(1, !holds, certain),
                "and" | "or" => (1..=2).for_each(|index| follow(index, holds, both)),
                "xor" => {
                    let fixed = match instruction.operands.get(2) {
                        Some(&Operand::Int(value)) => Some(value != 0),
                        _ => source(2)
                            .and_then(|(id, plain)| self.truth(id).map(|truth| truth == plain)),
                    };
                    fixed
                        .into_iter()
                        .for_each(|fixed| follow(1, holds != fixed, certain));
                }
                "setp" => {
                    follow(3, holds, both);
                    // The second destination gets the opposite, also if the first is a sink.
                    let second =
                        index == 1 || instruction.operands[0].elements()[0].register().is_none();
                    let comparison = self.comparison(inst, holds != second);
                    clauses.extend(comparison.map(if both {
                        Clause::Holds
                    } else {
                        Clause::Perhaps
                    }));
                }
                _ => {}
            }
        }
        clauses
    }

    /// Whether an edge lies after the test, and does not go back to the head of a loop.
    pub fn is_forward(&self, from: BlockId, to: BlockId) -> bool {
        !self.is_outside(from) && !self.analysis.flow.dominators.dominates(to, from)
    }

    /// The value of a predicate that is set to a constant.
    pub fn truth(&self, id: ValueId) -> Option<bool> {
        let instruction = &self.analysis.body[self.analysis.flow.ssa.defining(id)?];
        let constant = instruction
            .operands
            .get(1)?
            .int()
            .filter(|_| instruction.opcode == "mov")?;
        matches!(constant, -1..=1).then_some(constant != 0)
    }

    pub fn comparison(&self, inst: InstId, holds: bool) -> Option<Comparison> {
        let instruction = &self.analysis.body[inst];
        let (mut ty, name) = (integer_type(instruction)?, instruction.modifiers().next()?);
        if matches!(name, "lo" | "ls" | "hi" | "hs") {
            ty.kind = TypeKind::Unsigned;
        }
        let (operands, relation) = match (name, holds) {
            ("eq", true) | ("ne", false) => ([1, 2], Relation::Equal),
            ("ne", true) | ("eq", false) => ([1, 2], Relation::Unequal),
            ("lt" | "lo", true) | ("ge" | "hs", false) => ([1, 2], Relation::Below(1)),
            ("le" | "ls", true) | ("gt" | "hi", false) => ([1, 2], Relation::Below(0)),
            ("gt" | "hi", true) | ("le" | "ls", false) => ([2, 1], Relation::Below(1)),
            ("ge" | "hs", true) | ("lt" | "lo", false) => ([2, 1], Relation::Below(0)),
            _ => return None,
        };
        Some(Comparison {
            inst,
            operands,
            relation,
            ty,
        })
    }

    /// The facts that a comparison gives if it is `certain`. Notes the doubts that it leaves.
    fn compare(
        &mut self,
        comparison: Comparison,
        certain: bool,
        context: &mut Context,
    ) -> Option<Vec<Fact>> {
        let Comparison {
            inst,
            operands,
            relation,
            ty,
        } = comparison;
        let constants = operands.map(|index| {
            self.analysis.body[inst]
                .operands
                .get(index)
                .and_then(Operand::int)
        });
        // What limits the bits of `x | y` limits those of both.
        let spreads = match (relation, constants) {
            (Relation::Below(least), [Some(limit), None]) if is_signed(ty) => {
                [false, wrap(limit, ty.bits) == -least]
            }
            (Relation::Below(_), _) => [!is_signed(ty), false],
            (Relation::Equal, [None, Some(0)]) => [true, false],
            _ => [false; 2],
        };
        let [lows, highs] = [0, 1].map(|side| {
            self.united(
                inst,
                operands[side],
                ty.bits,
                if spreads[side] { OR_DEPTH } else { 0 },
            )
        });
        let (lows, highs, mut facts) = (lows?, highs?, Vec::new());
        for (a, b) in lows.iter().flat_map(|a| highs.iter().map(move |b| (a, b))) {
            facts.extend(
                self.relate(comparison, [a.clone(), b.clone()], certain, context)
                    .unwrap_or_default(),
            );
        }
        Some(facts)
    }

    /// Values whose bits together are those of an operand.
    fn united(&mut self, inst: InstId, index: usize, bits: u32, depth: u32) -> Option<Vec<Value>> {
        let Analysis { flow, body, .. } = self.analysis;
        let source = flow
            .ssa
            .operand(inst, body[inst].operands.get(index)?)
            .and_then(|value| flow.ssa.defining(value));
        let is_union = |&source: &InstId| {
            depth > 0
                && body[source].opcode == "or"
                && !self.is_outside(flow.cfg.block_of(source))
                && body[source]
                    .operands
                    .iter()
                    .all(|operand| operand.register().is_some())
        };
        let Some(source) = source.filter(is_union) else {
            return Some(vec![self.operand(inst, index, bits)?]);
        };
        let mut parts = self.united(source, 1, bits, depth - 1)?;
        parts.extend(self.united(source, 2, bits, depth - 1)?);
        // Where the bits cannot overlap the union is a sum, which says more.
        let sum = parts.iter().fold(Poly::ZERO, |sum, part| sum + &part.poly);
        let whole = self.operand(inst, index, bits)?;
        Some(if whole.poly == sum {
            vec![whole]
        } else {
            parts
        })
    }

    fn relate(
        &mut self,
        comparison: Comparison,
        [a, b]: [Value; 2],
        certain: bool,
        context: &mut Context,
    ) -> Option<Vec<Fact>> {
        let Comparison {
            inst, relation, ty, ..
        } = comparison;
        let block = self.analysis.flow.cfg.block_of(inst);
        let is_unsigned = |this: &mut Self, value: &Value| {
            this.atoms()
                .range(&value.poly)
                .within(Interval::unsigned(ty.bits))
        };
        let unsigned = !is_signed(ty) && is_unsigned(self, &a) && is_unsigned(self, &b);
        let [a, b] = [a, b].map(|value| {
            if unsigned || !certain {
                value
            } else {
                self.read(&value, ty.bits, true, block)
            }
        });
        let gap = b.minus(&a);
        let facts = match relation {
            _ if !certain => None,
            Relation::Equal => Some(vec![gap.with(-&gap.poly), gap.clone()]),
            Relation::Unequal => Some(self.unequal(&gap, context)),
            Relation::Below(least) if unsigned || is_signed(ty) => {
                Some(vec![gap.with(&gap.poly - least)])
            }
            // Unsigned order is signed order within each sign, and puts the negative numbers last.
            Relation::Below(least) if self.atoms().is_natural(&(-&a.poly - 1)) => {
                Some(vec![gap.with(&gap.poly - least), gap.with(-&b.poly - 1)])
            }
            Relation::Below(least) => self
                .solver
                .prove_trusting(&b.poly, &context.facts, self.is_free_of_data(&b.poly))
                .map(|natural| {
                    let gap = gap.clone().needing(&natural);
                    vec![gap.with(&gap.poly - least), gap.with(a.poly.clone())]
                }),
        };

        // What the cases of a flag imply is not passed on to the atoms that they test.
        let is_flag = gap.poly.atoms().any(|atom| {
            self.solver.atoms[atom]
                .cases
                .iter()
                .any(|case| case.value.as_constant().is_some())
        }) && !matches!(relation, Relation::Below(_));
        if facts.is_none() || is_flag || !self.is_free_of_data(&gap.poly) {
            context.doubts.extend(self.solver.sources(&gap.poly));
        }
        facts
    }

    fn is_free_of_data(&self, poly: &Poly) -> bool {
        self.solver
            .sources(poly)
            .iter()
            .all(|&atom| self.solver.atoms[atom].definition != AtomDefinition::Data)
    }

    /// What follows if `gap` is not zero.
    fn unequal(&mut self, gap: &Value, context: &Context) -> Vec<Fact> {
        let is_known = self.atoms().is_known(&gap.poly);
        let mut facts = Vec::new();
        for side in [gap.poly.clone(), -&gap.poly] {
            let Some(least) = self.solver.lower(&side, &context.facts) else {
                continue;
            };
            if self.atoms().is_natural(&least.poly) {
                return vec![gap.join(&least, side - 1)];
            } else if !is_known && least.poly.as_constant().is_none() {
                // If this launch makes zero the least value, then one is.
                let size = self.atoms().min(&least.poly, &-&least.poly);
                let sharper = self.atoms().when(&size, &1.into(), &least.poly);
                facts.push(gap.join(&least, side - sharper));
            }
        }
        if is_known {
            facts.push(gap.with(self.atoms().max(&gap.poly, &-&gap.poly) - 1));
        }
        facts
    }
}
