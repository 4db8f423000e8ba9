//! Natural loops and their nesting. A cycle with several entries is not a loop here.

use std::ops::Index;

use super::{BlockId, Cfg, Dominators};
use crate::id::index_type;
use crate::ir::{InstId, MAX_NESTING};

index_type! {
    /// An index into [`Loops::loops`].
    LoopId;
}

/// The blocks that can get back to a header that dominates them.
#[derive(Clone, Debug)]
pub struct Loop {
    /// The only block that is entered from outside.
    pub header: BlockId,
    /// The blocks that jump back to the header.
    pub latches: Vec<BlockId>,
    /// All its blocks, with those of inner loops, sorted.
    pub blocks: Vec<BlockId>,
    /// The loop around it.
    pub parent: Option<LoopId>,
    /// 1 for an outermost loop.
    pub depth: usize,
}

impl Loop {
    /// Whether a block belongs to it.
    pub fn contains(&self, block: BlockId) -> bool {
        self.blocks.binary_search(&block).is_ok()
    }

    /// Its instructions, in the order of the text.
    pub fn instructions(&self, cfg: &Cfg) -> impl Iterator<Item = InstId> {
        self.blocks
            .iter()
            .flat_map(|&block| cfg[block].instructions())
    }
}

/// The loops of a function, down to a depth of [`MAX_NESTING`].
#[derive(Debug)]
pub struct Loops {
    /// Each loop comes before those inside it.
    pub loops: Vec<Loop>,
    innermost: Vec<Option<LoopId>>,
}

impl Loops {
    /// Finds the loops.
    pub fn new(cfg: &Cfg, dominators: &Dominators) -> Self {
        let mut loops: Vec<Loop> = Vec::new();
        let mut innermost: Vec<Option<LoopId>> = vec![None; cfg.blocks.len()];
        for &header in &cfg.order {
            let sources = cfg[header].predecessors.iter().copied();
            let latches: Vec<_> = sources
                .filter(|&from| dominators.dominates(header, from))
                .collect();
            let parent = innermost[header.index()];
            let depth = parent.map_or(1, |parent| loops[parent.index()].depth + 1);
            if latches.is_empty() || depth > MAX_NESTING {
                continue;
            }
            let id = Some(LoopId::new(loops.len()));
            innermost[header.index()] = id;
            let mut blocks = vec![header];
            let mut pending = latches.clone();
            while let Some(block) = pending.pop() {
                if std::mem::replace(&mut innermost[block.index()], id) != id {
                    blocks.push(block);
                    pending.extend(&cfg[block].predecessors);
                }
            }
            blocks.sort_unstable();
            loops.push(Loop {
                header,
                latches,
                blocks,
                parent,
                depth,
            });
        }
        Self { loops, innermost }
    }

    /// The smallest loop that holds a block.
    pub fn innermost(&self, block: BlockId) -> Option<LoopId> {
        self.innermost[block.index()]
    }

    /// The loops that hold a block, from the inside out.
    pub fn around(&self, block: BlockId) -> impl Iterator<Item = LoopId> {
        std::iter::successors(self.innermost(block), |&id| self[id].parent)
    }
}

impl Index<LoopId> for Loops {
    type Output = Loop;

    fn index(&self, id: LoopId) -> &Loop {
        &self.loops[id.index()]
    }
}
