//! Loads checks before the launch that needs them.
//!
//! A load waits for running kernels. Programs whose kernels wait for each other have them loaded
//! ahead, or keep them in one module. So a checked copy of machine code is loaded when CUDA loads its kernel.
//! Compiling takes too long for that, and is left until some work is queued that may wait for others.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use gpusafe_memory::timeline::Waits;

use super::functions::Finder;
use super::lazy::{Index, KernelInstance};
use super::{Loaded, MODULES, Modules, Plan, threads};
use crate::contexts::{Context, stack};
use crate::cuda::driver::cuModuleGetLoadingMode;
use crate::cuda::{Entered, Function, Relaxed, get};

/// With eager loading, PyTorch has ten times as many kernels loaded. Those wait for their launch.
const MAX_AHEAD: u32 = 2000;
static AHEAD: AtomicU32 = AtomicU32::new(0);

/// The most kernels that are compiled before work that may wait for them.
const MAX_AWAITED: usize = 64;

/// The kernels of a context that may be launched while none can be loaded. The latest come last.
#[derive(Default)]
pub(super) struct Awaited {
    /// Those that the program has had loaded.
    preloaded: Vec<Weak<KernelInstance>>,
    /// The modules that it has launched from.
    modules: Vec<Weak<Loaded>>,
}

fn is_eager() -> bool {
    const EAGER_LOADING: u32 = 1;
    get(cuModuleGetLoadingMode) == Ok(EAGER_LOADING)
}

fn has_room() -> bool {
    AHEAD.load(Ordering::Relaxed) < MAX_AHEAD
}

/// Raises the stack limit for `loaded`, which CUDA has just loaded in `context`. That waits as a load does.
/// During a capture it is left to the first launch.
fn raise_stack(modules: &Modules, loaded: &Loaded, context: impl FnOnce() -> Option<Arc<Context>>) {
    if let Some(frames) = loaded.frames
        && let Some(context) = context()
    {
        let _ = modules.captures.exclude(|| {
            let _entered = Entered::new(context.handle)?;
            stack::raise(&context, frames);
            Ok(())
        });
    }
}

/// For `function`, which the program has just asked for. A `CUkernel` is not loaded by that.
pub(super) fn function(modules: &Modules, function: Function) {
    let Some(entry) = modules.known(function) else {
        return;
    };
    if let Some(loaded) = &entry.loaded {
        raise_stack(modules, loaded, || {
            modules.contexts.get(entry.context?).ok()
        });
    }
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
    let is_loaded = |_: &_| !loaded.is_library || is_eager();
    raise_stack(modules, loaded, || {
        modules.contexts.current().ok().filter(is_loaded)
    });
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
        let (finder, _relaxed) = (Finder::of(loaded), Relaxed::new());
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

/// Makes `item` the latest of `list`.
fn note<T>(list: &mut Vec<Weak<T>>, item: &Arc<T>) {
    list.retain(|other| other.as_ptr() != Arc::as_ptr(item));
    if list.len() == MAX_AWAITED {
        list.remove(0);
    }
    list.push(Arc::downgrade(item));
}

pub(super) fn note_preloaded(modules: &Modules, instance: &Arc<KernelInstance>) {
    let all = &mut modules.handles.write().awaited;
    let preloaded = &mut all.entry(instance.context_id).or_default().preloaded;
    preloaded.retain(|other| other.upgrade().is_some_and(|other| other.is_awaited()));
    note(preloaded, instance);
}

pub(super) fn note_launched(modules: &Modules, context: &Context, loaded: &Arc<Loaded>) {
    if loaded.lazy.is_some() || loaded.machine.is_some() {
        let all = &mut modules.handles.write().awaited;
        note(&mut all.entry(context.id).or_default().modules, loaded);
    }
}

/// Empties one of the lists of `context`, and gives what is left of its items.
fn take<T>(
    modules: &Modules,
    context: &Context,
    list: fn(&mut Awaited) -> &mut Vec<Weak<T>>,
) -> Vec<Arc<T>> {
    let taken = (modules.handles.write().awaited.get_mut(&context.id))
        .map_or_else(Vec::new, |awaited| std::mem::take(list(awaited)));
    taken.iter().filter_map(Weak::upgrade).collect()
}

/// Loads each of `entries`, which are compiled side by side.
fn load(modules: &Modules, context: &Context, entries: Vec<(Arc<KernelInstance>, Index)>) {
    if entries.is_empty() {
        return;
    }
    threads::map(entries.clone(), |(instance, index)| {
        (MODULES.get()).inspect(|modules| instance.compile(modules, index));
    });
    for (instance, index) in entries {
        instance.obtain(modules, context, index);
    }
}

/// Before a kernel that may wait for others: gives the lookup entry to those that the program has had loaded,
/// and not launched.
pub fn preloaded_kernels(modules: &Modules, context: &Context) {
    let instances = take(modules, context, |awaited| &mut awaited.preloaded).into_iter();
    let awaited = instances.filter(|instance| instance.is_awaited());
    load(modules, context, awaited.map(|own| (own, None)).collect());
}

/// Before work that does little but wait for the program: readies the kernels of the modules that were
/// launched from last. That is left out behind work that waits more than is `allowed`; without that, behind any.
pub fn likely_kernels(modules: &Modules, context: &Context, allowed: Option<Waits>) {
    let has_modules = |awaited: &Awaited| !awaited.modules.is_empty();
    if !(modules.handles.read().awaited.get(&context.id)).is_some_and(has_modules)
        || modules.timeline.unfinished() > allowed
    {
        return;
    }
    let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
    let (mut room, mut entries) = (MAX_AWAITED, Vec::new());
    let launched = take(modules, context, |awaited| &mut awaited.modules);
    for loaded in launched.iter().rev() {
        let finder = Finder::of(loaded);
        let kernels = finder.own(loaded.image).unwrap_or_default();
        let Some(left) = room.checked_sub(kernels.len()) else {
            continue;
        };
        room = left;
        for (name, own) in kernels {
            finder.register(modules, loaded.image, &name, own);
            let entry = modules.entry(own).checked(modules, context, None, own);
            if let (Some(instance), Ok(Plan::Ptx(plan))) = (&entry.instance, &entry.kernel.plan) {
                // Lookups are less exact while the GPU is behind, as it will be.
                entries.push((instance.clone(), None));
                entries.extend((!plan.variants.is_empty()).then(|| (instance.clone(), Some(0))));
            }
        }
    }
    load(modules, context, entries);
}
