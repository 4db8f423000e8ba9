//! Gathers the checks of a block into few branches.
//!
//! A branch before each access would stop loads from overlapping. So the address arithmetic of
//! several accesses moves up to the first of them, and one branch covers all: a wave. Addresses
//! that depend on a wave's loads form the next wave.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Check;
use super::effect::{Effect, may_alias};
use crate::access::{AccessId, Condition, Length};
use crate::analysis::Analysis;
use crate::flow::{BlockId, Definition, ValueId};
use crate::ir::{InstId, Instruction, Operand, RegId, StateSpace, SymbolKind};

/// The most 32-bit words that a segment loads. All are live at once.
const MAX_LOADED_WORDS: u32 = 32;
/// The most words of addresses that a segment computes ahead. Those of loads count half, since
/// their registers are free again right after the branch.
const MAX_ADDRESS_WORDS: u32 = 8;
/// The most instructions in a segment that wait under a predicate. The hardware has seven.
const MAX_PREDICATED: u32 = 4;
/// The most checked instructions in a segment: the cold path has one bit for each.
const MAX_CHECKED: u32 = 32;
/// The furthest that a check moves up, in instructions.
const MAX_REACH: usize = 256;

/// How an instruction is kept from running when its check fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It moves into its wave, and the cold path has its own copy.
    Moved,
    /// It stays, under a predicate that the cold path can clear.
    Predicated,
    /// A store that has a halting branch to itself runs just before that, under the check's
    /// predicate. ptxas would else load its data only after the branch.
    Ahead,
    /// It stays as it is, and a finding ends the thread.
    Halting,
    /// It stays as it is, since leaving it out could hang the kernel. A finding traps.
    Fatal,
}

/// Checks that share a branch.
#[derive(Clone, Debug, Default)]
pub struct Wave {
    /// Instructions that move up to run before the checks.
    pub slice: Vec<InstId>,
    /// The checked instructions.
    pub checked: Vec<(InstId, Placement)>,
}

/// Waves that follow each other directly.
#[derive(Clone, Debug)]
pub struct Segment {
    /// They go before this instruction.
    pub start: InstId,
    /// The waves.
    pub waves: Vec<Wave>,
}

/// Cuts a block into segments. `check` gives the check of each access that needs one, and `halts`
/// tells the instructions whose cold path does not come back.
pub fn schedule<'c>(
    analysis: &Analysis<'_, '_>,
    block: BlockId,
    check: &dyn Fn(AccessId) -> Option<&'c Check>,
    halts: &dyn Fn(InstId) -> bool,
) -> Vec<Segment> {
    let Range { mut start, end } = analysis.flow.cfg[block].range;
    let checks = |inst| -> Checks<'c> {
        analysis
            .accesses
            .of(inst)
            .filter_map(|id| Some((id, check(id)?)))
            .collect()
    };
    let mut segments = Vec::new();
    while start < end {
        let first = InstId::new(start);
        if checks(first).is_empty() && !opens_products(&analysis.body[first]) {
            start += 1;
            continue;
        }
        let mut builder = Builder {
            analysis,
            halts,
            start,
            nodes: Vec::new(),
            registers: FxHashMap::default(),
            written: SmallVec::new(),
            fenced: false,
            words: 0,
            predicated: 0,
            checked: 0,
            bases: SmallVec::new(),
            half_words: 0,
        };
        while start < end && builder.push(InstId::new(start), &checks(InstId::new(start))) {
            start += 1;
        }
        segments.extend(Some(builder.finish()).filter(|segment| !segment.waves.is_empty()));
    }
    segments
}

/// Whether a run of `wgmma` products follows. A branch among them would make ptxas serialise them,
/// so they form one segment that starts here. Later checks then overlap with their work.
fn opens_products(instruction: &Instruction<'_>) -> bool {
    instruction.opcode == "wgmma" && instruction.has("fence")
}

type Checks<'c> = SmallVec<[(AccessId, &'c Check); 2]>;
type Nodes = SmallVec<[usize; 4]>;

/// An instruction of the segment.
struct Node {
    /// Those that it must stay behind because of its registers.
    after: Nodes,
    /// The first wave that it could move to, and the first that could then use its result.
    earliest: Option<(usize, usize)>,
    /// It moves into the slice of its wave.
    in_slice: bool,
    /// The wave of its check.
    checked: Option<(usize, Placement)>,
}

