//! Static single assignment as a view: the code keeps its registers, and each use is tied to a value.

use std::collections::BinaryHeap;
use std::ops::{Index, Range};

use smallvec::SmallVec;

use super::liveness::{BlockSet, LiveIn, Occurrences, occurrences, push_new};
use super::{BlockId, Cfg, Dominators};
use crate::id::index_type;
use crate::ir::{Body, InstId, Operand, RegId};

index_type! {
    /// An index into [`Ssa::values`].
    ValueId;
}

/// What a register holds from one definition on.
#[derive(Clone, Debug)]
pub struct Value {
    /// The register.
    pub register: RegId,
    /// Where it comes from.
    pub definition: Definition,
}

/// Where a [`Value`] comes from.
#[derive(Clone, Debug)]
pub enum Definition {
    /// What the register holds on entry: a `.reg` parameter, or else nothing defined.
    Entry,
    /// A result of an instruction.
    Instruction {
        /// The instruction.
        inst: InstId,
        /// Which of [`crate::ir::Instruction::writes`] it is.
        index: usize,
        /// What stays in the register if the instruction has a guard, and that is false.
        previous: Option<ValueId>,
    },
    /// One of several values, by the edge taken into a block.
    Phi {
        /// The block.
        block: BlockId,
        /// The value that arrives from each predecessor.
        inputs: Vec<(BlockId, ValueId)>,
    },
}

/// The values of a function's reachable code. A phi exists only where its register is live.
#[derive(Debug)]
pub struct Ssa {
    /// The entry value of each register, in their order; then all other values.
    pub values: Vec<Value>,
    uses: Vec<SmallVec<[ValueId; 4]>>,
    results: Vec<Range<usize>>,
    phis: Vec<Vec<ValueId>>,
    users: Vec<SmallVec<[InstId; 2]>>,
    merged_into: Vec<SmallVec<[ValueId; 2]>>,
}

impl Ssa {
    /// Places phis and ties uses to values.
    pub fn new(body: &Body<'_>, cfg: &Cfg, dominators: &Dominators) -> Self {
        let entry = |index| Value {
            register: RegId::new(index),
            definition: Definition::Entry,
        };
        let mut ssa = Self {
            values: (0..body.registers.len()).map(entry).collect(),
            uses: vec![SmallVec::new(); body.instructions.len()],
            results: vec![0..0; body.instructions.len()],
            phis: vec![Vec::new(); cfg.blocks.len()],
            users: Vec::new(),
            merged_into: Vec::new(),
        };
        ssa.place_phis(body, cfg, dominators);
        ssa.rename(body, cfg, dominators);
        ssa.link_users();
        ssa
    }

    /// The value that an instruction reads from a register; `None` if it does not, or is unreachable.
    pub fn read(&self, inst: InstId, register: RegId) -> Option<ValueId> {
        self.reads(inst)
            .iter()
            .copied()
            .find(|&value| self[value].register == register)
    }

    /// The value of an operand of `inst` that is a plain register.
    pub fn operand(&self, inst: InstId, operand: &Operand<'_>) -> Option<ValueId> {
        self.read(inst, operand.register()?)
    }

    /// The values that an instruction reads, with its guard.
    pub fn reads(&self, inst: InstId) -> &[ValueId] {
        &self.uses[inst.index()]
    }

    /// The values that an instruction defines.
    pub fn results(&self, inst: InstId) -> impl Iterator<Item = ValueId> + use<> {
        self.results[inst.index()].clone().map(ValueId::new)
    }

    /// The phis at the start of a block.
    pub fn phis(&self, block: BlockId) -> &[ValueId] {
        &self.phis[block.index()]
    }

    /// The instructions that read a value.
    pub fn users(&self, value: ValueId) -> &[InstId] {
        &self.users[value.index()]
    }

    /// The phis that a value feeds, and the guarded definitions that may leave it in place.
    pub fn merged_into(&self, value: ValueId) -> &[ValueId] {
        &self.merged_into[value.index()]
    }

    /// The instruction that defines a value, if it always does: it has no guard.
    pub fn defining(&self, value: ValueId) -> Option<InstId> {
        match self[value].definition {
            Definition::Instruction {
                inst,
                previous: None,
                ..
            } => Some(inst),
            _ => None,
        }
    }

    fn add(&mut self, register: RegId, definition: Definition) -> ValueId {
        self.values.push(Value {
            register,
            definition,
        });
        ValueId::new(self.values.len() - 1)
    }

