//! Where the bounds of each root are fetched: as late as possible, but outside every loop that
//! the root outlives.

use rustc_hash::FxHashMap;

use crate::analysis::Analysis;
use crate::flow::{BlockId, Cfg, Definition};
use crate::roots::Root;

/// The most roots that keep their bounds from one turn of a loop to the next. Each takes four registers.
const MAX_REMEMBERED: usize = 3;

/// The roots that a function needs bounds for, each with the block that fetches them.
#[derive(Debug, Default)]
pub struct Fetches {
    /// The roots, in the order in which they were first needed.
    pub roots: Vec<Root>,
    /// Those that are looked up in a loop, where the next pointer is often in the same object.
    pub remembered: Vec<Root>,
    numbers: FxHashMap<Root, usize>,
    blocks: Vec<BlockId>,
    by_block: FxHashMap<BlockId, Vec<Root>>,
}

impl Fetches {
    /// Places the roots of `needs`, each given with a block that uses it, and those that they merge.
    pub fn new(
        analysis: &Analysis<'_, '_>,
        needs: impl IntoIterator<Item = (Root, BlockId)>,
    ) -> Self {
        let Analysis { flow, roots, .. } = analysis;
        let mut fetches = Self::default();
        let mut pending: Vec<_> = needs.into_iter().collect();
        pending.reverse();
        while let Some((root, block)) = pending.pop() {
            if let Some(&number) = fetches.numbers.get(&root) {
                let place = &mut fetches.blocks[number];
                while !flow.dominators.dominates(*place, block) && *place != Cfg::ENTRY {
                    *place = flow.dominators.parent(*place).unwrap_or(Cfg::ENTRY);
                }
                continue;
            }
            fetches.numbers.insert(root, fetches.roots.len());
            fetches.roots.push(root);
            fetches.blocks.push(block);
            if let Root::Merge { value, .. } = root {
                for (position, input) in roots.merge_inputs(value).iter().enumerate() {
                    let from = match &flow.ssa[value].definition {
                        Definition::Phi { inputs, .. } => inputs[position].0,
                        _ => flow.block_of_value(value),
                    };
                    pending.extend(input.map(|input| (input, from)));
                }
            }
        }
        for (&root, place) in fetches.roots.iter().zip(&mut fetches.blocks) {
            let defined = root
                .value()
                .map_or(Cfg::ENTRY, |value| flow.block_of_value(value));
            while let Some(outlived) = flow
                .loops
                .innermost(*place)
                .filter(|&id| !flow.loops[id].contains(defined))
            {
                *place = flow
                    .dominators
                    .parent(flow.loops[outlived].header)
                    .unwrap_or(Cfg::ENTRY);
            }
            fetches.by_block.entry(*place).or_default().push(root);
        }
        let depth = |root| {
            fetches
                .block_of(root)
                .map_or(0, |place| flow.loops.around(place).count())
        };
        let mut in_loops: Vec<_> = fetches
            .roots
            .iter()
            .copied()
            .filter(|&root| matches!(root, Root::Value(_)) && depth(root) > 0)
            .collect();
        in_loops.sort_by_cached_key(|&root| std::cmp::Reverse(depth(root)));
        in_loops.truncate(MAX_REMEMBERED);
        fetches.remembered = in_loops;
        fetches
    }

    /// A number that is unique to a needed root.
    pub fn number(&self, root: Root) -> Option<usize> {
        self.numbers.get(&root).copied()
    }

    /// The block that fetches a root's bounds.
    pub fn block_of(&self, root: Root) -> Option<BlockId> {
        Some(self.blocks[self.number(root)?])
    }

    /// The roots whose bounds a block fetches.
    pub fn in_block(&self, block: BlockId) -> &[Root] {
        self.by_block.get(&block).map_or(&[], Vec::as_slice)
    }
}