#[derive(Default)]
struct Uses {
    writer: Option<usize>,
    readers: Nodes,
}

struct Builder<'b, 'm, 'a> {
    analysis: &'b Analysis<'m, 'a>,
    halts: &'b dyn Fn(InstId) -> bool,
    start: usize,
    nodes: Vec<Node>,
    registers: FxHashMap<RegId, Uses>,
    written: SmallVec<[StateSpace; 4]>,
    fenced: bool,
    words: u32,
    predicated: u32,
    checked: u32,
    bases: SmallVec<[ValueId; 8]>,
    half_words: u32,
}

impl Builder<'_, '_, '_> {
    /// Takes the next instruction, unless it has to begin a new segment. The first always fits.
    fn push(&mut self, inst: InstId, checks: &Checks<'_>) -> bool {
        let instruction = &self.analysis.body[inst];
        let effect = Effect::of(instruction);
        let parts_products = instruction.opcode == "wgmma"
            && !instruction.has("mma_async")
            && !self.nodes.is_empty();
        if effect == Effect::Stop || parts_products || self.nodes.len() >= MAX_REACH {
            return false;
        }
        let after = self.dependencies(inst);
        let movable = match effect {
            Effect::Pure => !self.names_inner_variable(inst),
            Effect::Load(space) => {
                let overwritten =
                    space.is_some_and(|space| self.written.iter().any(|&to| may_alias(to, space)));
                !self.fenced && !overwritten && !self.names_inner_variable(inst)
            }
            _ => false,
        };
        let wave = self.ready(&after).filter(|_| movable);
        // A checked load comes after the branch of its wave.
        let earliest = wave.map(|wave| (wave, wave + usize::from(!checks.is_empty())));
        let mut node = Node {
            after,
            earliest,
            in_slice: false,
            checked: None,
        };
        if !checks.is_empty() {
            let (needs, placement) = match effect {
                Effect::Load(_) if wave.is_some() => (node.after.clone(), Placement::Moved),
                Effect::Load(_) if !self.nodes.is_empty() => return false,
                _ => (self.check_inputs(inst, checks), self.placement(inst)),
            };
            let Some(wave) = self
                .ready(&needs)
                .filter(|_| self.admits(inst, checks, placement))
            else {
                return false;
            };
            self.move_up(needs);
            node.checked = Some((wave, placement));
        }
        match effect {
            Effect::Store(space) if !self.written.contains(&space) => self.written.push(space),
            Effect::Fence => self.fenced = true,
            _ => {}
        }
        self.nodes.push(node);
        true
    }

    fn dependencies(&mut self, inst: InstId) -> Nodes {
        let instruction = &self.analysis.body[inst];
        let own = self.nodes.len();
        let mut after = Nodes::new();
        for register in instruction.reads() {
            let uses = self.registers.entry(register).or_default();
            after.extend(uses.writer);
            uses.readers.push(own);
        }
        for register in instruction.writes() {
            let uses = self.registers.entry(register).or_default();
            after.extend(uses.writer.replace(own));
            after.extend(uses.readers.drain(..));
        }
        after.retain(|node| *node != own);
        after
    }

    fn names_inner_variable(&self, inst: InstId) -> bool {
        let body = self.analysis.body;
        let mut found = false;
        for operand in &body[inst].operands {
            operand.for_each_leaf(&mut |leaf| {
                found |= matches!(leaf, Operand::Symbol(symbol, _) if matches!(symbol.kind, SymbolKind::Body(index) if body.variables[index].nested));
            });
        }
        found
    }

    /// The first wave that can have the results of all of `nodes`.
    fn ready(&self, nodes: &[usize]) -> Option<usize> {
        nodes.iter().try_fold(0, |wave, &node| {
            Some(self.nodes[node].earliest?.1.max(wave))
        })
    }

    /// The instructions of the segment that define what the checks of `inst` read.
    fn check_inputs(&self, inst: InstId, checks: &Checks<'_>) -> Nodes {
        let Analysis {
            body,
            flow,
            accesses,
            ..
        } = self.analysis;
        let mut values: SmallVec<[Option<ValueId>; 8]> = SmallVec::new();
        values.push(
            body[inst]
                .guard
                .and_then(|guard| flow.ssa.read(inst, guard.register)),
        );
        for &(id, check) in checks {
            values.push(check.base);
            if let Length::AtMost(register, _) | Length::Scaled { register, .. } =
                accesses[id].length
            {
                values.push(flow.ssa.read(inst, register));
            }
            if let Condition::Predicate(register, _) = accesses[id].condition {
                values.push(flow.ssa.read(inst, register));
            }
        }
        values
            .into_iter()
            .flatten()
            .filter_map(|value| self.defined_inside(value, inst))
            .collect()
    }

    /// The node that defines a value which `user` reads, if that is in the segment.
    fn defined_inside(&self, value: ValueId, user: InstId) -> Option<usize> {
        match self.analysis.flow.ssa[value].definition {
            Definition::Instruction { inst, .. } if inst < user => {
                inst.index().checked_sub(self.start)
            }
            _ => None,
        }
    }

    fn placement(&self, inst: InstId) -> Placement {
        let Analysis { body, flow, .. } = self.analysis;
        let instruction = &body[inst];
        let may_spin = flow.loops.innermost(flow.cfg.block_of(inst)).is_some();
        let fatal = match instruction.opcode {
            "ld" => may_spin,
            "atom" => may_spin && (instruction.has("cas") || instruction.has("exch")),
            "st" | "red" => instruction.has("async"),
            "cp" => instruction.has("bulk") || instruction.has("mbarrier"),
            _ => true,
        };
        if (self.halts)(inst) {
            Placement::Halting
        } else if fatal {
            Placement::Fatal
        } else {
            Placement::Predicated
        }
    }

    /// Counts an instruction against the segment's share of registers.
    fn admits(&mut self, inst: InstId, checks: &Checks<'_>, placement: Placement) -> bool {
        let Analysis { body, flow, .. } = self.analysis;
        // Descriptors live in uniform registers.
        let addresses = checks.iter().filter(|_| body[inst].opcode != "wgmma");
        for base in addresses.filter_map(|(_, check)| check.base) {
            if self.defined_inside(base, inst).is_some() && !self.bases.contains(&base) {
                self.bases.push(base);
                let words = body[flow.ssa[base].register].ty.bits / 32;
                self.half_words += if placement == Placement::Moved {
                    words
                } else {
                    2 * words
                };
            }
        }
        match placement {
            Placement::Moved => {
                self.words += body[inst]
                    .writes()
                    .iter()
                    .map(|&to| body[to].ty.bits.div_ceil(32))
                    .sum::<u32>()
            }
            Placement::Predicated => self.predicated += 1,
            Placement::Ahead | Placement::Halting | Placement::Fatal => {}
        }
        self.checked += 1;
        self.nodes.is_empty()
            || (self.checked <= MAX_CHECKED
                && self.half_words <= 2 * MAX_ADDRESS_WORDS
                && self.words <= MAX_LOADED_WORDS
                && self.predicated <= MAX_PREDICATED)
    }

    fn move_up(&mut self, mut pending: Nodes) {
        while let Some(index) = pending.pop() {
            let node = &mut self.nodes[index];
            if node.checked.is_none() && !std::mem::replace(&mut node.in_slice, true) {
                pending.extend_from_slice(&node.after);
            }
        }
    }

    fn finish(self) -> Segment {
        let count = self
            .nodes
            .iter()
            .filter_map(|node| Some(node.checked?.0 + 1))
            .max()
            .unwrap_or(0);
        let mut waves = vec![Wave::default(); count];
        for (index, node) in self.nodes.iter().enumerate() {
            let inst = InstId::new(self.start + index);
            match (node.checked, node.earliest) {
                (Some((wave, placement)), _) => waves[wave].checked.push((inst, placement)),
                (None, Some((wave, _))) if node.in_slice => waves[wave].slice.push(inst),
                _ => {}
            }
        }
        let start = InstId::new(self.start);
        let first = &self.analysis.body[start];
        if let [Wave { checked, .. }] = &mut waves[..]
            && let [(_, placement @ Placement::Halting)] = &mut checked[..]
            && matches!(Effect::of(first), Effect::Store(_))
            && first.guard.is_none()
        {
            *placement = Placement::Ahead;
        }
        Segment { start, waves }
    }
}
