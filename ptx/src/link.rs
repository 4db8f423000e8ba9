//! What must be decided for all units of a link together: where tagged pointers to local arrays may
//! go, what becomes of the pointers to a kernel's shared arrays, and each function's registers.
//!
//! Functions go by their names. Two of one name, weak or internal, count as one that does what
//! either does.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::device::frames::{self, upstream};
use crate::device::shared::Escapes;
use crate::flow::CallGraph;
use crate::ir::{self, Function, Linkage, Module};
use crate::passes::allocas::has_frame_pointer;
use crate::plan::{ANY_BLOCK_REGISTERS, LOCAL_MAXNREG_VERSION};

/// Stands for the target of an indirect call.
const INDIRECT: &str = "";
/// In the names of the symbols of libcudadevrt, which neither replaces nor lends out a function.
const DEVICE_RUNTIME: &[u8] = b"_cuda_device_runtime_c";

/// One input of a link.
#[derive(Clone, Copy, Debug)]
pub enum Unit<'a> {
    /// It will be instrumented.
    Ptx(&'a str),
    /// It will run as it is.
    MachineCode(&'a [u8]),
}

impl<'a> Unit<'a> {
    /// Its text, if it has one.
    pub fn ptx(&self) -> Option<&'a str> {
        match *self {
            Self::Ptx(text) => Some(text),
            Self::MachineCode(_) => None,
        }
    }

    /// Whether it is machine code that may call or replace any function.
    pub fn is_opaque(&self) -> bool {
        let is_device_runtime = |bytes: &[u8]| {
            (bytes.windows(DEVICE_RUNTIME.len())).any(|window| window == DEVICE_RUNTIME)
        };
        matches!(self, Self::MachineCode(bytes) if !is_device_runtime(bytes))
    }
}

/// The decisions for one link, or for a module on its own.
#[derive(Clone, Debug, Default)]
pub struct Link {
    /// The functions that put tags on pointers to their arrays.
    pub tagging: BTreeSet<String>,
    /// The functions that may meet such a pointer.
    pub(crate) exposed: BTreeSet<String>,
    /// For each kernel in which a pointer to a shared array gets away, what all its functions do.
    pub(crate) shared_escapes: BTreeMap<String, Escapes>,
    /// The functions that may be called while they run.
    pub(crate) recursive: BTreeSet<String>,
    /// For each function, the original registers of the smallest kernel that may run it. Empty
    /// unless every function of the link can be held to that.
    pub(crate) registers: BTreeMap<String, u32>,
}

impl Link {
    /// Raises the `.version` of a unit to one that can cap the registers of a device function, if
    /// the compiler's `newest` allows. Versions before 7.0 have instructions that later ones dropped.
    pub fn prepare(ptx: &mut String, newest: (u32, u32)) {
        if let Some((version, span)) = ir::version(ptx)
            && ((7, 0)..LOCAL_MAXNREG_VERSION).contains(&version)
            && newest >= LOCAL_MAXNREG_VERSION
        {
            let (major, minor) = LOCAL_MAXNREG_VERSION;
            ptx.replace_range(span, &format!("{major}.{minor}"));
        }
    }

