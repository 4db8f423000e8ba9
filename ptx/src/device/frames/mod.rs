//! Local memory: the arrays of a frame, and stack epochs for the pointers that leave it.
//!
//! A pointer that is stored, returned or passed where its bounds cannot follow gets a tag. The tag
//! leads to a descriptor in the frame, which holds the array's bounds and the call's epoch until
//! the function returns. Tags come off again wherever a generic address is used.
//!
//! [`rewrite`] runs before the analyses. It writes each change of tag as a copy to a register with
//! a reserved name, so that they follow the pointer through it. [`super::Library::lower`] then
//! turns those into the real thing.

mod edit;
mod escape;
mod layout;
mod shadow;

pub(crate) use escape::{Escaping, upstream};
pub(crate) use layout::has_alloca;
pub use layout::{Array, Frame};

use crate::flow::CallGraph;
use crate::syntax::{FuncId, Function, Module};
use crate::{Link, Options};

/// `mov PLAINn, p` takes the tag off `p`.
pub(super) const PLAIN: &str = "%gs_plain";
/// `selp TAGGEDn, p, p, q` adds `DELTAn` to `p`. The predicate is computed from that register, which
/// keeps the two in order.
pub(super) const TAGGED: &str = "%gs_tagged";
pub(super) const DELTA: &str = "%gs_delta";
/// `mov UNWIND, p` ends the epochs of the `alloca`s below the local address `p`.
pub(super) const UNWIND: &str = "%gs_unwind";
/// The local address of the descriptor of the latest `alloca`, or all ones. Each names the one before.
pub(super) const LATEST: &str = "%gs_latest";
/// Holds the address of an array for the added code, which is no use of the depot by the program.
const ARRAY: &str = "%gs_array";
/// Stands for the function that takes the tags off `printf`'s arguments.
pub(super) const PRINT: &str = "gs_print";

/// The first version of PTX that can read the stack pointer.
pub(super) const MIN_VERSION: (u32, u32) = (7, 3);
/// External functions whose use of pointers is known.
const KNOWN_EXTERNALS: [&str; 5] = [
    "vprintf",
    "__assertfail",
    "malloc",
    "free",
    "__cuda_syscall_aligned_malloc",
];

/// How the names of the device runtime's functions start. They follow no pointer that lies behind
/// another, and keep none.
const DEVICE_RUNTIME: [&str; 10] = [
    "__cudaCDP2",
    "cudaCG",
    "cudaGetParameterBuffer",
    "cudaLaunchDevice",
    "cudaGetCurrentGraphExec",
    "cudaGraphLaunch",
    "cudaGraphSetConditional",
    "cudaGraphKernelNodeSet",
    "cudaGridDependencySynchronize",
    "cudaTriggerProgrammaticLaunchCompletion",
];

/// Whether a callee is CUDA's own, and needs no more than its arguments without their tags.
pub(crate) fn gets_plain_pointers(callee: &Function<'_>) -> bool {
    let mut prefixes = DEVICE_RUNTIME.iter();
    callee.body.is_none()
        && (KNOWN_EXTERNALS.contains(&callee.name)
            || prefixes.any(|prefix| callee.name.starts_with(prefix)))
}

fn frames(module: &Module<'_>) -> Vec<Frame> {
    (module.functions.iter())
        .map(|function| function.body.as_ref().map(Frame::new).unwrap_or_default())
        .collect()
}

/// Whether any frame of the module has an array.
pub(crate) fn has_arrays(module: &Module<'_>) -> bool {
    let mut bodies = module.functions.iter().flat_map(|function| &function.body);
    bodies.any(|body| Frame::new(body).has_arrays())
}

/// For each function, what escapes from its frame.
pub(crate) fn escapes(
    module: &Module<'_>,
    calls: &CallGraph,
    has_neighbours: bool,
) -> Vec<Escaping> {
    let mut all = escape::escaping(module, &frames(module), calls, has_neighbours);
    for (own, function) in all.iter_mut().zip(&module.functions) {
        own.refuses |= function.body.is_some() && module.version < MIN_VERSION;
    }
    all
}

/// The module's text with stack epochs, or `None` if no tag can turn up in it.
pub fn rewrite(module: &Module<'_>, options: &Options, link: &Link) -> Option<String> {
    let is_exposed = |own: &Function<'_>| own.body.is_some() && link.exposed.contains(own.name);
    if !module.functions.iter().any(is_exposed) {
        return None;
    }
    let (frames, calls) = (frames(module), CallGraph::new(module));
    let escaping = escape::escaping(module, &frames, &calls, options.has_neighbours());
    let (mut edits, none) = (edit::Edits::new(module), Escaping::default());
    for (index, function) in module.functions.iter().enumerate() {
        if let Some(body) = function.body.as_ref().filter(|_| is_exposed(function)) {
            let tags = link.tagging.contains(function.name);
            let escaping = if tags { &escaping[index] } else { &none };
            edits.function(function, body, &frames[index], escaping);
        }
    }
    Some(edits.apply())
}

/// Whether only the program's run can tell how deep its stack gets.
pub fn has_unbounded_stack(
    module: &Module<'_>,
    calls: &CallGraph,
    options: &Options,
    link: &Link,
) -> bool {
    let mut bodies = module.functions.iter().flat_map(|function| &function.body);
    let is_unknown = |&id: &FuncId| {
        let function = &module.functions[id.index()];
        function.body.is_none() && !KNOWN_EXTERNALS.contains(&function.name)
    };
    calls.calls_indirectly.contains(&true)
        || (options.relocatable && calls.callees.iter().flatten().any(is_unknown))
        || bodies.any(has_alloca)
        || !link.recursive.is_empty()
}
