//! Links that the program makes with the driver. The result has no PTX, so the inputs are kept, to
//! be instrumented and linked again if that result is loaded.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::image::{Jit, measure, read_file};
use super::{MODULES, Modules};
use crate::cuda::{LinkState, Pointers};
use crate::interpose::{Out, hooks, slice};

/// Programs load what they have linked at once, so few results need to be remembered.
const MAX_RESULTS: usize = 32;
/// `CU_JIT_INPUT_NVVM`, and anything newer, cannot be linked again.
const FIRST_UNKNOWN_INPUT: u32 = 5;

/// What a cubin was linked from.
#[derive(Clone, Default)]
pub struct Inputs {
    pub units: Vec<Vec<u8>>,
    /// As ptxas spells them.
    pub options: String,
}

#[derive(Default)]
pub struct Links {
    /// A link with an input or an option that cannot be kept is not here.
    open: FxHashMap<LinkState, Arc<Inputs>>,
    results: VecDeque<(blake3::Hash, Arc<Inputs>)>,
}

impl Links {
    pub fn inputs_of(&self, cubin: &[u8]) -> Option<Arc<Inputs>> {
        let hash = (!self.results.is_empty()).then(|| blake3::hash(cubin))?;
        let (_, inputs) = self
            .results
            .iter()
            .rev()
            .find(|(result, _)| *result == hash)?;
        Some(inputs.clone())
    }
}

fn added(modules: &Modules, state: LinkState, kind: u32, jit: Jit, bytes: Option<Vec<u8>>) {
    let links = &mut modules.handles.write().links;
    let bytes = bytes.filter(|_| kind < FIRST_UNKNOWN_INPUT);
    match (links.open.get_mut(&state), bytes, jit.command_line()) {
        (Some(inputs), Some(bytes), Ok(options)) => {
            let inputs = Arc::make_mut(inputs);
            inputs.units.push(bytes);
            inputs.options += &options;
        }
        _ => _ = links.open.remove(&state),
    }
}

fn completed(modules: &Modules, state: LinkState, cubin: &[u8]) {
    let hash = blake3::hash(cubin);
    let links = &mut modules.handles.write().links;
    if let Some(inputs) = links.open.get(&state).cloned() {
        if links.results.len() == MAX_RESULTS {
            links.results.pop_front();
        }
        links.results.push_back((hash, inputs));
    }
}

hooks! {
    for MODULES;
    fn cuLinkCreate | cuLinkCreate_v2(count: u32, options: *mut u32, values: Pointers, out: Out<LinkState>) = |modules, call| call.then(|| {
        if let (Some(state), Ok(options), true) = (out.get(), Jit { options, values, count }.command_line(), modules.process.checks_kernels()) {
            modules.handles.write().links.open.insert(state, Arc::new(Inputs { units: Vec::new(), options }));
        }
    });
    fn cuLinkAddData | cuLinkAddData_v2(
        state: LinkState, kind: u32, data: *const u8, size: usize, name: *const c_char, count: u32, options: *mut u32, values: Pointers
    ) = |modules, call| call.then(|| {
        // SAFETY: pointer arguments. Some programs give no size for an image that tells its own.
        let bytes = unsafe { if size == 0 { measure(data).ok() } else { Some(slice(data, size)) } };
        added(modules, state, kind, Jit { options, values, count }, bytes.map(<[u8]>::to_vec));
    });
    fn cuLinkAddFile | cuLinkAddFile_v2(state: LinkState, kind: u32, path: *const c_char, count: u32, options: *mut u32, values: Pointers) =
        // SAFETY: a pointer argument.
        |modules, call| call.then(|| added(modules, state, kind, Jit { options, values, count }, unsafe { read_file(path) }.ok()));
    fn cuLinkComplete(state: LinkState, cubin: Out<*const c_void>, size: Out<usize>) = |modules, call| call.then(|| {
        // SAFETY: the driver has just made this image.
        if let Some(Ok(cubin)) = cubin.get().map(|cubin| unsafe { measure(cubin.cast()) }) {
            completed(modules, state, cubin);
        }
    });
    fn cuLinkDestroy(state: LinkState) = |modules, call| {
        modules.handles.write().links.open.remove(&state);
        call.forward()
    };
}
