//! Replaces the checks inside a loop by one test before it.
//!
//! A thread that passes the test runs a copy of the loop without those checks. Any other runs the
//! checked loop, so a test that is too strict costs only time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::atoms::{Atoms, Input};
use super::copying::{Agreement, Copying};
use super::extent::Span;
use super::induction::Reserve;
use super::poly::Poly;
use super::program::Program;
use super::symbolic::{Scope, Symbolic};
use super::wrapping::Wrapping;
use super::{frequency, traffic};
use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::flow::{Flow, Loop, LoopId};
use crate::ir::StateSpace;
use crate::roots::Root;

/// The first PTX version with `activemask`.
const FIRST_VERSION: (u32, u32) = (6, 2);
/// The longest loop that is copied, in instructions. All copies together may have a quarter of
/// their function's length more.
const MAX_INSTRUCTIONS: usize = 1000;
/// The most levels of loops that one test covers.
const MAX_LEVELS: usize = 4;
/// The most stretches of memory in one test, and the most steps that it takes.
const MAX_STRETCHES: usize = 32;
const MAX_STEPS: usize = 400;
/// A loop that makes no more trips than this is cheaper to check as it runs.
const FEW_TRIPS: i64 = 3;
/// About how many machine instructions a step of a test takes, a stretch, and a check in a loop.
const STEP_COST: u64 = 2;
const STRETCH_COST: u64 = 10;
const CHECK_COST: u64 = 6;

/// The test before one loop.
#[derive(Clone, Debug)]
pub struct Hoist {
    /// The loop.
    pub id: LoopId,
    /// Who must come to the same result.
    pub agreement: Agreement,
    /// Spares a short run of the loop the test.
    pub gate: Option<Gate>,
    /// The accesses that need no check if the test passes.
    pub covered: Vec<AccessId>,
    /// Computes, in wrapping 64-bit arithmetic, the outputs that the fields below refer to.
    pub program: Program<Input>,
    /// Outputs that must not be negative.
    pub conditions: Range<usize>,
    /// What must lie inside objects.
    pub stretches: Vec<Stretch>,
}

/// Tells whether a loop will make enough trips for its test to pay. Either answer is safe.
#[derive(Clone, Debug)]
pub struct Gate {
    /// Its one output is not negative if so.
    pub program: Program<Input>,
    /// Only the low 32 bits of that output count.
    pub is_narrow: bool,
}

/// Bytes that must lie inside the object of an access. Each number is an output of the program.
#[derive(Clone, Debug)]
pub struct Stretch {
    /// One of the accesses that touch them.
    pub access: AccessId,
    /// If this is negative none of them happens, and the rest does not matter.
    pub live: usize,
    /// The address of the first byte, and of the last.
    pub edges: [usize; 2],
    /// Outputs that must not be negative.
    pub conditions: Range<usize>,
}

/// Chooses the loops to test, of which none lies in another. `checked` has a flag for each access.
pub fn hoist(analysis: &Analysis<'_, '_>, checked: &[bool]) -> Vec<Hoist> {
    let Analysis { flow, module, .. } = analysis;
    let loops = &flow.loops.loops;
    // The labels of a debug build are described elsewhere, and its values live in memory anyway.
    if loops.is_empty()
        || module.debug
        || module.version < FIRST_VERSION
        || !checked.contains(&true)
        || !super::is_reducible(flow)
    {
        return Vec::new();
    }
    let mut copying = Copying::new(analysis);
    let mut fuel = super::fuel(analysis) / 2;
    // For each loop: its levels, and the best choice among the loops inside it with what that saves.
    let mut inside = vec![(1, 0, Vec::new()); loops.len()];
    let mut chosen = Vec::new();
    for (index, the_loop) in loops.iter().enumerate().rev() {
        let (levels, mut saved, mut best) = std::mem::take(&mut inside[index]);
        let id = LoopId::new(index);
        if levels <= MAX_LEVELS
            && let Some(own) = test(analysis, id, checked, &mut copying, &mut fuel)
        {
            let own_saved = traffic(analysis, own.covered.iter().copied());
            if own_saved >= saved {
                (saved, best) = (own_saved, vec![own]);
            }
        }
        match the_loop.parent.map(|parent| &mut inside[parent.index()]) {
            Some(outer) => {
                (outer.0, outer.1) = (outer.0.max(levels + 1), outer.1.saturating_add(saved));
                outer.2.append(&mut best);
            }
            None => chosen.append(&mut best),
        }
    }
    // The busiest loops get their copies first.
    chosen.sort_by_cached_key(|hoist| Reverse(traffic(analysis, hoist.covered.iter().copied())));
    let mut room = MAX_INSTRUCTIONS + analysis.body.instructions.len() / 4;
    chosen.retain(|hoist| {
        room.checked_sub(length(flow, &loops[hoist.id.index()]))
            .inspect(|&left| room = left)
            .is_some()
    });
    chosen
}

