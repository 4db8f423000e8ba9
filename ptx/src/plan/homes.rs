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
pub struct Homes {
    /// The roots, in the order in which they were first needed.
    pub roots: Vec<Root>,
    /// Those that are looked up in a loop, where the next pointer is often in the same object.
    pub remembered: Vec<Root>,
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
        let depth = |root| {
            homes
                .home(root)
                .map_or(0, |home| flow.loops.around(home).count())
        };
        let mut in_loops: Vec<_> = homes
            .roots
            .iter()
            .copied()
            .filter(|&root| matches!(root, Root::Value(_)) && depth(root) > 0)
            .collect();
        in_loops.sort_by_cached_key(|&root| std::cmp::Reverse(depth(root)));
        in_loops.truncate(MAX_REMEMBERED);
        homes.remembered = in_loops;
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
