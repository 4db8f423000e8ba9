//! Bounds as hidden parameters of device functions.
//!
//! A lookup cannot tell one shared or local array from the next, but the caller can. So a function
//! whose callers are all known takes the bounds of the pointer arguments that it uses. A caller
//! that knows no better than a lookup passes zeros.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Subject;
use crate::analysis::Analysis;
use crate::flow::{BlockId, CallGraph, ValueId};
use crate::ir::{FuncId, InstId, Linkage, Module, Operand, StateSpace};
use crate::roots::Root;

/// The most pointers whose bounds one function takes. Each costs four registers.
const MAX_POINTERS: usize = 6;

/// A parameter, and the place of a pointer in it.
type Place = (usize, i64);

/// The hidden parameters of each function of a module.
#[derive(Debug)]
pub struct Arguments {
    places: Vec<Vec<Place>>,
}

impl Arguments {
    /// Finds the pointers that each function, or one that it hands them to, checks accesses with.
    pub fn new(
        module: &Module<'_>,
        calls: &CallGraph,
        has_neighbours: bool,
        subjects: &[Subject<'_, '_>],
    ) -> Self {
        let mut arguments = Self {
            places: vec![Vec::new(); module.functions.len()],
        };
        let is_private = |id: FuncId| {
            let function = &module.functions[id.index()];
            let linked = has_neighbours && function.linkage != Linkage::Internal;
            !function.is_kernel
                && !calls.address_taken[id.index()]
                && !linked
                && function.params.iter().all(|param| param.size.is_some())
        };
        let mut pending: Vec<_> = (0..subjects.len())
            .filter(|&index| is_private(subjects[index].id))
            .collect();
        let mut callers = vec![Vec::new(); module.functions.len()];
        let mut calls_of = vec![Vec::new(); module.functions.len()];
        let mut searches = vec![Search::default(); subjects.len()];
        for &index in &pending {
            let subject @ Subject { id, analysis, .. } = &subjects[index];
            for callee in &calls.callees[id.index()] {
                callers[callee.index()].push(index);
            }
            for (position, inst) in analysis.flow.cfg.instructions().enumerate() {
                if let Some(callee) = analysis.body[inst].call().and_then(|call| call.callee()) {
                    calls_of[callee.index()].push((index, (position, inst)));
                }
            }
            let needs = subject.needs(&subject.checked(None));
            searches[index].roots = needs.into_iter().map(|(root, _)| root).collect();
        }
        while let Some(index) = pending.pop() {
            let Subject { id, analysis, .. } = &subjects[index];
            let found = searches[index].resume(analysis, &arguments);
            let places = &mut arguments.places[id.index()];
            let known = places.len();
            for place in found {
                if places.len() < MAX_POINTERS && !places.contains(&place) {
                    places.push(place);
                }
            }
            if places.len() > known {
                pending.extend(&callers[id.index()]);
                for &(caller, call) in &calls_of[id.index()] {
                    searches[caller].calls.push(call);
                }
            }
        }
        arguments
    }

    /// The pointers whose bounds a function takes, in order.
    pub fn of(&self, function: FuncId) -> &[Place] {
        &self.places[function.index()]
    }

    /// The roots whose bounds the calls of a function pass, each with the block of its call.
    pub fn needs(&self, analysis: &Analysis<'_, '_>) -> Vec<(Root, BlockId)> {
        let cfg = &analysis.flow.cfg;
        let needs = |inst| {
            self.passed(analysis, inst)
                .into_iter()
                .flatten()
                .map(move |root| (root, cfg.block_of(inst)))
        };
        cfg.instructions().flat_map(needs).collect()
    }

    /// The root whose bounds `inst`, if it is a call, passes for each hidden parameter of its callee.
    pub fn passed(&self, analysis: &Analysis<'_, '_>, inst: InstId) -> Vec<Option<Root>> {
        let Some((call, callee)) = analysis.body[inst]
            .call()
            .and_then(|call| Some((call, call.callee()?)))
        else {
            return Vec::new();
        };
        let stored = stored_pointers(analysis, inst);
        let passed = |&(index, offset): &Place| {
            let Operand::Symbol(symbol, _) = call.arguments.get(index)? else {
                return None;
            };
            let &value = stored.get(&(symbol.name, offset))?;
            let provenance = analysis.roots.of_generic(value)?;
            let as_looked_up =
                matches!(provenance.root, Root::Value(_)) && provenance.offset == Some(0);
            (!provenance.ambiguous && !as_looked_up).then_some(provenance.root)
        };
        self.of(callee).iter().map(passed).collect()
    }
}

/// The search for the arguments whose bounds one function needs. It goes on whenever a callee comes
/// to take more, and looks only at what is new, as a function may have thousands of callees.
#[derive(Clone, Default)]
struct Search {
    /// The roots that are yet to be followed.
    roots: Vec<Root>,
    /// The calls that pass more than when they were last seen, each with its position in the function.
    calls: Vec<(usize, InstId)>,
    seen: FxHashSet<Root>,
}

impl Search {
    /// The arguments that have come to be needed, in the order of their uses.
    fn resume(&mut self, analysis: &Analysis<'_, '_>, arguments: &Arguments) -> Vec<Place> {
        self.calls.sort_unstable();
        for (_, call) in self.calls.drain(..) {
            self.roots
                .extend(arguments.passed(analysis, call).into_iter().flatten());
        }
        self.roots.reverse();
        let mut found = Vec::new();
        while let Some(root) = self.roots.pop() {
            match root {
                _ if !self.seen.insert(root) => {}
                Root::Argument { index, offset, .. } => found.push((index, offset)),
                Root::Merge { value, .. } => {
                    let inputs = analysis.roots.merge_inputs(value);
                    self.roots.extend(inputs.iter().flatten());
                }
                _ => {}
            }
        }
        found
    }
}

/// The 64-bit values stored to parameters on the way to a call.
fn stored_pointers<'a>(
    analysis: &Analysis<'_, 'a>,
    call: InstId,
) -> FxHashMap<(&'a str, i64), ValueId> {
    let Analysis { body, flow, .. } = analysis;
    let before = (flow.cfg[flow.cfg.block_of(call)].range.start..call.index())
        .rev()
        .map(InstId::new);
    let mut stored = FxHashMap::default();
    for inst in before.take_while(|&inst| body[inst].opcode != "call") {
        let store = &body[inst];
        if let ("st", [Operand::Address(to, offset), from]) = (store.opcode, &store.operands[..])
            && let Operand::Symbol(symbol, _) = **to
            && store.space() == StateSpace::Param
            && store.guard.is_none()
            && store.ty().is_some_and(|ty| ty.bits == 64)
        {
            for (element, at) in from
                .elements()
                .iter()
                .zip((0..).map(|lane: i64| offset.wrapping_add(8 * lane)))
            {
                if let Some(value) = flow.ssa.operand(inst, element) {
                    stored.entry((symbol.name, at)).or_insert(value);
                }
            }
        }
    }
    stored
}
