//! Reads what a graph will do: its kernels, its copies, and the memory that it allocates and frees.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;

use gpusafe_report::Operation;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Launches;
use super::graph_memory::NodeRange;
use super::nodes::KernelNode;
use crate::cuda::driver::*;
use crate::cuda::{Copy3d, Graph, MemsetNodeParams, Node, Result, Status, get, node_type};
use crate::findings::Span;
use crate::history::Invocation;
use crate::history::unpadded;
use crate::memory::transfers::spans_3d;
use gpusafe_memory::objects::{Extents, Object, State};

/// A graph's nodes in the order of their making, and its edges by the places of their ends there.
#[derive(Clone, Default)]
pub struct Layout {
    nodes: Vec<Node>,
    edges: Vec<(usize, usize)>,
}

/// The layouts of a graph and its child graphs, in the order in which a survey meets them.
pub type Layouts = Vec<Layout>;

/// By which handles an executable graph knows the nodes of a graph.
#[derive(Clone, Copy)]
pub enum Names<'a> {
    /// By their own.
    Own,
    /// By those at the same places in the graph that it was made from, if that was made alike.
    Like(&'a [Layout]),
    /// By none that can be had.
    Unknown,
}

#[derive(Default)]
pub struct Survey {
    pub layouts: Layouts,
    /// Its child graphs' nodes, each with its range of `kernels`.
    pub children: Vec<(Node, Range<usize>)>,
    pub kernels: Vec<KernelNode>,
    /// What its copy and memset nodes touch, outside its own allocations.
    pub spans: Vec<(Node, Span)>,
    /// Its allocations, as they stand when it has run.
    pub allocations: Extents,
    /// The bytes of each of its allocation nodes.
    pub ranges: Vec<NodeRange>,
    /// The allocations of other graphs that it frees.
    pub frees: Vec<u64>,
    /// It has conditional nodes, whose bodies cannot be read.
    pub opaque: bool,
    /// It records some of the program's events.
    pub records_events: bool,
    /// It has a host function, or may wait for a word or semaphore.
    pub waits: bool,
    /// Some nodes may have been given other kernels than those listed.
    pub outdated: bool,
    /// The kernels that those nodes were last given.
    pub replacements: FxHashMap<Node, Vec<Invocation>>,
}

fn layout(graph: Graph) -> Result<Layout> {
    let (mut node_count, mut edge_count) = (0, 0);
    // SAFETY: each first call gives a count, and each second fills arrays of that length.
    let (nodes, from, to) = unsafe {
        cuGraphGetNodes(graph, null_mut(), &mut node_count)?;
        cuGraphGetEdges_v2(graph, null_mut(), null_mut(), null_mut(), &mut edge_count)?;
        let mut nodes = vec![Node::default(); node_count];
        let (mut from, mut to, mut data) = (
            vec![Node::default(); edge_count],
            vec![Node::default(); edge_count],
            vec![0; edge_count],
        );
        if node_count > 0 {
            cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut node_count)?;
        }
        if edge_count > 0 {
            cuGraphGetEdges_v2(
                graph,
                from.as_mut_ptr(),
                to.as_mut_ptr(),
                data.as_mut_ptr(),
                &mut edge_count,
            )?;
        }
        (nodes, from, to)
    };
    let places: FxHashMap<Node, usize> = nodes.iter().copied().zip(0..).collect();
    let place = |node| places.get(node).copied().ok_or(Status::INVALID_VALUE);
    let edges = from
        .iter()
        .zip(&to)
        .map(|(from, to)| Ok((place(from)?, place(to)?)));
    Ok(Layout {
        edges: edges.collect::<Result<_>>()?,
        nodes,
    })
}

impl Layout {
    pub fn has(&self, node: Node) -> bool {
        self.nodes.contains(&node)
    }

    /// Its nodes, each after those that it depends on.
    fn sorted(&self) -> Vec<Node> {
        topological(
            &self.nodes,
            self.edges
                .iter()
                .map(|&(from, to)| (self.nodes[from], self.nodes[to])),
        )
    }
}

fn topological(nodes: &[Node], edges: impl Iterator<Item = (Node, Node)>) -> Vec<Node> {
    let mut waiting = FxHashMap::<Node, usize>::default();
    let mut successors = FxHashMap::<Node, Vec<Node>>::default();
    for (from, to) in edges {
        *waiting.entry(to).or_default() += 1;
        successors.entry(from).or_default().push(to);
    }
    let mut ready: VecDeque<Node> = nodes
        .iter()
        .copied()
        .filter(|node| !waiting.contains_key(node))
        .collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(node) = ready.pop_front() {
        order.push(node);
        for successor in successors.remove(&node).unwrap_or_default() {
            let count = waiting.entry(successor).or_insert(1);
            *count -= 1;
            if *count == 0 {
                ready.push_back(successor);
            }
        }
    }
    order
}

impl Survey {
    /// Reads `graph`. Its kernel nodes get bindings only where their `names` are known.
    pub fn of(launches: &Launches, graph: Graph, names: Names<'_>) -> Self {
        let mut survey = Self::default();
        if let Err(status) = survey.add(launches, graph, names) {
            tracing::debug!("cannot read a graph: {status}");
            survey.opaque = true;
        }
        survey
    }

