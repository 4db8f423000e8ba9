//! Basic blocks and the edges between them.

use std::ops::{Index, Range};

use smallvec::SmallVec;

use crate::id::index_type;
use crate::ir::{Body, InstId, Instruction, LabelId, LabelKind, Operand};

index_type! {
    /// An index into [`Cfg::blocks`]. Blocks are numbered in the order of the text.
    BlockId;
}

/// Instructions that run one after the other. Only the last may jump, and calls do not end a block.
#[derive(Clone, Debug, Default)]
pub struct Block {
    /// Indexes of its instructions. Empty for the first and the last block.
    pub range: Range<usize>,
    /// Where control may go next, without repeats. A branch's target comes before its fall-through.
    pub successors: SmallVec<[BlockId; 2]>,
    /// The reachable blocks that control may come from, without repeats.
    pub predecessors: SmallVec<[BlockId; 2]>,
}

impl Block {
    /// Its instructions.
    pub fn instructions(&self) -> impl DoubleEndedIterator<Item = InstId> + use<> {
        self.range.clone().map(InstId::new)
    }

    /// Its last instruction.
    pub fn last(&self) -> Option<InstId> {
        self.instructions().next_back()
    }
}

/// The control-flow graph of a function.
#[derive(Debug)]
pub struct Cfg {
    /// An empty entry, the blocks of the text, and an empty block for the end of the text.
    pub blocks: Vec<Block>,
    /// The reachable blocks in reverse postorder.
    pub order: Vec<BlockId>,
    /// The same in preorder, each with the position of the block from which the search reached it.
    pub(super) search: Vec<(BlockId, usize)>,
    block_of: Vec<BlockId>,
}

impl Cfg {
    /// The first block, which is empty and has no predecessors.
    pub const ENTRY: BlockId = BlockId(0);

    /// Cuts a body into blocks. Labels that nothing jumps to do not start one.
    pub fn new(body: &Body<'_>) -> Self {
        let count = body.instructions.len();
        let mut starts = vec![false; count + 1];
        (starts[0], starts[count]) = (true, true);
        for (id, instruction) in body
            .iter()
            .filter(|(_, instruction)| instruction.is_terminator())
        {
            starts[id.index() + 1] = true;
            for target in targets(body, instruction) {
                starts[target.index()] = true;
            }
        }

        let mut blocks = vec![Block::default()];
        let mut block_of = Vec::with_capacity(count + 1);
        for (index, starts) in starts.into_iter().enumerate() {
            if starts {
                blocks.push(Block {
                    range: index..index,
                    ..Block::default()
                });
            }
            let last = blocks.len() - 1;
            blocks[last].range.end = count.min(index + 1);
            block_of.push(BlockId::new(last));
        }

        let end = blocks.len() - 1;
        let mut seen_from = vec![usize::MAX; blocks.len()];
        for (index, block) in blocks[..end].iter_mut().enumerate() {
            let jump = block
                .last()
                .map(|last| &body[last])
                .filter(|last| last.is_terminator());
            let taken = jump
                .into_iter()
                .flat_map(|jump| targets(body, jump))
                .map(|to| block_of[to.index()]);
            let next = jump
                .is_none_or(|jump| jump.guard.is_some())
                .then(|| BlockId::new(index + 1));
            let is_new =
                |to: &BlockId| std::mem::replace(&mut seen_from[to.index()], index) != index;
            block.successors = taken.chain(next).filter(is_new).collect();
        }

        let (order, search) = depth_first(&blocks);
        for &from in &order {
            for to in blocks[from.index()].successors.clone() {
                blocks[to.index()].predecessors.push(from);
            }
        }
        Self {
            blocks,
            order,
            search,
            block_of,
        }
    }

    /// The block that holds an instruction, or that a label stands before.
    pub fn block_of(&self, instruction: InstId) -> BlockId {
        self.block_of[instruction.index()]
    }

    /// Whether control can get to a block.
    pub fn is_reachable(&self, block: BlockId) -> bool {
        block == Self::ENTRY || !self[block].predecessors.is_empty()
    }

    /// The reachable instructions, each after all that dominate it.
    pub fn instructions(&self) -> impl DoubleEndedIterator<Item = InstId> {
        self.order
            .iter()
            .flat_map(|&block| self[block].instructions())
    }
}

impl Index<BlockId> for Cfg {
    type Output = Block;

    fn index(&self, id: BlockId) -> &Block {
        &self.blocks[id.index()]
    }
}

/// The instructions that a `bra` or `brx` may jump to.
fn targets<'b>(body: &'b Body<'_>, jump: &'b Instruction<'_>) -> impl Iterator<Item = InstId> + 'b {
    let labels: &[LabelId] = match jump.operands.last() {
        Some(Operand::Label(label)) => match &body[*label].kind {
            LabelKind::BranchTargets(labels) => labels,
            _ => std::slice::from_ref(label),
        },
        _ => &[],
    };
    labels.iter().filter_map(|&label| match body[label].kind {
        LabelKind::Code(at) => Some(at),
        _ => None,
    })
}

/// [`Cfg::order`] and [`Cfg::search`].
fn depth_first(blocks: &[Block]) -> (Vec<BlockId>, Vec<(BlockId, usize)>) {
    let (mut order, mut search) = (Vec::with_capacity(blocks.len()), vec![(Cfg::ENTRY, 0)]);
    let mut seen = vec![false; blocks.len()];
    let mut stack = vec![(0, blocks[0].successors.iter())];
    while let Some((position, successors)) = stack.last_mut() {
        match successors.find(|next| !std::mem::replace(&mut seen[next.index()], true)) {
            Some(&next) => {
                search.push((next, *position));
                stack.push((search.len() - 1, blocks[next.index()].successors.iter()));
            }
            None => {
                order.push(search[*position].0);
                stack.pop();
            }
        }
    }
    order.reverse();
    (order, search)
}
