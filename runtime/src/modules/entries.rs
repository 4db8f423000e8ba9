//! What each function or kernel handle stands for, as launches need to know it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use gpusafe_plan::{Launch, Param, Resolved};
use gpusafe_ptx::KernelPlan;

use super::lazy::{KernelInstance, LazyKernel};
use super::machine::{CheckedCopy, Details, MachineKernel};
use super::{GUARD_MODE, Kernel, Loaded, Modules, Plan, ahead};
use crate::contexts::Context;
use crate::cuda::driver::{cuFuncGetParamInfo, cuKernelGetFunction, cuKernelGetParamInfo};
use crate::cuda::{self, ContextHandle, Entered, Function, Relaxed, Stream, get};

/// What a handle stands for.
pub struct Entry {
    pub kernel: &'static Kernel,
    /// A `CUfunction` has a context; a `CUkernel` has none.
    pub context: Option<ContextHandle>,
    pub(super) loaded: Option<Arc<Loaded>>,
    /// Set if it has variants.
    pub(super) lazy: Option<Arc<LazyKernel>>,
    /// Set if it stands for those variants in one context.
    pub(super) instance: Option<Arc<KernelInstance>>,
    /// Set if it has no checks itself, but a copy of its machine code may.
    pub(super) machine: Option<Arc<MachineKernel>>,
    /// Set if it is such a copy.
    pub copy: Option<CheckedCopy>,
    /// Its parameters as the driver tells them, once they are asked for.
    layout: OnceLock<Vec<Param>>,
    /// For each GPU, the id of the context that it was last made ready in. Doing so again is harmless.
    ready: [AtomicU64; 8],
}

/// What a launch looks pointers up in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reads {
    Nothing,
    /// The GPU's copy of the tables, and the shadow of the pools.
    Shadow,
}

/// The variants that a launch chooses among.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Among {
    All,
    Loaded,
}

/// The code that a launch goes to.
#[derive(Clone, Copy)]
pub struct Choice {
    /// None if the program's own will do.
    pub function: Option<Function>,
    /// It relies on a proof, which may leave some of its checks.
    pub proved: bool,
    pub has_no_checks: bool,
    pub reads: Reads,
    /// Its index among the variants of a plan for PTX.
    variant: Option<usize>,
}

impl Choice {
    fn in_ptx(plan: &KernelPlan, variant: Option<usize>) -> Self {
        let chosen = variant.map(|index| &plan.variants[index]);
        let uses_table = chosen.map_or(plan.uses_table, |own| own.uses_table);
        Self {
            function: None,
            proved: chosen.is_some_and(|own| own.proved),
            has_no_checks: chosen.is_some_and(|own| own.is_original),
            reads: if uses_table {
                Reads::Shadow
            } else {
                Reads::Nothing
            },
            variant,
        }
    }
}

impl Entry {
    fn bare(kernel: &'static Kernel, context: Option<ContextHandle>) -> Self {
        Self {
            kernel,
            context,
            loaded: None,
            lazy: None,
            instance: None,
            machine: None,
            copy: None,
            layout: OnceLock::new(),
            ready: Default::default(),
        }
    }

    fn in_module(
        modules: &Modules,
        kernel: &'static Kernel,
        context: Option<ContextHandle>,
        loaded: Option<Arc<Loaded>>,
    ) -> Self {
        let wanted =
            (loaded.as_ref()).filter(|_| modules.process.options.checks_kernel(&kernel.name));
        let code = wanted.and_then(|loaded| loaded.machine.as_ref());
        Self {
            lazy: wanted.and_then(|loaded| loaded.lazy.as_ref()?.kernel(&kernel.name)),
            machine: (code.filter(|_| kernel.plan.is_err())).map(|code| code.kernel(&kernel.name)),
            loaded,
            ..Self::bare(kernel, context)
        }
    }

    pub(super) fn of_copy(
        kernel: &'static Kernel,
        context: ContextHandle,
        copy: Option<CheckedCopy>,
    ) -> Arc<Self> {
        Arc::new(Self {
            copy,
            ..Self::bare(kernel, Some(context))
        })
    }

    pub(super) fn of_instance(kernel: &'static Kernel, instance: Arc<KernelInstance>) -> Arc<Self> {
        let bare = Self::bare(kernel, Some(instance.context));
        Arc::new(Self {
            instance: Some(instance),
            ..bare
        })
    }

    /// The same kernel's function in `context`, which gets no checks in its PTX, and `why`.
    pub(super) fn without_ptx(&self, modules: &Modules, context: &Context, why: &str) -> Arc<Self> {
        let kernel = modules
            .catalog
            .add_kernel(&self.kernel.name, Err(why.into()));
        Arc::new(Self {
            lazy: None,
            ..Self::in_module(modules, kernel, Some(context.handle), self.loaded.clone())
        })
    }

    /// What to launch for it in `context`: itself, its variants, or what its machine code became.
    /// `function` is its handle. Without a `stream` the launch is yet to come.
    #[inline]
    pub fn checked(
        self: &Arc<Self>,
        modules: &Modules,
        context: &Context,
        stream: Option<Stream>,
        function: Function,
    ) -> Arc<Self> {
        let by_machine_code = |entry: &Arc<Self>, function| match &entry.machine {
            Some(machine) => machine.entry(modules, context, stream, entry, function),
            None => entry.clone(),
        };
        match &self.lazy {
            _ if self.context.is_some_and(|own| own != context.handle) => self.clone(),
            Some(lazy) => {
                if stream.is_none() {
                    lazy.preloaded(modules, context, self, function);
                }
                lazy.entry(modules, context, self, function, by_machine_code)
            }
            None => by_machine_code(self, function),
        }
    }