    fn place_phis(&mut self, body: &Body<'_>, cfg: &Cfg, dominators: &Dominators) {
        let (mut live_in, mut joined) = (LiveIn::new(cfg), BlockSet::new(cfg));
        let (mut walked, mut pending) = (BlockSet::new(cfg), Vec::new());
        for (register, occurrences) in occurrences(body, cfg).iter().enumerate() {
            let Occurrences { written, exposed } = occurrences;
            let dominated = |only| {
                exposed
                    .iter()
                    .all(|&used| used != only && dominators.dominates(only, used))
            };
            if written.is_empty() || matches!(written[..], [only] if dominated(only)) {
                continue;
            }
            live_in.trace(cfg, register, occurrences, drop);
            // A value needs a phi where it is live and its block's dominance ends. The deepest
            // definition goes first, so a block is walked once, for the value that reaches it.
            let positions = written.iter().map(|&block| dominators.position(block));
            let mut definitions: BinaryHeap<_> = positions.collect();
            while let Some(position) = definitions.pop() {
                let home = dominators.preorder[position];
                pending.extend(walked.insert(register, home).then_some(home));
                while let Some(block) = pending.pop() {
                    let successors = cfg[block].successors.iter();
                    for &next in successors.filter(|&&next| live_in.live.contains(register, next)) {
                        if next != home && dominators.dominates(home, next) {
                            pending.extend(walked.insert(register, next).then_some(next));
                        } else if joined.insert(register, next) {
                            let definition = Definition::Phi {
                                block: next,
                                inputs: Vec::new(),
                            };
                            let phi = self.add(RegId::new(register), definition);
                            self.phis[next.index()].push(phi);
                            definitions.push(dominators.position(next));
                        }
                    }
                }
            }
        }
    }

    fn rename(&mut self, body: &Body<'_>, cfg: &Cfg, dominators: &Dominators) {
        let mut current: Vec<_> = (0..body.registers.len()).map(ValueId::new).collect();
        let mut replaced: Vec<(BlockId, ValueId)> = Vec::new();
        for &block in &dominators.preorder {
            while let Some((_, old)) = replaced.pop_if(|(at, _)| !dominators.dominates(*at, block))
            {
                current[self[old].register.index()] = old;
            }
            for &phi in self.phis(block) {
                replaced.push((
                    block,
                    std::mem::replace(&mut current[self[phi].register.index()], phi),
                ));
            }
            for inst in cfg[block].instructions() {
                let instruction = &body[inst];
                self.uses[inst.index()] = instruction
                    .reads()
                    .iter()
                    .map(|register| current[register.index()])
                    .collect();
                let first = self.values.len();
                for (index, register) in instruction.writes().into_iter().enumerate() {
                    let old = current[register.index()];
                    let previous = instruction.guard.map(|_| old);
                    current[register.index()] = self.add(
                        register,
                        Definition::Instruction {
                            inst,
                            index,
                            previous,
                        },
                    );
                    replaced.push((block, old));
                }
                self.results[inst.index()] = first..self.values.len();
            }
            for phi in cfg[block]
                .successors
                .iter()
                .flat_map(|next| &self.phis[next.index()])
            {
                if let Value {
                    register,
                    definition: Definition::Phi { inputs, .. },
                } = &mut self.values[phi.index()]
                {
                    inputs.push((block, current[register.index()]));
                }
            }
        }
    }

    fn link_users(&mut self) {
        self.users = vec![SmallVec::new(); self.values.len()];
        self.merged_into = vec![SmallVec::new(); self.values.len()];
        for (index, values) in self.uses.iter().enumerate() {
            for value in values {
                push_new(&mut self.users[value.index()], InstId::new(index));
            }
        }
        for (index, value) in self.values.iter().enumerate() {
            for input in value.merges() {
                push_new(&mut self.merged_into[input.index()], ValueId::new(index));
            }
        }
    }
}

impl Value {
    /// The earlier values that it may simply be: a phi's inputs, or what a false guard leaves.
    pub fn merges(&self) -> impl Iterator<Item = ValueId> {
        let (inputs, previous) = match &self.definition {
            Definition::Entry => (&[][..], None),
            Definition::Instruction { previous, .. } => (&[][..], *previous),
            Definition::Phi { inputs, .. } => (&inputs[..], None),
        };
        inputs.iter().map(|&(_, input)| input).chain(previous)
    }
}

impl Index<ValueId> for Ssa {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }
}
