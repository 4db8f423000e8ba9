//! What each function or kernel handle stands for, as launches need to know it.

use std::sync::{Arc, OnceLock};

use gpusafe_plan::{Launch, Param, Resolved};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::machine::{CheckedCopy, Details, MachineKernel};
use super::{GUARD_MODE, Kernel, Loaded, Modules, Plan, ahead};
use crate::contexts::Context;
use crate::cuda::driver::{cuFuncGetParamInfo, cuKernelGetFunction, cuKernelGetParamInfo};
use crate::cuda::{self, ContextHandle, Entered, Function, Relaxed, Result, Stream, get};
use crate::pools::Reads;
use crate::process::Runtime;

/// What a handle stands for.
pub struct Entry {
    pub kernel: &'static Kernel,
    /// Handles of the same kind for the plan's variants. Empty if they cannot be had.
    pub variants: Vec<Function>,
    /// A `CUfunction` has a context; a `CUkernel` has none.
    pub context: Option<ContextHandle>,
    pub(super) loaded: Option<Arc<Loaded>>,
    /// Set if it has no checks itself, but a copy of its machine code may.
    pub(super) machine: Option<Arc<MachineKernel>>,
    /// Set if it is such a copy.
    pub copy: Option<CheckedCopy>,
    /// Its parameters as the driver tells them, once they are asked for.
    layout: OnceLock<Vec<Param>>,
    /// The contexts, by id, that it is ready to run in.
    ready: Mutex<SmallVec<[u64; 2]>>,
}

/// What a launch goes to in place of the program's own function.
#[derive(Clone, Copy)]
pub struct Choice {
    pub function: Function,
    pub proved: bool,
    pub reads: Reads,
}

impl Entry {
    fn new(
        runtime: &Runtime,
        kernel: &'static Kernel,
        variants: Vec<Function>,
        context: Option<ContextHandle>,
        loaded: Option<Arc<Loaded>>,
    ) -> Arc<Self> {
        let code = loaded.as_ref().and_then(|loaded| loaded.machine.as_ref());
        let code =
            code.filter(|_| kernel.plan.is_err() && runtime.options.checks_kernel(&kernel.name));
        let machine = code.map(|code| code.kernel(&kernel.name));
        Arc::new(Self {
            kernel,
            variants,
            context,
            loaded,
            machine,
            copy: None,
            layout: OnceLock::new(),
            ready: Mutex::default(),
        })
    }

    pub(super) fn of_copy(
        kernel: &'static Kernel,
        context: ContextHandle,
        copy: Option<CheckedCopy>,
    ) -> Arc<Self> {
        Arc::new(Self {
            kernel,
            variants: Vec::new(),
            context: Some(context),
            loaded: None,
            machine: None,
            copy,
            layout: OnceLock::new(),
            ready: Mutex::default(),
        })
    }

    /// What to launch for it in `context`: itself, or what its machine code became. `function` is
    /// its handle.
    #[inline]
    pub fn checked(
        self: &Arc<Self>,
        runtime: &Runtime,
        context: &Context,
        stream: Option<Stream>,
        function: Function,
    ) -> Arc<Self> {
        match &self.machine {
            Some(machine) if self.context.is_none_or(|own| own == context.handle) => {
                machine.entry(runtime, context, stream, self, function)
            }
            _ => self.clone(),
        }
    }

    /// The parameters to read from a launch, if that can go to anything but the program's function.
    #[inline]
    pub fn params(&self) -> Option<&'static [Param]> {
        let has_choice = !self.variants.is_empty() || self.copy.is_some();
        self.kernel
            .plan
            .as_ref()
            .ok()
            .filter(|_| has_choice)
            .map(|plan| plan.params())
    }

    /// The parameters of `function`, which is its handle. Empty if the driver is too old to tell.
    pub fn layout(&self, function: Function) -> &[Param] {
        let ask = if self.context.is_some() {
            cuFuncGetParamInfo
        } else {
            cuKernelGetParamInfo
        };
        let param = |index| {
            let (mut offset, mut size) = (0, 0);
            ask(function, index, &mut offset, &mut size).ok()?;
            Some(Param {
                offset: offset.try_into().ok()?,
                size: size.try_into().ok()?,
            })
        };
        // Without a load, the kind of its handle is not known.
        self.layout.get_or_init(|| {
            (0..)
                .map_while(|index| self.loaded.as_ref().and_then(|_| param(index)))
                .collect()
        })
    }

    /// Picks the fastest function that is safe for a launch, and fills its appended parameter.
    #[inline]
    pub fn choose(
        &self,
        context: &Context,
        launch: &Launch<'_>,
        details: Details,
        resolve: &mut dyn FnMut(u64) -> Resolved,
        extra: &mut Vec<u8>,
    ) -> Option<Choice> {
        match *self.kernel.plan.as_ref().ok()? {
            Plan::Ptx(plan) => {
                let index = plan.prepare(launch, resolve, extra)?;
                let variant = &plan.variants[index];
                let reads = if variant.uses_table {
                    Reads::Shadow
                } else {
                    Reads::Nothing
                };
                Some(Choice {
                    function: *self.variants.get(index)?,
                    proved: variant.proved,
                    reads,
                })
            }
            Plan::MachineCode(plan) => {
                let copy = self.copy.as_ref()?;
                copy.prepare(context, launch, details, resolve, extra);
                let reads = if plan.looks_up {
                    Reads::Shadow
                } else {
                    Reads::Nothing
                };
                Some(Choice {
                    function: copy.function,
                    proved: false,
                    reads,
                })
            }
        }
    }

    /// What a launch of the program's own function counts as.
    pub fn own_kernel(&self) -> &'static Kernel {
        self.copy
            .as_ref()
            .map_or(self.kernel, |copy| copy.unchecked)
    }

    pub(super) fn belongs_to(&self, loaded: &Arc<Loaded>) -> bool {
        self.loaded
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, loaded))
    }

    /// What the program's own function looks up. Without a plan, it may yet call or launch checked
    /// code of its module.
    #[inline]
    pub fn reads(&self) -> Reads {
        let looks_up = match self.kernel.plan {
            Ok(plan) => matches!(plan, Plan::Ptx(plan) if plan.uses_table),
            Err(_) => self
                .loaded
                .as_ref()
                .is_some_and(|loaded| loaded.units.is_ok()),
        };
        if looks_up {
            Reads::Shadow
        } else {
            Reads::Nothing
        }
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
        let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
        if self.context.is_none() {
            let _ = self.variant_functions();
        }
        ahead::libraries(runtime);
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
        Entry::new(self, kernel, Vec::new(), None, None)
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
    let entry = Entry::new(runtime, kernel, variants, context, Some(loaded.clone()));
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
