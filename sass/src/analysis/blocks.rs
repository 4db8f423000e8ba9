//! Basic blocks, and the ways between them.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::Refusal;
use crate::cubin::Kernel;
use crate::isa::Flow;

#[derive(Debug)]
pub struct Block {
    pub instructions: Range<usize>,
    /// The blocks that may follow within its function. That includes the one after a call.
    pub successors: SmallVec<[usize; 2]>,
    /// The first block of the function that it ends by calling.
    pub callee: Option<usize>,
}

/// A kernel's blocks, in the order of its code.
#[derive(Debug)]
pub struct Blocks(pub Vec<Block>);

impl Blocks {
    pub fn find(kernel: &Kernel<'_>) -> Result<Self, Refusal> {
        let (code, tables) = (&kernel.code, kernel.jump_tables());
        let mut starts: Vec<usize> = kernel
            .functions
            .iter()
            .map(|function| function.start)
            .collect();
        starts.extend(tables.values().flatten());
        for (index, instruction) in code.iter().enumerate() {
            if let Some(target) = instruction.target(index) {
                if target >= code.len() {
                    return Err(Refusal::damaged("a branch leaves the code"));
                }
                starts.push(target);
            }
            if instruction.flow(index) != Flow::Next {
                starts.push(index + 1);
            }
        }
        starts.push(code.len());
        starts.sort_unstable();
        starts.dedup();

        let block_at = |index: usize| starts.partition_point(|&start| start < index);
        let is_function = |index| kernel.function_at(index).start == index;
        let block = |range: &[usize]| {
            let (start, end) = (range[0], range[1]);
            let (last, mut callee) = (&code[end - 1], None);
            let (mut targets, goes_on): (SmallVec<[usize; 2]>, _) = match last.flow(end - 1) {
                Flow::Call(target) if is_function(target) => {
                    callee = Some(block_at(target));
                    (smallvec![], true)
                }
                Flow::Next | Flow::IndirectCall => (smallvec![], true),
                Flow::Jump(target) | Flow::Call(target) => {
                    (smallvec![target], last.is_conditional())
                }
                Flow::IndirectJump => {
                    let table = tables.get(&(end - 1));
                    let table =
                        table.ok_or_else(|| Refusal::Unknown("a jump without a table".into()))?;
                    (table[..].into(), last.is_conditional())
                }
                Flow::Return | Flow::Exit => (smallvec![], last.is_conditional()),
            };
            targets.extend((goes_on && end < code.len() && !is_function(end)).then_some(end));
            Ok(Block {
                instructions: start..end,
                successors: targets.into_iter().map(block_at).collect(),
                callee,
            })
        };
        starts
            .windows(2)
            .map(block)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// The index of the block that holds instruction `index`.
    pub fn holding(&self, index: usize) -> usize {
        self.0
            .partition_point(|block| block.instructions.end <= index)
    }

    /// The blocks that may run from `first` on until its function returns.
    pub fn reachable(&self, first: usize) -> impl Iterator<Item = &Block> {
        let (mut seen, mut pending) = (vec![false; self.0.len()], vec![first]);
        seen[first] = true;
        std::iter::from_fn(move || {
            let block = &self.0[pending.pop()?];
            let next = block.successors.iter().copied().chain(block.callee);
            pending.extend(next.filter(|&next| !std::mem::replace(&mut seen[next], true)));
            Some(block)
        })
    }
}
