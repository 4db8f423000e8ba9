//! The dominator tree, by the iterative method of Cooper, Harvey and Kennedy.

use std::ops::Range;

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

    /// For each block, the joins at which its dominance ends.
    pub(super) fn frontiers(&self, cfg: &Cfg) -> Vec<Vec<BlockId>> {
        let mut frontiers = vec![Vec::new(); cfg.blocks.len()];
        for &join in cfg
            .order
            .iter()
            .filter(|&&block| cfg[block].predecessors.len() > 1)
        {
            for &from in &cfg[join].predecessors {
                for block in std::iter::successors(Some(from), |&block| self.parent(block)) {
                    let frontier = &mut frontiers[block.index()];
                    if Some(block) == self.parent(join) || frontier.last() == Some(&join) {
                        break;
                    }
                    frontier.push(join);
                }
            }
        }
        frontiers
    }
}

fn parents(cfg: &Cfg) -> Vec<Option<BlockId>> {
    const UNSET: usize = usize::MAX;
    let mut rank = vec![UNSET; cfg.blocks.len()];
    for (position, block) in cfg.order.iter().enumerate() {
        rank[block.index()] = position;
    }
    let mut above = vec![UNSET; cfg.order.len()];
    above[0] = 0;
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (position, &block) in cfg.order.iter().enumerate().skip(1) {
            // Latest first, so that a join of many early exits walks their chain only once.
            let known = cfg[block]
                .predecessors
                .iter()
                .rev()
                .map(|from| rank[from.index()]);
            let common = known
                .filter(|&from| above[from] != UNSET)
                .reduce(|mut a, mut b| {
                    while a != b {
                        if a > b { a = above[a] } else { b = above[b] }
                    }
                    a
                });
            let common = common.unwrap_or(0);
            changed |= std::mem::replace(&mut above[position], common) != common;
        }
    }
    let mut parent = vec![None; cfg.blocks.len()];
    for (position, block) in cfg.order.iter().enumerate().skip(1) {
        parent[block.index()] = Some(cfg.order[above[position]]);
    }
    parent
}
