//! Follows CUDA when it loads a kernel before that one's first launch.
//!
//! A load may wait for running kernels. Programs whose kernels wait for each other have them loaded
//! ahead, and do not expect that of a launch. So a checked copy of machine code is loaded now too.
//! Compiling takes too long for that, and waits until a kernel is launched that may wait for others.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Loaded;
use super::Modules;
use super::functions::Finder;
use crate::contexts::Context;
use crate::cuda::driver::cuModuleGetLoadingMode;
use crate::cuda::{Function, Relaxed, get};

/// With eager loading, PyTorch has ten times as many kernels loaded. Those wait for their launch.
const MAX_AHEAD: u32 = 2000;
static AHEAD: AtomicU32 = AtomicU32::new(0);

pub(super) fn is_eager() -> bool {
    const EAGER_LOADING: u32 = 1;
    get(cuModuleGetLoadingMode) == Ok(EAGER_LOADING)
}

fn has_room() -> bool {
    AHEAD.load(Ordering::Relaxed) < MAX_AHEAD
}

/// For `function`, which the program has just asked for. A `CUkernel` is not loaded by that.
pub(super) fn function(modules: &Modules, function: Function) {
    let Some(entry) = modules.known(function) else {
        return;
    };
    let context = match entry.context {
        _ if entry.lazy.is_none() && entry.machine.is_none() => return,
        Some(context) => modules.contexts.get(context),
        None if is_eager() => modules.contexts.current(),
        None => return,
    };
    let Ok(context) = context else { return };
    if let Some(lazy) = &entry.lazy {
        lazy.preloaded(modules, &context, &entry, function);
    } else if has_room()
        && !entry
            .machine
            .as_ref()
            .is_some_and(|own| own.is_in(&context))
    {
        AHEAD.fetch_add(1, Ordering::Relaxed);
        entry.checked(modules, &context, None, function);
    }
}

/// For all kernels of `loaded` in the current context, if CUDA loads eagerly.
pub(super) fn module(modules: &Modules, loaded: &Loaded) {
    let has_copies = || loaded.machine.is_some() && loaded.units.is_err() && has_room();
    let is_new_in = |context: &Context| {
        (loaded.lazy.is_some() || has_copies())
            && (modules.handles.write().eager).insert((loaded.image, context.id))
    };
    if is_eager()
        && modules
            .contexts
            .current()
            .is_ok_and(|context| is_new_in(&context))
    {
        let finder = if loaded.is_library {
            Finder::Library
        } else {
            Finder::Module
        };
        let _relaxed = Relaxed::new();
        for (name, own) in finder.own(loaded.image).unwrap_or_default() {
            finder.register(modules, loaded.image, &name, own);
            function(modules, own);
        }
    }
}

/// Likewise for the libraries that were loaded before the current context was.
pub(super) fn libraries(modules: &Modules) {
    if is_eager() {
        for loaded in modules.loaded().iter().filter(|loaded| loaded.is_library) {
            module(modules, loaded);
        }
    }
}
