//! Which registers hold a value that is still needed.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::{BlockId, Cfg};
use crate::ir::{Body, InstId, RegId};

/// The most entries in all live sets for each instruction, which keeps their size linear.
const ENTRIES_PER_INSTRUCTION: usize = 256;

/// The blocks that write a register, and those that may read what it held when they began.
#[derive(Clone, Default)]
pub(super) struct Occurrences {
    pub written: SmallVec<[BlockId; 2]>,
    pub exposed: SmallVec<[BlockId; 2]>,
}

/// The [`Occurrences`] of each register.
pub(super) fn occurrences(body: &Body<'_>, cfg: &Cfg) -> Vec<Occurrences> {
    let mut all = vec![Occurrences::default(); body.registers.len()];
    for inst in cfg.instructions() {
        let (block, instruction) = (cfg.block_of(inst), &body[inst]);
        let writes = instruction.writes();
        let kept = writes.iter().filter(|_| instruction.guard.is_some());
        for register in instruction.reads().iter().chain(kept) {
            let Occurrences { written, exposed } = &mut all[register.index()];
            if written.last() != Some(&block) {
                push_new(exposed, block);
            }
        }
        for register in &writes {
            push_new(&mut all[register.index()].written, block);
        }
    }
    all
}

/// Appends an item unless it is the last already.
pub(super) fn push_new<T: PartialEq>(list: &mut SmallVec<[T; 2]>, item: T) {
    if list.last() != Some(&item) {
        list.push(item);
    }
}

/// A set of blocks that is emptied in constant time, by moving on to another register.
pub(super) struct BlockSet {
    marks: Vec<usize>,
}

impl BlockSet {
    pub fn new(cfg: &Cfg) -> Self {
        Self {
            marks: vec![usize::MAX; cfg.blocks.len()],
        }
    }

    pub fn insert(&mut self, register: usize, block: BlockId) -> bool {
        std::mem::replace(&mut self.marks[block.index()], register) != register
    }

    pub fn contains(&self, register: usize, block: BlockId) -> bool {
        self.marks[block.index()] == register
    }
}

/// Finds the blocks at whose start one register after another is live.
pub(super) struct LiveIn {
    writes: BlockSet,
    pub live: BlockSet,
}

impl LiveIn {
    pub fn new(cfg: &Cfg) -> Self {
        Self {
            writes: BlockSet::new(cfg),
            live: BlockSet::new(cfg),
        }
    }

    /// Fills `live` for a register, and calls `visit` on each of those blocks.
    pub fn trace(
        &mut self,
        cfg: &Cfg,
        register: usize,
        occurrences: &Occurrences,
        mut visit: impl FnMut(BlockId),
    ) {
        for &block in &occurrences.written {
            self.writes.insert(register, block);
        }
        let mut pending = occurrences.exposed.clone();
        while let Some(block) = pending.pop() {
            if self.live.insert(register, block) {
                visit(block);
                pending.extend(
                    cfg[block]
                        .predecessors
                        .iter()
                        .copied()
                        .filter(|&from| !self.writes.contains(register, from)),
                );
            }
        }
    }
}

/// The registers that are live at the start of each block.
#[derive(Debug)]
pub struct Liveness {
    live_in: Vec<Vec<RegId>>,
}

impl Liveness {
    /// Finds them, unless far more are live than any GPU has.
    pub fn new(body: &Body<'_>, cfg: &Cfg) -> Option<Self> {
        let mut live_in = vec![Vec::new(); cfg.blocks.len()];
        let mut tracer = LiveIn::new(cfg);
        let mut entries = 0;
        for (register, occurrences) in occurrences(body, cfg).iter().enumerate() {
            tracer.trace(cfg, register, occurrences, |block| {
                entries += 1;
                live_in[block.index()].push(RegId::new(register));
            });
            if entries > ENTRIES_PER_INSTRUCTION * body.instructions.len() {
                return None;
            }
        }
        Some(Self { live_in })
    }

    /// The registers that are live just before an instruction.
    pub fn before(&self, body: &Body<'_>, cfg: &Cfg, inst: InstId) -> BTreeSet<RegId> {
        let block = &cfg[cfg.block_of(inst)];
        let mut live: BTreeSet<_> = block
            .successors
            .iter()
            .flat_map(|next| &self.live_in[next.index()])
            .copied()
            .collect();
        for instruction in body.instructions[inst.index()..block.range.end]
            .iter()
            .rev()
        {
            for register in instruction
                .writes()
                .iter()
                .filter(|_| instruction.guard.is_none())
            {
                live.remove(register);
            }
            live.extend(instruction.reads());
        }
        live
    }
}