    /// Looks at every input of a link. Give the result to each as [`crate::Options::link`].
    /// `registers` are [`crate::Options::registers`].
    pub fn survey(units: &[Unit<'_>], registers: &BTreeMap<String, u32>) -> Self {
        let (mut modules, mut is_open) = (Vec::new(), units.iter().any(Unit::is_opaque));
        for text in units.iter().filter_map(Unit::ptx) {
            match ir::parse(text) {
                Ok(module) => modules.push(module),
                Err(_) => is_open = true,
            }
        }
        let mut link = Self::new(&modules, units.len() > 1, is_open);
        if modules
            .iter()
            .all(|own| own.version >= LOCAL_MAXNREG_VERSION)
        {
            link.registers = spread(&modules, registers, is_open).unwrap_or_default();
        }
        link
    }

    /// For a module of whose link, if it has one, nothing else is known.
    pub(crate) fn alone(module: &Module<'_>, options: &Options) -> Self {
        let has_neighbours = options.has_neighbours();
        Self::new(std::slice::from_ref(module), has_neighbours, has_neighbours)
    }

    /// A link `is_open` if it has code besides `modules`.
    fn new(modules: &[Module<'_>], has_neighbours: bool, is_open: bool) -> Self {
        let mut graph = Graph::default();
        let (mut escaping, mut shared) = (FxHashSet::default(), FxHashMap::<_, Escapes>::default());
        let has_arrays = modules.iter().any(frames::has_arrays);
        let has_shared = modules.iter().any(Escapes::are_possible);
        for module in modules {
            let calls = CallGraph::new(module);
            graph.add(module, &calls, is_open);
            let escapes = has_arrays.then(|| frames::escapes(module, &calls, has_neighbours));
            for (function, own) in module.functions.iter().zip(escapes.iter().flatten()) {
                escaping.extend((!own.is_empty()).then_some(function.name));
                graph.foreign.extend(own.refuses.then_some(function.name));
            }
            for function in module.functions.iter().filter(|_| has_shared) {
                let own = Escapes::new(module, function);
                shared.entry(function.name).or_default().add(&own);
            }
        }
        graph.close();

        // A tag can turn up in all that runs under a caller of the function that makes it.
        let tainted = graph.around(graph.foreign.iter().copied());
        escaping.retain(|name| !tainted.contains(name));
        let exposed = graph.around(escaping.iter().copied());

        let sharing = shared.iter().filter(|(_, own)| own.has_arrays());
        let sharing = upstream(&graph.callers, sharing.map(|(&name, _)| name));
        let functions = modules.iter().flat_map(|module| &module.functions);
        let kernels = functions.filter(|own| own.is_kernel && sharing.contains(own.name));
        let of_kernel = |name| {
            let mut all = Escapes::default();
            for reached in upstream(&graph.callees, [name]) {
                shared.get(reached).into_iter().for_each(|own| all.add(own));
                all.has_strays |= graph.foreign.contains(reached);
            }
            (str::to_owned(name), all)
        };
        Self {
            shared_escapes: kernels.map(|kernel| of_kernel(kernel.name)).collect(),
            tagging: escaping.into_iter().map(str::to_owned).collect(),
            exposed: exposed.into_iter().map(str::to_owned).collect(),
            recursive: graph.recursive(),
            registers: BTreeMap::new(),
        }
    }
}

/// Gives each function the `registers` of the smallest kernel that may run it.
fn spread(
    modules: &[Module<'_>],
    registers: &BTreeMap<String, u32>,
    is_open: bool,
) -> Option<BTreeMap<String, u32>> {
    let least = *registers.values().min()?;
    let mut graph = Graph::default();
    // The linker may count a function whose address is taken against any kernel.
    let mut roots = vec![(least, INDIRECT)];
    for module in modules {
        graph.add(module, &CallGraph::new(module), false);
        // So it may one with an `alloca`, whose wrapper takes its address, and one that machine code sees.
        let serves_any = |own: &&Function<'_>| {
            has_frame_pointer(own)
                || (is_open && !own.is_kernel && own.linkage != Linkage::Internal)
        };
        roots.extend(
            module
                .functions
                .iter()
                .filter(serves_any)
                .map(|own| (least, own.name)),
        );
        let kernels = module.functions.iter().filter(|own| own.is_kernel);
        // The linker renames static kernels, so theirs are not known.
        let own = |name| {
            registers
                .get(name)
                .copied()
                .unwrap_or(least.max(ANY_BLOCK_REGISTERS))
        };
        roots.extend(kernels.map(|kernel| (own(kernel.name), kernel.name)));
    }
    roots.sort_unstable();
    let mut spread = BTreeMap::new();
    for (count, root) in roots {
        let mut pending = vec![root];
        while let Some(name) = pending.pop() {
            if let Entry::Vacant(entry) = spread.entry(name.to_owned()) {
                entry.insert(count);
                pending.extend(graph.callees.get(name).into_iter().flatten());
            }
        }
    }
    Some(spread)
}

/// The nodes that a cycle leads to. They remain when those that nothing leads to are taken away,
/// again and again.
fn after_cycles<'a>(edges: &FxHashMap<&'a str, Vec<&'a str>>) -> FxHashSet<&'a str> {
    let mut sources = FxHashMap::<_, usize>::default();
    for &target in edges.values().flatten() {
        *sources.entry(target).or_default() += 1;
    }
    let roots = edges.keys().filter(|name| !sources.contains_key(*name));
    let mut free: Vec<_> = roots.copied().collect();
    while let Some(name) = free.pop() {
        for &target in edges.get(name).into_iter().flatten() {
            let left = sources.entry(target).or_insert(1);
            *left -= 1;
            free.extend((*left == 0).then_some(target));
        }
    }
    sources.retain(|_, left| *left != 0);
    sources.into_keys().collect()
}

/// The calls of all units.
#[derive(Default)]
struct Graph<'a> {
    callees: FxHashMap<&'a str, Vec<&'a str>>,
    callers: FxHashMap<&'a str, Vec<&'a str>>,
    defined: FxHashSet<&'a str>,
    /// What may run code that does not expect a tag.
    foreign: FxHashSet<&'a str>,
}

impl<'a> Graph<'a> {
    fn add(&mut self, module: &Module<'a>, calls: &CallGraph, is_open: bool) {
        self.defined.extend((!is_open).then_some(INDIRECT));
        for (index, function) in module.functions.iter().enumerate() {
            let name = function.name;
            self.defined.extend(function.body.as_ref().map(|_| name));
            if is_open && function.linkage == Linkage::Weak && !function.is_kernel {
                self.foreign.insert(name);
            }
            if calls.address_taken[index] && !function.is_kernel {
                self.call(INDIRECT, name);
            }
            if calls.calls_indirectly[index] {
                self.call(name, INDIRECT);
            }
            for callee in &calls.callees[index] {
                let callee = &module.functions[callee.index()];
                if !frames::gets_plain_pointers(callee) {
                    self.call(name, callee.name);
                }
            }
        }
    }

    fn call(&mut self, caller: &'a str, callee: &'a str) {
        self.callees.entry(caller).or_default().push(callee);
        self.callers.entry(callee).or_default().push(caller);
    }

    /// What is called and that no unit defines is foreign.
    fn close(&mut self) {
        let undefined = (self.callers.keys()).filter(|name| !self.defined.contains(*name));
        self.foreign.extend(undefined);
    }

    /// The functions in a cycle of calls, or between two.
    fn recursive(&self) -> BTreeSet<String> {
        let below = after_cycles(&self.callees);
        let above = after_cycles(&self.callers);
        let both = below.intersection(&above).filter(|&&name| name != INDIRECT);
        both.map(|&name| name.to_owned()).collect()
    }

    /// All that may run under a function that may run one of `names`.
    fn around(&self, names: impl IntoIterator<Item = &'a str>) -> FxHashSet<&'a str> {
        let mut above = upstream(&self.callers, names);
        // It calls its targets only on behalf of a function that has an indirect call.
        above.remove(INDIRECT);
        upstream(&self.callees, above)
    }
}