fn length(flow: &Flow, the_loop: &Loop) -> usize {
    the_loop
        .blocks
        .iter()
        .map(|&block| flow.cfg[block].range.len())
        .sum()
}

/// Accesses whose addresses differ by constants, which share a stretch.
struct Group {
    accesses: Vec<AccessId>,
    /// The least constant part of a first byte, and the greatest of an end.
    constants: (i64, i64),
    conditions: BTreeSet<Poly>,
}

/// The root and space of a group, when it is live, its known base, and the range of the rest.
type Key = (usize, Poly, Poly, [Poly; 2]);

/// The test for one loop, if it can be copied and that pays.
fn test(
    analysis: &Analysis<'_, '_>,
    id: LoopId,
    checked: &[bool],
    copying: &mut Copying<'_>,
    fuel: &mut usize,
) -> Option<Hoist> {
    let Analysis { flow, accesses, .. } = analysis;
    let the_loop = &flow.loops[id];
    let length = length(flow, the_loop);
    if length > MAX_INSTRUCTIONS || *fuel < length {
        return None;
    }
    let wanted: Vec<_> = the_loop
        .instructions(&flow.cfg)
        .flat_map(|inst| accesses.of(inst))
        .filter(|access| checked[access.index()])
        .collect();
    let candidates: Vec<_> = wanted
        .iter()
        .filter_map(|&access| Some((access, steady_root(analysis, the_loop, access)?)))
        .collect();
    let agreement = (!candidates.is_empty()).then(|| copying.agreement(the_loop))??;

    let mut symbolic = Symbolic::new(analysis, Scope::Loop(id), *fuel - length);
    let groups = symbolic.group(candidates);
    *fuel = symbolic.solver.fuel;
    let covered: Vec<_> = groups
        .values()
        .flat_map(|group| group.accesses.iter().copied())
        .collect();
    // Neighbours share one check anyway. If most checks stay, so do the branches that make them slow.
    let gone = traffic(analysis, groups.values().map(|group| group.accesses[0]));
    let staying = traffic(analysis, wanted) - traffic(analysis, covered.iter().copied());
    if groups.is_empty() || gone < staying {
        return None;
    }
    let mut hoist = symbolic.compile(id, agreement, covered, groups)?;
    let header = frequency(flow, the_loop.header);
    let cost =
        STEP_COST * hoist.program.steps.len() as u64 + STRETCH_COST * hoist.stretches.len() as u64;
    let trips = i64::try_from(cost / (gone / header).max(1).saturating_mul(CHECK_COST)).ok()?;
    if symbolic.most_trips(id) <= trips.max(FEW_TRIPS).into() {
        return None;
    }
    hoist.gate = (trips > 1 && agreement <= Agreement::Active)
        .then(|| symbolic.gate(trips))
        .flatten();
    Some(hoist)
}

/// The root of an access, if its bounds are there before the loop and compared in a plain way.
fn steady_root(analysis: &Analysis<'_, '_>, the_loop: &Loop, id: AccessId) -> Option<Root> {
    let (access, root) = (&analysis.accesses[id], analysis.roots.of(id)?.root);
    let is_plain = match access.space {
        StateSpace::Generic | StateSpace::Global => {
            analysis.body[access.base.register()?].ty.bits == 64
        }
        _ => root.space() != StateSpace::Generic && root != Root::SharedWindow,
    };
    let is_steady = root
        .value()
        .is_none_or(|value| !the_loop.contains(analysis.flow.block_of_value(value)));
    (is_plain && is_steady).then_some(root)
}

/// `conditions` without those that plainly follow from another that is kept.
fn independent(atoms: &Atoms, mut conditions: Vec<Poly>) -> Vec<Poly> {
    for index in (0..conditions.len().min(MAX_STRETCHES)).rev() {
        let condition = conditions.remove(index);
        if !conditions
            .iter()
            .any(|other| atoms.is_natural(&(&condition - other)))
        {
            conditions.insert(index, condition);
        }
    }
    conditions
}

