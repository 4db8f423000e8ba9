//! Where the bounds of each root are fetched: as late as possible, but outside every loop that
//! the root outlives.

use rustc_hash::FxHashMap;

use crate::analysis::Analysis;
use crate::flow::{BlockId, Cfg, Definition};
use crate::roots::Root;

/// The roots that a function needs bounds for, each with the block that fetches them.
#[derive(Debug, Default)]
pub struct Homes {
    /// The roots, in the order in which they were first needed.
    pub roots: Vec<Root>,
    numbers: FxHashMap<Root, usize>,
    homes: Vec<BlockId>,
    by_block: FxHashMap<BlockId, Vec<Root>>,
}

impl Homes {
    /// Places the roots of `needs`, each given with a block that uses it, and those that they merge.
    pub fn new(
        analysis: &Analysis<'_, '_>,
        needs: impl IntoIterator<Item = (Root, BlockId)>,
    ) -> Self {
        let Analysis { flow, roots, .. } = analysis;
        let mut homes = Self::default();
        let mut pending: Vec<_> = needs.into_iter().collect();
        pending.reverse();
        while let Some((root, block)) = pending.pop() {
            if let Some(&number) = homes.numbers.get(&root) {
                let home = &mut homes.homes[number];
                while !flow.dominators.dominates(*home, block) && *home != Cfg::ENTRY {
                    *home = flow.dominators.parent(*home).unwrap_or(Cfg::ENTRY);
                }
                continue;
            }
            homes.numbers.insert(root, homes.roots.len());
            homes.roots.push(root);
            homes.homes.push(block);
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
        for (&root, home) in homes.roots.iter().zip(&mut homes.homes) {
            let defined = root
                .value()
                .map_or(Cfg::ENTRY, |value| flow.block_of_value(value));
            while let Some(outlived) = flow
                .loops
                .innermost(*home)
                .filter(|&id| !flow.loops[id].contains(defined))
            {
                *home = flow
                    .dominators
                    .parent(flow.loops[outlived].header)
                    .unwrap_or(Cfg::ENTRY);
            }
            homes.by_block.entry(*home).or_default().push(root);
        }
        homes
    }

    /// A number that is unique to a needed root.
    pub fn number(&self, root: Root) -> Option<usize> {
        self.numbers.get(&root).copied()
    }

    /// The block that fetches a root's bounds.
    pub fn home(&self, root: Root) -> Option<BlockId> {
        Some(self.homes[self.number(root)?])
    }

    /// The roots whose bounds a block fetches.
    pub fn in_block(&self, block: BlockId) -> &[Root] {
        self.by_block.get(&block).map_or(&[], Vec::as_slice)
    }
}
