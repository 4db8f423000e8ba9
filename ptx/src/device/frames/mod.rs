//! Local memory: the arrays of a frame, and stack epochs for the pointers that leave it.
//!
//! A pointer that is stored, returned or passed where its bounds cannot follow gets a tag. The tag
//! leads to a descriptor in the frame, which holds the array's bounds and the call's epoch until
//! the function returns. Tags come off again wherever a generic address is used.

mod escape;
mod layout;

pub(crate) use escape::{Escaping, escaping, upstream};
pub(crate) use layout::has_alloca;
pub use layout::{Array, Frame};

use crate::flow::CallGraph;
use crate::ir::{FuncId, Function, Module};
use crate::{Link, Options};

/// `selp TAGGEDn, p, p, q` adds `DELTAn` to `p`. The predicate is computed from that register, which
/// keeps the two in order.
pub(crate) const TAGGED: &str = "%gs_tagged";
pub(crate) const DELTA: &str = "%gs_delta";
/// The local address of the descriptor of the latest `alloca`, or all ones. Each names the one before.
pub(crate) const LATEST: &str = "%gs_latest";
/// Holds the address of an array for the added code, which is no use of the depot by the program.
const ARRAY: &str = "%gs_array";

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

/// The frame of each function.
pub(crate) fn frames(module: &Module<'_>) -> Vec<Frame> {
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
