//! Control and data flow: blocks, dominators, loops, values and calls.

mod calls;
mod cfg;
mod dominators;
mod liveness;
mod loops;
mod ssa;

pub use calls::CallGraph;
pub use cfg::{Block, BlockId, Cfg};
pub use dominators::Dominators;
pub use liveness::Liveness;
pub use loops::{Loop, LoopId, Loops};
pub use ssa::{Definition, Ssa, Value, ValueId};

use crate::ir::{Body, InstId};

/// All that is known about the flow of one function.
#[derive(Debug)]
pub struct Flow {
    /// Its blocks.
    pub cfg: Cfg,
    /// Which blocks lie on every path to which.
    pub dominators: Dominators,
    /// Its natural loops.
    pub loops: Loops,
    /// Which definition each use of a register sees.
    pub ssa: Ssa,
}

impl Flow {
    /// Analyses a body.
    pub fn new(body: &Body<'_>) -> Self {
        let cfg = Cfg::new(body);
        let dominators = Dominators::new(&cfg);
        let loops = Loops::new(&cfg, &dominators);
        let ssa = Ssa::new(body, &cfg, &dominators);
        Self {
            cfg,
            dominators,
            loops,
            ssa,
        }
    }

    /// Whether every path to `later` passes `earlier` first.
    pub fn precedes(&self, earlier: InstId, later: InstId) -> bool {
        let (first, second) = (self.cfg.block_of(earlier), self.cfg.block_of(later));
        if first == second {
            earlier < later
        } else {
            self.dominators.dominates(first, second)
        }
    }

    /// The block in which a value comes to be.
    pub fn block_of_value(&self, value: ValueId) -> BlockId {
        match self.ssa[value].definition {
            Definition::Entry => Cfg::ENTRY,
            Definition::Instruction { inst, .. } => self.cfg.block_of(inst),
            Definition::Phi { block, .. } => block,
        }
    }
}