    /// The parameters to read from a launch, if that can go to anything but the program's function.
    #[inline]
    pub fn params(&self) -> Option<&'static [Param]> {
        let has_choice = self.instance.is_some() || self.copy.is_some();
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

    /// Picks the fastest code `among` some that is safe for a launch, and fills its appended parameter. It makes no
    /// call to CUDA, so the choice has its function only after [`Entry::provide`].
    #[inline]
    pub fn choose(
        &self,
        context: &Context,
        launch: &Launch<'_>,
        (details, among): (Details, Among),
        resolve: &mut dyn FnMut(u64) -> Resolved,
        extra: &mut Vec<u8>,
    ) -> Option<Choice> {
        match *self.kernel.plan.as_ref().ok()? {
            Plan::Ptx(plan) => {
                let is_loaded =
                    |index| (self.instance.iter()).any(|own| own.is_loaded(Some(index)));
                let usable = |index| among == Among::All || is_loaded(index);
                let variant = plan.prepare_among(usable, launch, resolve, extra);
                if let Some(variant) = variant {
                    plan.number_launch(variant, details.position, extra);
                }
                Some(Choice::in_ptx(plan, variant))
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
                    function: Some(copy.function),
                    proved: false,
                    has_no_checks: false,
                    reads,
                    variant: None,
                })
            }
        }
    }

    /// Compiles and loads what `choose` picks. If that cannot be done now, it picks again.
    #[inline]
    pub fn provide(
        &self,
        modules: &Modules,
        context: &Context,
        mut choose: impl FnMut(Among) -> Option<Choice>,
    ) -> Option<Choice> {
        let Some(instance) = &self.instance else {
            return choose(Among::All);
        };
        for among in [Among::All, Among::Loaded] {
            let choice = choose(among)?;
            if (among == Among::All || instance.is_loaded(choice.variant))
                && let Some(function) = instance.function(modules, context, choice.variant)
            {
                let function = Some(function).filter(|&function| function != instance.original);
                return Some(Choice { function, ..choice });
            }
        }
        if !instance.has_failed() {
            modules.not_admitted();
        }
        None
    }

    /// What a launch of the program's own function counts as.
    pub fn own_kernel(&self) -> &'static Kernel {
        match (&self.copy, &self.instance) {
            (Some(copy), _) => copy.unchecked,
            (_, Some(instance)) if !matches!(self.kernel.plan, Ok(Plan::Ptx(plan)) if plan.is_original) => {
                instance.own_kernel
            }
            _ => self.kernel,
        }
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
    pub fn make_ready(&self, modules: &Modules, context: &Context) {
        let ready = &self.ready[context.gpu.ordinal.unsigned_abs() as usize % self.ready.len()];
        if ready.load(Ordering::Acquire) != context.id {
            self.prepare(modules, context);
            ready.store(context.id, Ordering::Release);
        }
    }

    #[cold]
    fn prepare(&self, modules: &Modules, context: &Context) {
        if let Some(loaded) = &self.loaded {
            loaded.set_up(modules, context);
            ahead::note_launched(modules, context, loaded);
        }
        let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
        ahead::libraries(modules);
    }
}

impl Modules {
    #[inline]
    pub(super) fn known(&self, function: Function) -> Option<Arc<Entry>> {
        self.handles.read().entries.get(&function).cloned()
    }

    /// What `function` stands for. One that came by a path that gpusafe does not see is unchecked.
    #[inline]
    pub fn entry(&self, function: Function) -> Arc<Entry> {
        let known = self.known(function);
        known.unwrap_or_else(|| self.unseen(function))
    }

    /// Learns the function of `launched`, if that is a `CUkernel`: a graph names it so.
    pub fn learn_function(&self, launched: Function) {
        let is_kernel = self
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
        let why = if self.process.checks_kernels() {
            "it was loaded through a private interface of the driver, as CUDA 11 does; build it with CUDA 12 or later"
        } else {
            GUARD_MODE
        };
        let kernel = self.catalog.add_kernel(&name, Err(why.into()));
        // Not kept: there is no telling when its handle is given to another kernel.
        Arc::new(Entry::bare(kernel, None))
    }
}

/// The context of a `CUfunction` that the driver has just handed out. This maps the tables there,
/// which launches that gpusafe does not see rely on.
pub(super) fn home(modules: &Modules) -> Option<ContextHandle> {
    modules
        .contexts
        .current()
        .ok()
        .map(|context| context.handle)
}

/// Records what `function` stands for, unless that is known.
pub(super) fn enter(
    modules: &Modules,
    function: Function,
    kernel: &'static Kernel,
    loaded: &Arc<Loaded>,
    context: Option<ContextHandle>,
) {
    if modules.known(function).is_some_and(|entry| {
        std::ptr::eq(entry.kernel, kernel) && entry.belongs_to(loaded) && entry.context == context
    }) {
        return;
    }
    let entry = Entry::in_module(modules, kernel, context, Some(loaded.clone()));
    modules
        .handles
        .write()
        .entries
        .insert(function, Arc::new(entry));
}

pub(super) fn function_of_kernel(modules: &Modules, function: Function, kernel: Function) {
    if let Some(entry) = modules.known(kernel)
        && let Some(loaded) = &entry.loaded
    {
        enter(modules, function, entry.kernel, loaded, home(modules));
    }
}
