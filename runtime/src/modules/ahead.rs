//! Loads checked copies when CUDA loads their originals, if that is before their first launch.
//!
//! A load may wait for running kernels. Programs whose kernels wait for each other have them loaded
//! ahead, and do not expect that of a launch.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Loaded;
use super::functions::Finder;
use crate::cuda::driver::cuModuleGetLoadingMode;
use crate::cuda::{Function, Relaxed, get};
use crate::process::Runtime;

/// With eager loading, PyTorch has ten times as many kernels loaded. Those wait for their launch.
const MOST_AHEAD: u32 = 2000;
static AHEAD: AtomicU32 = AtomicU32::new(0);

fn is_eager() -> bool {
    const EAGER_LOADING: u32 = 1;
    get(cuModuleGetLoadingMode) == Ok(EAGER_LOADING)
}

fn has_room() -> bool {
    AHEAD.load(Ordering::Relaxed) < MOST_AHEAD
}

/// For `function`, which the program has just asked for. A `CUkernel` is not loaded by that.
pub(super) fn function(runtime: &Runtime, function: Function) {
    if let Some(entry) = runtime.modules.known(function)
        && let Some(machine) = &entry.machine
        && has_room()
        && let Ok(context) = match entry.context {
            Some(context) => runtime.context_for(context),
            None if is_eager() => runtime.context(),
            None => return,
        }
        && !machine.is_in(&context)
    {
        AHEAD.fetch_add(1, Ordering::Relaxed);
        entry.checked(runtime, &context, None, function);
    }
}

/// For all kernels of `loaded` in the current context, if CUDA loads eagerly.
pub(super) fn module(runtime: &Runtime, loaded: &Loaded) {
    if let Some(code) = &loaded.machine
        && loaded.units.is_err()
        && loaded.parts.is_none()
        && has_room()
        && is_eager()
        && runtime
            .context()
            .is_ok_and(|context| code.is_new_in(&context))
    {
        let finder = if loaded.is_library {
            Finder::Library
        } else {
            Finder::Module
        };
        let _relaxed = Relaxed::new();
        for (name, own) in finder.own(runtime, loaded.image).unwrap_or_default() {
            function(runtime, finder.hand_out(runtime, loaded.image, &name, own));
        }
    }
}

/// Likewise for the libraries that were loaded before the current context was.
pub(super) fn libraries(runtime: &Runtime) {
    if is_eager() {
        for loaded in runtime
            .modules
            .loaded()
            .iter()
            .filter(|loaded| loaded.is_library)
        {
            module(runtime, loaded);
        }
    }
}