    /// The kernel node `node`, or those of that child graph.
    pub fn kernels_in(&mut self, node: Node) -> impl Iterator<Item = &mut KernelNode> {
        let child = self
            .children
            .iter()
            .find(|child| child.0 == node)
            .map_or(0..0, |child| child.1.clone());
        let kernels = self.kernels.iter_mut().enumerate();
        kernels
            .filter(move |(index, kernel)| child.contains(index) || kernel.is(node))
            .map(|found| found.1)
    }

    /// The kernels of its nodes in order, and then the replacements that are not among those.
    pub fn invocations(&self) -> Vec<Invocation> {
        let mut all: Vec<_> = self.kernels.iter().map(KernelNode::invocation).collect();
        if !self.replacements.is_empty() {
            let mut seen: FxHashSet<_> = all
                .iter()
                .map(|one| std::ptr::from_ref(one.kernel))
                .collect();
            let replacements = self.replacements.values().flatten();
            all.extend(
                replacements
                    .filter(|one| seen.insert(std::ptr::from_ref(one.kernel)))
                    .cloned(),
            );
        }
        all
    }

    /// Any order that respects the edges will do: a correct kernel node comes after the allocation
    /// and before the free of whatever it uses.
    fn add(&mut self, launches: &Launches, graph: Graph, names: Names<'_>) -> Result<()> {
        let layout = layout(graph)?;
        let is_alike =
            |old: &&Layout| old.nodes.len() == layout.nodes.len() && old.edges == layout.edges;
        let (named, names) = match names {
            Names::Own => (Some(&layout), names),
            Names::Like(layouts) => layouts
                .get(self.layouts.len())
                .filter(is_alike)
                .map_or((None, Names::Unknown), |old| (Some(old), names)),
            Names::Unknown => (None, names),
        };
        let handles: FxHashMap<Node, Node> = layout
            .nodes
            .iter()
            .copied()
            .zip(named.iter().flat_map(|named| named.nodes.iter().copied()))
            .collect();
        let sorted = layout.sorted();
        self.layouts.push(layout);
        for node in sorted {
            match get(|kind| cuGraphNodeGetType(node, kind))? {
                node_type::KERNEL => {
                    let mut params = MaybeUninit::zeroed();
                    // SAFETY: all zeroes is valid, and the driver fills in pointers of its own.
                    self.kernels.push(unsafe {
                        cuGraphKernelNodeGetParams_v2(node, params.as_mut_ptr())?;
                        KernelNode::new(
                            launches,
                            handles.get(&node).copied(),
                            params.assume_init_ref(),
                            &self.allocations,
                        )
                    });
                }
                node_type::MEMCPY => {
                    let copy = get::<Copy3d>(|copy| cuGraphMemcpyNodeGetParams(node, copy));
                    self.touch(node, copy.iter().flat_map(spans_3d));
                }
                node_type::MEMSET => {
                    let set: MemsetNodeParams = get(|set| cuGraphMemsetNodeGetParams(node, set))?;
                    let width = set.width.saturating_mul(set.element.into());
                    self.touch(
                        node,
                        [Span::rows(
                            Operation::Write,
                            set.address,
                            set.pitch,
                            width,
                            set.height,
                        )],
                    );
                }
                node_type::ALLOC => {
                    let mut params = MaybeUninit::zeroed();
                    // SAFETY: all zeroes is valid.
                    let params = unsafe {
                        cuGraphMemAllocNodeGetParams(node, params.as_mut_ptr())
                            .map(|()| params.assume_init())
                    }?;
                    let object = launches
                        .history
                        .allocation_nodes
                        .object(params.address, unpadded(params.size));
                    // A node on another device is not the current context's.
                    let context = launches.contexts.current().ok();
                    let context =
                        context.filter(|context| context.gpu.ordinal == params.pool.location.id);
                    self.ranges.push(NodeRange {
                        bytes: object.base..object.end(),
                        context: context.map(|context| context.handle),
                    });
                    self.allocations.insert(object);
                }
                node_type::FREE => self.free(
                    launches,
                    get(|address| cuGraphMemFreeNodeGetParams(node, address))?,
                ),
                node_type::GRAPH => {
                    let first = self.kernels.len();
                    self.add(
                        launches,
                        get(|child| cuGraphChildGraphNodeGetGraph(node, child))?,
                        names,
                    )?;
                    self.children.extend(
                        handles
                            .get(&node)
                            .map(|&node| (node, first..self.kernels.len())),
                    );
                }
                node_type::EVENT_RECORD => self.records_events = true,
                node_type::HOST | node_type::SEMAPHORE_WAIT | node_type::BATCH_OF_WORDS => {
                    self.waits = true
                }
                node_type::CONDITIONAL => self.opaque = true,
                _ => {}
            }
        }
        Ok(())
    }

    fn touch(&mut self, node: Node, spans: impl IntoIterator<Item = Span>) {
        let outside = spans
            .into_iter()
            .filter(|span| self.allocations.owner(span.address).is_none());
        self.spans.extend(outside.map(|span| (node, span)));
    }

    fn free(&mut self, launches: &Launches, base: u64) {
        match self.allocations.at_mut(base) {
            Some(Object { state, .. }) => {
                *state = State::Freed(launches.history.allocation_nodes.freed_at(base))
            }
            None => self.frees.push(base),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_follow_their_dependencies_whatever_order_they_were_made_in() {
        let edges = [(3, 1), (3, 2), (1, 0), (2, 0)].map(|(from, to)| (Node(from), Node(to)));
        assert_eq!(
            topological(&[0, 1, 2, 3].map(Node), edges.into_iter()),
            [3, 1, 2, 0].map(Node)
        );
    }
}
