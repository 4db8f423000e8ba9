//! The dominator tree, by the method of Lengauer and Tarjan, which no shape of graph makes quadratic.

use std::ops::Range;

use smallvec::SmallVec;

use super::{BlockId, Cfg};

/// Which blocks lie on every path from the entry to which.
#[derive(Debug)]
pub struct Dominators {
    parent: Vec<Option<BlockId>>,
    /// The part of `preorder` that each block dominates; empty if it is unreachable.
    subtree: Vec<Range<usize>>,
    /// The reachable blocks, each directly followed by those that it dominates.
    pub preorder: Vec<BlockId>,
}

impl Dominators {
    /// Builds the tree.
    pub fn new(cfg: &Cfg) -> Self {
        let parent = parents(cfg);
        let mut sizes = vec![1; cfg.blocks.len()];
        for block in cfg.order.iter().rev() {
            if let Some(parent) = parent[block.index()] {
                sizes[parent.index()] += sizes[block.index()];
            }
        }
        let mut subtree = vec![0..0; cfg.blocks.len()];
        let mut next_free = vec![0; cfg.blocks.len()];
        let mut preorder = vec![Cfg::ENTRY; cfg.order.len()];
        for &block in &cfg.order {
            let size = sizes[block.index()];
            let start = parent[block.index()].map_or(0, |parent| {
                next_free[parent.index()] += size;
                next_free[parent.index()] - size
            });
            subtree[block.index()] = start..start + size;
            next_free[block.index()] = start + 1;
            preorder[start] = block;
        }
        Self {
            parent,
            subtree,
            preorder,
        }
    }

    /// The nearest other block that dominates `block`.
    pub fn parent(&self, block: BlockId) -> Option<BlockId> {
        self.parent[block.index()]
    }

    /// Whether every path to the reachable block `below` passes `above`. A block dominates itself.
    pub fn dominates(&self, above: BlockId, below: BlockId) -> bool {
        let below = &self.subtree[below.index()];
        !below.is_empty() && self.subtree[above.index()].contains(&below.start)
    }

    /// A reachable block's index in [`Self::preorder`].
    pub(super) fn position(&self, block: BlockId) -> usize {
        self.subtree[block.index()].start
    }
}

/// Works on positions in [`Cfg::search`].
fn parents(cfg: &Cfg) -> Vec<Option<BlockId>> {
    let count = cfg.search.len();
    let mut position = vec![0; cfg.blocks.len()];
    for (own, (block, _)) in cfg.search.iter().enumerate() {
        position[block.index()] = own;
    }
    let mut forest = Forest::new(count);
    let mut above = vec![0; count];
    // For each block, those whose semidominator it is.
    let mut waiting = vec![SmallVec::<[usize; 2]>::new(); count];
    for (own, &(block, parent)) in cfg.search.iter().enumerate().skip(1).rev() {
        for from in &cfg[block].predecessors {
            let least = forest.least_above(position[from.index()]);
            forest.semi[own] = forest.semi[own].min(forest.semi[least]);
        }
        waiting[forest.semi[own]].push(own);
        forest.ancestor[own] = Some(parent);
        for below in std::mem::take(&mut waiting[parent]) {
            let least = forest.least_above(below);
            let is_bypassed = forest.semi[least] < forest.semi[below];
            above[below] = if is_bypassed { least } else { parent };
        }
    }
    let mut parent = vec![None; cfg.blocks.len()];
    for (own, (block, _)) in cfg.search.iter().enumerate().skip(1) {
        if above[own] != forest.semi[own] {
            above[own] = above[above[own]];
        }
        parent[block.index()] = Some(cfg.search[above[own]].0);
    }
    parent
}

/// The part of the search's tree that has been worked through, with its paths compressed.
struct Forest {
    /// Each block's semidominator: the earliest with a path to it through later blocks only.
    semi: Vec<usize>,
    ancestor: Vec<Option<usize>>,
    /// The block with the earliest semidominator on the path that `ancestor` skips.
    least: Vec<usize>,
}

impl Forest {
    fn new(count: usize) -> Self {
        Self {
            semi: (0..count).collect(),
            ancestor: vec![None; count],
            least: (0..count).collect(),
        }
    }

    /// The block with the earliest semidominator from `block` up to, but without, its tree's root.
    fn least_above(&mut self, block: usize) -> usize {
        let upwards = std::iter::successors(Some(block), |&own| self.ancestor[own]);
        let mut path: SmallVec<[usize; 8]> = upwards.collect();
        let root = path.pop();
        for pair in path.windows(2).rev() {
            let (own, next) = (pair[0], pair[1]);
            if self.semi[self.least[next]] < self.semi[self.least[own]] {
                self.least[own] = self.least[next];
            }
            self.ancestor[own] = root;
        }
        self.least[block]
    }
}
