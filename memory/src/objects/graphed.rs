//! The entries that kernels find for the allocation nodes of graphs, and the blocks of CUDA's pools.
//!
//! These share addresses in the order of a graph or a stream, which no table can follow. So an entry
//! covers all that overlap, for as long as an executable graph or a queued kernel has one of them.

use std::ops::Range;

use gpusafe_plan::{Neighbours, Resolved};
use gpusafe_uapi::device::Entry;

use super::Registry;
use crate::driver::ContextHandle;

/// Allocations that overlap.
pub(super) struct Cluster {
    end: u64,
    /// How many they are.
    nodes: usize,
    /// They are not all the same range.
    mixed: bool,
    /// The program has freed them, and kernels have been told.
    dead: bool,
    /// The context that their graphs die with. Without one, it may be any.
    context: Option<ContextHandle>,
}

impl Registry {
    /// Adds an allocation node of an executable graph that dies with `context`, if that is known.
    pub fn add_node(&mut self, range: Range<u64>, context: Option<ContextHandle>) {
        if !range.is_empty() {
            self.at_once(|this| this.merge_node(range, context));
        }
    }

    fn merge_node(&mut self, range: Range<u64>, mut context: Option<ContextHandle>) {
        let others = (self.foreign.within(&range)).filter(|object| !object.is_node());
        for base in others.map(|object| object.base).collect::<Vec<_>>() {
            self.forget(base);
        }
        let (mut base, mut end, mut nodes, mut mixed) = (range.start, range.end, 1, false);
        while let Some(start) = self.cluster_in(&range)
            && let Some(other) = self.remove_cluster(start)
        {
            mixed |= other.mixed || (start..other.end) != range;
            context = context.filter(|&own| other.context == Some(own));
            (base, end, nodes) = (base.min(start), end.max(other.end), nodes + other.nodes);
        }
        self.clusters.insert(
            base,
            Cluster {
                end,
                nodes,
                mixed,
                dead: false,
                context,
            },
        );
        self.publish_cluster(base, false);
    }

    /// The bounds for a `pointer` that has been `resolved`, given the nodes that overlap its object. One
    /// into the middle may be a biased pointer to another that is live, which kernels could not tell from an overflow.
    /// Then it gets those of all. `live_in` tells whether a range holds a live node besides the one at a base.
    #[inline]
    pub fn among_nodes(
        &self,
        pointer: u64,
        resolved: Resolved,
        live_in: impl FnOnce(Range<u64>, u64) -> bool,
    ) -> Resolved {
        let (Resolved::Live { base, .. } | Resolved::Dead { base, .. }) = resolved else {
            return resolved;
        };
        let cluster = (self.cluster_in(&(base..base + 1)))
            .map(|start| start..self.clusters[&start].end)
            .filter(|cluster| live_in(cluster.clone(), base));
        match (cluster, resolved.neighbours()) {
            (Some(all), _) if base != pointer => Resolved::live(all.start, all.end - all.start),
            (_, Neighbours::Pooled(_)) if self.tables.is_strict => resolved.among(Neighbours::Any),
            // Kernels can look up the others, which have entries of their own.
            (None, Neighbours::Pooled(gaps)) if base == pointer => {
                resolved.among(Neighbours::Chunks(gaps))
            }
            _ => resolved,
        }
    }

    /// Whether `address` is in one of these allocations at some time, and so may be in use though
    /// another's padding lies there at others.
    pub fn is_in_some_node(&self, address: u64) -> bool {
        self.cluster_in(&(address..address.saturating_add(1)))
            .is_some()
    }

    fn publish_cluster(&mut self, base: u64, dead: bool) {
        let Some(cluster) = self.clusters.get_mut(&base) else {
            return;
        };
        cluster.dead = dead;
        let size = (cluster.end - base) | if dead { Entry::DEAD } else { 0 };
        let is_mixed = cluster.mixed && !dead;
        self.at_once(|this| {
            this.overflowed |= !this.tables.set_foreign(base, size);
            if is_mixed {
                this.tables.set_parts(Entry { base, size }, 0, false);
            }
        });
    }

    /// Notes that a call has freed the allocation at `base`, which queued launches may still use.
    pub fn free_node(&mut self, base: u64) {
        if let Some(base) = self.cluster_in(&(base..base + 1)) {
            self.freed_nodes.insert(base, self.positions.now());
        }
    }

    /// Tells kernels of the frees that came no later than `settled`, before which all launches are done.
    pub(super) fn settle_nodes(&mut self, settled: u64) {
        let due = self
            .freed_nodes
            .extract_if(|_, position| *position <= settled);
        for base in due.map(|(base, _)| base).collect::<Vec<_>>() {
            if self.is_unused(base) {
                self.remove_cluster(base);
            } else if !self.holds_live_allocation(base) {
                self.publish_cluster(base, true);
            }
        }
    }

    /// Undoes both, for a graph that is about to allocate `range` again.
    pub fn revive_node(&mut self, range: &Range<u64>) {
        if let Some(base) = self.cluster_in(range) {
            self.freed_nodes.remove(&base);
            if self.clusters[&base].dead {
                self.publish_cluster(base, false);
            }
        }
    }

    fn holds_live_allocation(&self, base: u64) -> bool {
        let end = self.clusters.get(&base).map_or(base, |cluster| cluster.end);
        (self.foreign.within(&(base..end))).any(|object| object.is_live())
    }

    /// Undoes [`Registry::add_node`]. An allocation that outlives its graph keeps its entry.
    pub fn remove_node(&mut self, range: &Range<u64>) {
        if let Some(cluster) =
            (self.cluster_in(range)).and_then(|base| self.clusters.get_mut(&base))
        {
            cluster.nodes = cluster.nodes.saturating_sub(1);
        }
        self.prune_cluster(range);
    }

    /// Whether neither a graph nor a live allocation needs the entry at `base`.
    fn is_unused(&self, base: u64) -> bool {
        (self.clusters.get(&base)).is_some_and(|cluster| cluster.nodes == 0)
            && !self.holds_live_allocation(base)
    }

    /// Drops the entry in `range` if it is unused, once the launches so far are done.
    pub(super) fn prune_cluster(&mut self, range: &Range<u64>) {
        let Some(base) = self.cluster_in(range).filter(|&base| self.is_unused(base)) else {
            return;
        };
        let now = self.positions.now();
        if now <= self.positions.settled() {
            self.remove_cluster(base);
        } else {
            self.freed_nodes.insert(base, now);
        }
    }

    /// Drops the entries of the graphs that may have died, unseen, with `context`.
    pub fn drop_nodes_of(&mut self, context: ContextHandle) {
        let dying = (self.clusters.iter())
            .filter(|(_, cluster)| cluster.context.is_none_or(|own| own == context));
        for base in dying.map(|(&base, _)| base).collect::<Vec<_>>() {
            self.remove_cluster(base);
        }
    }

    /// Drops the entries that overlap `range`, which CUDA has given to something else.
    pub(super) fn drop_clusters(&mut self, range: &Range<u64>) {
        while let Some(base) = self.cluster_in(range) {
            self.remove_cluster(base);
        }
    }

    fn cluster_in(&self, range: &Range<u64>) -> Option<u64> {
        let (&base, cluster) = self.clusters.range(..range.end).next_back()?;
        (cluster.end > range.start).then_some(base)
    }

    fn remove_cluster(&mut self, base: u64) -> Option<Cluster> {
        self.tables.remove_foreign(base);
        self.freed_nodes.remove(&base);
        self.clusters.remove(&base)
    }
}
