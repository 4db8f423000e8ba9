//! Whether a loop may exist in two copies, and which threads must then take the same one.

use crate::analysis::Analysis;
use crate::flow::{BlockId, Loop};
use crate::ir::{InstId, Instruction, Operand, Statement};

/// The threads that must take the same copy of a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Agreement {
    /// Each thread may choose for itself.
    Thread,
    /// Those of a warp that arrive together should agree. The loop's collectives name their
    /// threads, so they would also work across the copies.
    Active,
    /// All of a warp, which is sure to arrive.
    Warp,
    /// All of a block, which is sure to arrive, and can meet at this barrier.
    Block(u8),
}

/// What copying one instruction takes; `None` if it cannot be copied.
fn agreement(instruction: &Instruction<'_>) -> Option<Agreement> {
    Some(match instruction.opcode {
        "bar" if instruction.has("warp") => Agreement::Active,
        "bar" | "barrier" => {
            let for_all = instruction.has("sync")
                && (instruction.opcode == "bar" || instruction.has("aligned"));
            match instruction.operands[..] {
                [Operand::Int(barrier)] if for_all => Agreement::Block(barrier.try_into().ok()?),
                _ => return None,
            }
        }
        "shfl" | "vote" | "match" | "redux" if instruction.has("sync") => Agreement::Active,
        "activemask" => Agreement::Active,
        "mma" | "wmma" | "ldmatrix" | "stmatrix" | "movmatrix" => Agreement::Warp,
        "call" | "brx" | "shfl" | "vote" | "wgmma" | "tcgen05" | "mbarrier" | "alloca" => {
            return None;
        }
        _ if instruction.has("sync") || instruction.has("aligned") => return None,
        _ => Agreement::Thread,
    })
}

/// The most loops with barriers that are looked at, since each costs a walk of the whole function.
const MAX_BARRIER_LOOPS: u32 = 64;

/// Answers for the loops of one function.
pub struct Copying<'c> {
    analysis: &'c Analysis<'c, 'c>,
    /// For each instruction, whether it can see a variable of an inner scope.
    scoped: Vec<bool>,
    barrier_loops: u32,
}

impl<'c> Copying<'c> {
    pub fn new(analysis: &'c Analysis<'c, 'c>) -> Self {
        let (mut scoped, mut open) = (Vec::new(), Vec::new());
        for statement in &analysis.body.statements {
            match statement {
                Statement::Open => open.push((scoped.len(), false)),
                Statement::Variables(..) => {
                    open.last_mut().into_iter().for_each(|scope| scope.1 = true)
                }
                Statement::Instruction(_) => scoped.push(false),
                Statement::Close => {
                    if let Some((start, true)) = open.pop() {
                        scoped[start..].fill(true);
                    }
                }
                _ => {}
            }
        }
        Self {
            analysis,
            scoped,
            barrier_loops: 0,
        }
    }

    /// Who must agree on the copy to take; `None` if the loop cannot be copied.
    pub fn agreement(&mut self, the_loop: &Loop) -> Option<Agreement> {
        let Analysis { body, flow, .. } = self.analysis;
        let instructions = || the_loop.instructions(&flow.cfg);
        let mut needed = Agreement::Thread;
        for inst in instructions() {
            needed = needed.max(agreement(&body[inst]).filter(|_| !self.scoped[inst.index()])?);
        }
        if needed <= Agreement::Active {
            return Some(needed);
        }
        // If every thread that enters the loop must meet the others inside, it can before as well.
        let leaves = |&&block: &&BlockId| {
            let jump = flow.cfg[block].last().map(|last| body[last].opcode);
            matches!(jump, Some("ret" | "exit"))
                || flow.cfg[block]
                    .successors
                    .iter()
                    .any(|&to| !the_loop.contains(to))
        };
        let ends: Vec<_> = the_loop
            .blocks
            .iter()
            .filter(leaves)
            .chain(&the_loop.latches)
            .collect();
        let is_certain = |inst: InstId| {
            let block = flow.cfg.block_of(inst);
            body[inst].guard.is_none()
                && ends
                    .iter()
                    .all(|&&end| flow.dominators.dominates(block, end))
        };
        let meets =
            instructions().any(|inst| agreement(&body[inst]) == Some(needed) && is_certain(inst));
        (meets && (needed == Agreement::Warp || !self.has_barrier_beside(the_loop)))
            .then_some(needed)
    }

    /// Whether a barrier lies neither before nor after a loop. Programs pair such a barrier with
    /// those of the loop, though PTX forbids it, and one more would upset their count.
    fn has_barrier_beside(&mut self, the_loop: &Loop) -> bool {
        let Analysis { body, flow, .. } = self.analysis;
        self.barrier_loops += 1;
        if self.barrier_loops > MAX_BARRIER_LOOPS {
            return true;
        }
        let [after, before] = [true, false].map(|forward| {
            let (mut reached, mut open) =
                (vec![false; flow.cfg.blocks.len()], vec![the_loop.header]);
            while let Some(block) = open.pop() {
                if !std::mem::replace(&mut reached[block.index()], true) {
                    let block = &flow.cfg[block];
                    open.extend(if forward {
                        &block.successors
                    } else {
                        &block.predecessors
                    });
                }
            }
            reached
        });
        flow.cfg.instructions().any(|inst| {
            let (instruction, block) = (&body[inst], flow.cfg.block_of(inst).index());
            matches!(instruction.opcode, "bar" | "barrier" | "call")
                && !instruction.has("warp")
                && !after[block]
                && !before[block]
        })
    }
}
