//! Tests that show a pointer argument not to be a biased one: the launch's first thread is sure to
//! use the very byte that it points to.

use std::collections::BTreeMap;

use super::atoms::Definition;
use super::facts::Value;
use super::guards::Relation;
use super::poly::Poly;
use super::program::{LaunchValue, Program};
use super::symbolic::Symbolic;
use crate::access::{AccessId, Condition};
use crate::analysis::Analysis;
use crate::flow::{BlockId, ValueId};
use crate::ir::Operand;
use crate::roots::Root;

/// Later accesses are seldom the first thread's for sure.
const MAX_ACCESSES: usize = 32;
/// The most accesses through one pointer that a launch tries.
const MAX_TESTS: usize = 3;
/// How many levels of `and`, `or` and `not` a predicate is followed through.
const MAX_DEPTH: u32 = 4;

impl Symbolic<'_> {
    /// By the offset of a parameter, a test that one of its first accesses is such a use.
    pub fn witnesses(&mut self) -> BTreeMap<u32, Program<LaunchValue>> {
        let Analysis {
            flow,
            accesses,
            roots,
            ..
        } = self.analysis;
        let mut tests = BTreeMap::<_, Vec<Poly>>::new();
        let all = flow.cfg.instructions().flat_map(|inst| accesses.of(inst));
        for access in all.take(MAX_ACCESSES) {
            if let Some(Root::Param { offset, .. }) = roots.of(access).map(|own| own.root)
                && let own = tests.entry(offset).or_default()
                && own.len() < MAX_TESTS
                && let Some(test) = self.witness(access, offset)
                && self.atoms().range(&test).high >= 0
                && !own.contains(&test)
            {
                own.push(test);
            }
        }
        let atoms = self.atoms();
        let compile = |(offset, own): (u32, Vec<Poly>)| {
            let any = own.into_iter().reduce(|a, b| atoms.max(&a, &b))?;
            Some((offset, Program::compile(atoms, &[any])?))
        };
        tests.into_iter().filter_map(compile).collect()
    }

    /// Not negative only if the access `id` is one.
    fn witness(&mut self, id: AccessId, offset: u32) -> Option<Poly> {
        let Analysis {
            flow,
            body,
            accesses,
            ..
        } = self.analysis;
        let access = &accesses[id];
        let is_plain = matches!(access.condition, Condition::Always)
            && matches!(body[access.inst].opcode, "ld" | "st" | "atom" | "red");
        let address = is_plain.then(|| self.term(access.inst, &access.base, 64))??;
        let pointer = self.launch_value(LaunchValue::Param {
            offset,
            bytes: 8,
            signed: true,
        });
        let distance = address.with(&address.poly + access.offset - pointer);
        let mut facts = vec![distance.with(-&distance.poly), distance];
        if let Some(guard) = body[access.inst].guard {
            let predicate = flow.ssa.read(access.inst, guard.register)?;
            facts.extend(self.grounds(predicate, !guard.negated, MAX_DEPTH)?);
        }
        let mut block = flow.cfg.block_of(access.inst);
        while let Some(parent) = flow.dominators.parent(block) {
            facts.extend(self.way_in(parent, block)?);
            block = parent;
        }
        let mut conditions = Vec::new();
        for fact in &facts {
            conditions.push(self.at_start(&fact.poly)?);
            conditions.extend_from_slice(fact.needs.conditions());
        }
        let test = self.atoms().all(conditions);
        self.atoms().is_known(&test).then_some(test)
    }

    /// Values of which none is negative only if a thread goes on from `parent` to `block`.
    fn way_in(&mut self, parent: BlockId, block: BlockId) -> Option<Vec<Value>> {
        let Analysis { flow, body, .. } = self.analysis;
        let successors = &flow.cfg[parent].successors;
        successors.contains(&block).then_some(())?;
        let mut last = flow.cfg[parent].last().map(|last| &body[last]).into_iter();
        if !last.any(|last| last.is_terminator() && last.guard.is_some()) {
            return (successors.len() == 1).then(Vec::new);
        }
        let (predicate, holds) = self.edge_predicate(parent, block)?;
        self.grounds(predicate, holds, MAX_DEPTH)
    }

    /// Likewise, only if `predicate` has the value `holds`.
    fn grounds(&mut self, predicate: ValueId, holds: bool, depth: u32) -> Option<Vec<Value>> {
        let Analysis { flow, body, .. } = self.analysis;
        if let Some(truth) = self.truth(predicate) {
            return (truth == holds).then(Vec::new);
        }
        let inst = flow.ssa.defining(predicate)?;
        let mut of = |source: &Operand<'_>, holds| {
            let source = flow.ssa.read(inst, source.register()?)?;
            self.grounds(source, holds, depth.checked_sub(1)?)
        };
        match (body[inst].opcode, &body[inst].operands[..], holds) {
            ("not", [_, a], _) => of(a, !holds),
            ("and", [_, a, b], true) | ("or", [_, a, b], false) => {
                Some([of(a, holds)?, of(b, holds)?].concat())
            }
            ("setp", [Operand::Register(_), _, _], _) => {
                let comparison = self.comparison(inst, holds)?;
                let [low, high] =
                    (comparison.operands).map(|at| self.exact_operand(inst, at, comparison.ty));
                let gap = high?.minus(&low?);
                match comparison.relation {
                    Relation::Below(least) => Some(vec![gap.with(&gap.poly - least)]),
                    Relation::Equal => Some(vec![gap.with(-&gap.poly), gap]),
                    Relation::Unequal => None,
                }
            }
            _ => None,
        }
    }

    /// What `poly` is for the first thread, on the first trip of each loop.
    fn at_start(&self, poly: &Poly) -> Option<Poly> {
        let atoms = &self.solver.atoms;
        let is_zero = |atom| atoms[atom].definition == Definition::Counter || self.is_index(atom);
        let is_plain = !poly.is_lost() && atoms.varying(poly).into_iter().all(is_zero);
        is_plain.then(|| atoms.split(poly).1)
    }
}