impl Symbolic<'_> {
    /// Gathers those of the `candidates` that a test can cover.
    fn group(&mut self, candidates: Vec<(AccessId, Root)>) -> BTreeMap<Key, Group> {
        let accesses = &self.analysis.accesses;
        let (mut groups, mut objects) = (BTreeMap::<Key, Group>::new(), Vec::new());
        for (access, root) in candidates {
            let object = super::position(&mut objects, (root, accesses[access].space));
            let Some((live, base, span)) = self.stretch(access, root) else {
                continue;
            };
            let constants = [&span.first, &span.end]
                .map(|edge| edge.constant_term().checked_add(base.constant_term()));
            let [Some(first), Some(end)] =
                constants.map(|constant| constant.filter(|c| c.unsigned_abs() < 1 << 40))
            else {
                continue;
            };
            let [base, edges @ ..] =
                [&base, &span.first, &span.end].map(|poly| poly - poly.constant_term());
            let key = (object, live, base, edges);
            if groups.len() < MAX_STRETCHES || groups.contains_key(&key) {
                let group = groups.entry(key).or_insert(Group {
                    accesses: Vec::new(),
                    constants: (first, end),
                    conditions: BTreeSet::new(),
                });
                group.accesses.push(access);
                group.constants = (group.constants.0.min(first), group.constants.1.max(end));
                group.conditions.extend(span.conditions);
            }
        }
        groups
    }

    /// When an access is live, the part of its address that is known before the loop, and the span of the rest.
    fn stretch(&mut self, id: AccessId, root: Root) -> Option<(Poly, Poly, Span)> {
        let extent = self.extent(id)?;
        let (varying, base) = self.atoms().split(&extent.address.poly);
        let is_fixed = matches!(root, Root::Variable { size: Some(_), .. });
        let span = self
            .span(id, &extent, &varying, &base, is_fixed)
            .filter(|span| !span.is_doubtful)?;
        if let Root::Variable {
            size: Some(size), ..
        } = root
            && self.atoms().range(&(&span.end - &span.first)).low > size.into()
        {
            return None;
        }
        let live = self.solver.liveness(&extent.context.facts);
        let mut wrapping = Wrapping::new(&self.solver.atoms);
        wrapping.congruent(&base)?;
        for poly in span
            .conditions
            .iter()
            .chain([&span.first, &span.end, &live])
        {
            wrapping.exact(poly)?;
        }
        Some((live, base, span))
    }

    fn gate(&self, trips: i64) -> Option<Gate> {
        let Reserve { first, slope, bits } = self.reserve.as_ref()?;
        let left = Some(first + slope * (trips - 1)).filter(|left| left.as_constant().is_none())?;
        Some(Gate {
            program: Program::compile(&self.solver.atoms, &[left])?,
            is_narrow: *bits <= 32,
        })
    }

    fn most_trips(&self, id: LoopId) -> i128 {
        self.counters.get(&id).map_or(i128::MAX, |counter| {
            self.solver.atoms.range(&counter.poly).high + 1
        })
    }

    fn compile(
        &self,
        id: LoopId,
        agreement: Agreement,
        covered: Vec<AccessId>,
        groups: BTreeMap<Key, Group>,
    ) -> Option<Hoist> {
        let atoms = &self.solver.atoms;
        let mut wrapping = Wrapping::new(atoms);
        // A loop `i += step` reaches at most its limit, which saves dividing by the step; unless it is
        // unrolled, and reaches several steps ahead.
        let ahead: BTreeSet<_> = groups.keys().flat_map(|key| key.2.atoms()).collect();
        let is_plain = |step: &Poly| step.atoms().all(|atom| !ahead.contains(&atom));
        let (mut outputs, mut stretches) = (Vec::new(), Vec::new());
        for (
            (_, live, base, [first, end]),
            Group {
                accesses,
                constants,
                conditions,
            },
        ) in groups
        {
            let (first, end) = (first + constants.0, end + constants.1);
            let is_step = |step: &Poly| is_plain(step) && conditions.contains(&(step - 1));
            let end = atoms.undivided(&end, is_step);
            let mut conditions: BTreeSet<_> = conditions
                .iter()
                .map(|condition| -atoms.undivided(&-condition, is_step))
                .collect();
            // With both edges inside the object so is all between, unless it goes round the addresses.
            if !matches!(
                self.analysis.accesses[accesses[0]].space,
                StateSpace::Generic | StateSpace::Global
            ) {
                conditions.insert(&first - &end + i64::from(i32::MAX));
            }
            let conditions = independent(atoms, atoms.distinct(conditions));
            wrapping.congruent(&base)?;
            conditions
                .iter()
                .chain([&first, &end, &live])
                .try_for_each(|poly| wrapping.exact(poly))?;
            let at = outputs.len();
            outputs.extend([live, &base + first, base + end - 1]);
            outputs.extend(conditions);
            stretches.push(Stretch {
                access: accesses[0],
                live: at,
                edges: [at + 1, at + 2],
                conditions: at + 3..outputs.len(),
            });
        }
        let start = outputs.len();
        outputs.extend(atoms.distinct(wrapping.conditions));
        let program =
            Program::compile(atoms, &outputs).filter(|program| program.steps.len() <= MAX_STEPS)?;
        Some(Hoist {
            id,
            gate: None,
            agreement,
            covered,
            program,
            conditions: start..outputs.len(),
            stretches,
        })
    }
}
