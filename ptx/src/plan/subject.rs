//! A function with the decisions that hold for all its copies.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Treatment, Watches};
use crate::Counts;
use crate::access::{Access, AccessId};
use crate::analysis::Analysis;
use crate::device::Library;
use crate::flow::BlockId;
use crate::ir::{FuncId, Function, InstId, Linkage, Operand, Variable};
use crate::range::{Hoist, Ranges, Tier, Verdict};
use crate::roots::Root;

/// What is the same for every copy of a function.
#[derive(Debug)]
pub struct Subject<'m, 'a> {
    /// The function's place in its module.
    pub id: FuncId,
    /// Its analyses.
    pub analysis: Analysis<'m, 'a>,
    /// What is done about each access.
    pub treatments: Vec<Treatment>,
    /// Which checks a proof can remove.
    pub ranges: Ranges,
    /// The loops that are tested once, in launches without a proof.
    pub hoists: Vec<Hoist>,
    /// The site of each checked access.
    pub sites: FxHashMap<AccessId, u32>,
    /// The site of each call of the heap's `free`.
    pub frees: FxHashMap<InstId, u32>,
    /// For each block, whether a heap object may have been freed on the way to or in it.
    pub after_free: Vec<bool>,
    /// The accesses that are compared with the pattern of unwritten memory.
    pub watches: Watches,
    /// The shared arrays that a kernel fills with that pattern.
    pub filled: Vec<&'m Variable<'a>>,
}

impl Subject<'_, '_> {
    /// For each access, whether it needs a check in launches that pass `tier`, or in any.
    pub fn checked(&self, tier: Option<Tier>) -> Vec<bool> {
        let ids = self.analysis.accesses.iter().map(|(id, _)| id);
        ids.map(|id| {
            self.treatments[id.index()].check().is_some() && self.ranges.needs_check(id, tier)
        })
        .collect()
    }

    /// The root of each access that is `checked`, with the access's block.
    pub fn needs(&self, checked: &[bool]) -> Vec<(Root, BlockId)> {
        let Analysis { accesses, flow, .. } = &self.analysis;
        let need = |(id, access): (AccessId, &Access<'_>)| {
            let check = self.treatments[id.index()]
                .check()
                .filter(|_| checked[id.index()])?;
            Some((check.root, flow.cfg.block_of(access.inst)))
        };
        accesses.iter().filter_map(need).collect()
    }

    /// Counts each instruction by the weakest treatment among its accesses.
    pub fn counts(&self) -> Counts {
        let accesses = &self.analysis.accesses;
        let mut counts = Counts::default();
        let hoisted: FxHashSet<_> = self
            .hoists
            .iter()
            .flat_map(|hoist| &hoist.covered)
            .collect();
        let treatment = |id: AccessId| self.treatments[id.index()];
        let is_checked = |id| treatment(id).check().is_some();
        let is_unchecked =
            |id| matches!(treatment(id), Treatment::Unchecked) || accesses[id].is_prefix;
        for instruction in accesses.list.chunk_by(|a, b| a.inst == b.inst) {
            let own = || accesses.of(instruction[0].inst);
            if own().any(is_unchecked) {
                counts.unchecked += 1;
            } else if own().any(is_checked) {
                let is_hoisted = own().all(|id| hoisted.contains(&id) || !is_checked(id));
                let is_provable = own().all(|id| self.ranges.of(id) != Verdict::Unproved);
                counts.hoisted += u32::from(is_hoisted);
                counts.checked += u32::from(!is_hoisted);
                counts.provable += u32::from(is_provable);
            } else {
                counts.safe += 1;
            }
        }
        counts.unchecked += accesses.opaque.iter().map(|_| 1).sum::<u32>();
        counts
    }
}

impl<'m, 'a> Analysis<'m, 'a> {
    /// The result, if any, and the argument of a call of the heap's `malloc` or `free`.
    pub fn heap_call(&self, inst: InstId) -> Option<(Option<&'m Operand<'a>>, &'m Operand<'a>)> {
        let call = self.body[inst].call()?;
        let callee = &self.module.functions[call.callee()?.index()];
        let replaced = callee.linkage == Linkage::Extern && Library::replaces(callee.name);
        replaced.then_some((call.results.first(), call.arguments.first()?))
    }

    /// The declaration of `__assertfail`, if an instruction calls that.
    pub fn assertion(&self, inst: InstId) -> Option<&'m Function<'a>> {
        let callee = &self.module.functions[self.body[inst].call()?.callee()?.index()];
        Library::is_assertfail(callee).then_some(callee)
    }

    /// Whether the function itself has an assertion.
    pub fn asserts(&self) -> bool {
        (self.body.iter()).any(|(inst, _)| self.assertion(inst).is_some())
    }
}
