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

pub(super) use layout::has_alloca;
pub use layout::{Array, Frame};

use crate::Options;
use crate::flow::CallGraph;
use crate::syntax::{FuncId, Linkage, Module};

/// `mov PLAINn, p` takes the tag off `p`.
pub(super) const PLAIN: &str = "%gs_plain";
/// `selp TAGGEDn, p, p, q` adds `DELTAn` to `p`. The predicate is computed from that register, which
/// keeps the two in order.
pub(super) const TAGGED: &str = "%gs_tagged";
pub(super) const DELTA: &str = "%gs_delta";
/// Holds the address of an array for the added code, which is no use of the depot by the program.
const ARRAY: &str = "%gs_array";
/// Stands for the function that takes the tags off `printf`'s arguments.
pub(super) const PRINT: &str = "gs_print";

/// The first version of PTX that can read the stack pointer.
const MIN_VERSION: (u32, u32) = (7, 3);
/// External functions whose use of pointers is known.
const KNOWN_EXTERNALS: [&str; 5] = [
    "vprintf",
    "__assertfail",
    "malloc",
    "free",
    "__cuda_syscall_aligned_malloc",
];

/// The module's text with stack epochs, or `None` if it needs none or cannot have them.
pub fn rewrite(module: &Module<'_>, options: &Options) -> Option<String> {
    if module.version < MIN_VERSION || module.address_bits != 64 {
        return None;
    }
    let frames: Vec<_> = (module.functions.iter())
        .map(|function| function.body.as_ref().map(Frame::new).unwrap_or_default())
        .collect();
    if frames.iter().all(|frame| !frame.has_arrays()) {
        return None;
    }
    let calls = CallGraph::new(module);
    if calls_foreign_code(module, &calls, options) {
        return None;
    }
    let escaping = escape::escaping(module, &frames, &calls, options)?;
    let tagging = calls.reaches(|id| !escaping[id.index()].is_empty());
    if !tagging.contains(&true) {
        return None;
    }

    // A tag can only turn up in the functions that run under a caller of a tagging one.
    let mut exposed = vec![false; frames.len()];
    for index in (0..frames.len()).filter(|&index| tagging[index]) {
        if !exposed[index] {
            for id in calls.reachable(FuncId::new(index)) {
                exposed[id.index()] = true;
            }
        }
    }
    let mut edits = edit::Edits::new(module);
    for (index, function) in module.functions.iter().enumerate() {
        if let Some(body) = function.body.as_ref().filter(|_| exposed[index]) {
            edits.function(function, body, &frames[index], &escaping[index]);
        }
    }
    Some(edits.apply())
}

/// Whether a tagged pointer could reach code that does not expect one.
fn calls_foreign_code(module: &Module<'_>, calls: &CallGraph, options: &Options) -> bool {
    let called = calls.callees.iter().flatten().map(|id| id.index());
    let is_foreign = |index: usize| {
        let function = &module.functions[index];
        match function.body {
            Some(_) => options.has_neighbours() && function.linkage == Linkage::Weak,
            None => !KNOWN_EXTERNALS.contains(&function.name),
        }
    };
    let is_taken_external = |index: usize| {
        let function = &module.functions[index];
        calls.address_taken[index] && function.body.is_none() && !function.is_kernel
    };
    called.into_iter().any(is_foreign)
        || (0..module.functions.len()).any(is_taken_external)
        || (options.has_neighbours() && calls.calls_indirectly.contains(&true))
}

/// Whether only the program's run can tell how deep its stack gets.
pub fn has_unbounded_stack(module: &Module<'_>, calls: &CallGraph, options: &Options) -> bool {
    let mut bodies = module.functions.iter().flat_map(|function| &function.body);
    let is_unknown = |&id: &FuncId| {
        let function = &module.functions[id.index()];
        function.body.is_none() && !KNOWN_EXTERNALS.contains(&function.name)
    };
    calls.calls_indirectly.contains(&true)
        || (options.relocatable && calls.callees.iter().flatten().any(is_unknown))
        || bodies.any(has_alloca)
        || has_recursion(calls)
}

/// Takes away the functions that nothing calls, again and again. Only cycles can remain.
fn has_recursion(calls: &CallGraph) -> bool {
    let mut callers = vec![0_usize; calls.callees.len()];
    for callee in calls.callees.iter().flatten() {
        callers[callee.index()] += 1;
    }
    let mut uncalled: Vec<_> = (0..callers.len())
        .filter(|&index| callers[index] == 0)
        .collect();
    while let Some(index) = uncalled.pop() {
        for callee in &calls.callees[index] {
            callers[callee.index()] -= 1;
            uncalled.extend((callers[callee.index()] == 0).then_some(callee.index()));
        }
    }
    callers.iter().any(|&count| count != 0)
}
