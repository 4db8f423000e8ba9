//! What each function or kernel handle stands for, as launches need to know it.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{GUARD_MODE, Kernel, Loaded, Modules};
use crate::contexts::Context;
use crate::cuda::driver::cuKernelGetFunction;
use crate::cuda::{self, ContextHandle, Entered, Function, Relaxed, Result, get};
use crate::process::Runtime;

/// What a handle stands for.
pub struct Entry {
    pub kernel: &'static Kernel,
    /// Handles of the same kind for the plan's variants. Empty if they cannot be had.
    pub variants: Vec<Function>,
    /// A `CUfunction` has a context; a `CUkernel` has none.
    pub context: Option<ContextHandle>,
    pub(super) loaded: Option<Arc<Loaded>>,
    /// The contexts, by id, that it is ready to run in.
    ready: Mutex<SmallVec<[u64; 2]>>,
}

impl Entry {
    fn new(
        kernel: &'static Kernel,
        variants: Vec<Function>,
        context: Option<ContextHandle>,
        loaded: Option<Arc<Loaded>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            kernel,
            variants,
            context,
            loaded,
            ready: Mutex::default(),
        })
    }

    pub(super) fn belongs_to(&self, loaded: &Arc<Loaded>) -> bool {
        self.loaded
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, loaded))
    }

    /// Whether it has no plan, yet may call or launch checked code of its module.
    #[inline]
    pub fn may_reach_checks(&self) -> bool {
        self.kernel.plan.is_err()
            && self
                .loaded
                .as_ref()
                .is_some_and(|loaded| loaded.units.is_ok())
    }

    #[inline]
    pub fn make_ready(&self, runtime: &Runtime, context: &Context) {
        if !self.ready.lock().contains(&context.id) {
            self.prepare(runtime, context);
        }
    }

    #[cold]
    fn prepare(&self, runtime: &Runtime, context: &Context) {
        if let Some(loaded) = &self.loaded {
            loaded.move_in(runtime, context);
        }
        // Loading a kernel may wait for running ones. That must happen now, when the program
        // expects it, and not at some later launch that picks another variant.
        if self.context.is_none() {
            let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
            let _ = self.variant_functions();
        }
        self.ready.lock().push(context.id);
    }

    /// The functions of a `CUkernel`'s variants in the current context.
    fn variant_functions(&self) -> Result<Vec<Function>> {
        self.variants
            .iter()
            .map(|&kernel| get(|function| cuKernelGetFunction(function, kernel)))
            .collect()
    }
}

impl Modules {
    #[inline]
    pub(super) fn known(&self, function: Function) -> Option<Arc<Entry>> {
        self.entries.read().get(&function).cloned()
    }
}

impl Runtime {
    /// What `function` stands for. One that came by a path that gpusafe does not see is unchecked.
    #[inline]
    pub fn entry(&self, function: Function) -> Arc<Entry> {
        let known = self.modules.known(function);
        known.unwrap_or_else(|| self.unseen(function))
    }

    /// Learns the function of `launched`, if that is a `CUkernel`: a graph names it so.
    pub fn learn_function(&self, launched: Function) {
        let is_kernel = self
            .modules
            .known(launched)
            .is_some_and(|entry| entry.context.is_none());
        let _relaxed = Relaxed::new();
        if is_kernel && let Ok(function) = get(|function| cuKernelGetFunction(function, launched)) {
            function_of_kernel(self, function, launched);
        }
    }

    #[cold]
    fn unseen(&self, function: Function) -> Arc<Entry> {
        let name = cuda::kernel_name(function).unwrap_or_else(|| "(unknown kernel)".into());
        let why = if self.checks_kernels() {
            "it was loaded through a private interface of the driver"
        } else {
            GUARD_MODE
        };
        let kernel = self.modules.intern_kernel(&name, Err(why.into()));
        // Not kept: there is no telling when its handle is given to another kernel.
        Entry::new(kernel, Vec::new(), None, None)
    }
}

/// The context of a `CUfunction` that the driver has just handed out. This maps the tables there,
/// which launches that gpusafe does not see rely on.
pub(super) fn home(runtime: &Runtime) -> Option<ContextHandle> {
    runtime.context().ok().map(|context| context.handle)
}

/// Records what `function` stands for, unless that is known.
pub(super) fn enter(
    runtime: &Runtime,
    function: Function,
    kernel: &'static Kernel,
    loaded: &Arc<Loaded>,
    context: Option<ContextHandle>,
    variants: impl FnOnce() -> Result<Vec<Function>>,
) {
    let modules = &runtime.modules;
    if modules.known(function).is_some_and(|entry| {
        std::ptr::eq(entry.kernel, kernel) && entry.belongs_to(loaded) && entry.context == context
    }) {
        return;
    }
    let variants = variants().unwrap_or_default();
    let entry = Entry::new(kernel, variants, context, Some(loaded.clone()));
    modules.entries.write().insert(function, entry);
}

pub(super) fn function_of_kernel(runtime: &Runtime, function: Function, kernel: Function) {
    if let Some(entry) = runtime.modules.known(kernel)
        && let Some(loaded) = &entry.loaded
    {
        enter(
            runtime,
            function,
            entry.kernel,
            loaded,
            home(runtime),
            || entry.variant_functions(),
        );
    }
}
