//! One kernel in one context, and those of its variants that are loaded there.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use gpusafe_memory::timeline::Waits;
use gpusafe_ptx::KernelPlan;
use parking_lot::Mutex;

use super::Common;
use crate::contexts::Context;
use crate::contexts::stack::Frames;
use crate::cuda::driver::*;
use crate::cuda::{
    ContextHandle, Entered, Function, Image, Relaxed, Status, function_attribute as attribute, get,
};
use crate::modules::Modules;
use crate::modules::build::Built;
use crate::modules::entries::enter;
use crate::modules::functions::Finder;
use crate::modules::{Entry, Kernel, Loaded, Plan, Stake, ahead, load, not_loaded, settings};

/// An index into [`KernelPlan::variants`], or none for the entry that looks all bounds up.
pub type Index = Option<usize>;

pub struct KernelInstance {
    common: Arc<Common>,
    module: Weak<Loaded>,
    /// [`Context::id`].
    pub context_id: u64,
    pub context: ContextHandle,
    /// The program's own function.
    pub original: Function,
    /// What a launch of that counts as.
    pub own_kernel: &'static Kernel,
    was_launched: AtomicBool,
    /// It has been noted as preloaded.
    is_listed: AtomicBool,
    planned: OnceLock<std::result::Result<Planned, String>>,
    /// Why a variant could not be had. Later launches do without PTX.
    failure: OnceLock<String>,
}

/// A kernel's plan, with a slot for the lookup entry and one for each variant.
pub(super) struct Planned {
    pub kernel: &'static Kernel,
    /// What its checks make of a recursion, if the original can take their place.
    pub recursion: Option<Frames>,
    plan: &'static KernelPlan,
    slots: Box<[Slot]>,
}

#[derive(Default)]
struct Slot {
    /// Code that the gate has not let in yet.
    waiting: Mutex<Option<Built>>,
    loaded: OnceLock<Variant>,
}

struct Variant {
    /// None if it is in the program's.
    module: Option<Image>,
    function: Function,
    /// The [`Common::changes`] that it has followed.
    changes: AtomicU32,
}

impl Variant {
    fn new(module: Option<Image>, function: Function) -> Self {
        Self {
            module,
            function,
            changes: AtomicU32::new(u32::MAX),
        }
    }
}

impl Planned {
    fn new(kernel: &'static Kernel, plan: &'static KernelPlan, recursion: Option<Frames>) -> Self {
        Self {
            kernel,
            recursion,
            plan,
            slots: (0..=plan.variants.len()).map(|_| Slot::default()).collect(),
        }
    }

    /// Loads all variants from the module of `original`, which CUDA has just loaded too.
    fn in_module(kernel: &'static Kernel, original: Function) -> std::result::Result<Self, String> {
        let Ok(Plan::Ptx(plan)) = kernel.plan else {
            return Err("it has no checks in its PTX".into());
        };
        let planned = Self::new(kernel, plan, None);
        let module = get(|module| cuFuncGetModule(module, original)).map_err(not_loaded)?;
        for (index, variant) in plan.variants.iter().enumerate() {
            let function = (Finder::Module.find(module, &variant.name)).map_err(not_loaded)?;
            _ = (planned.slot(Some(index)).loaded).set(Variant::new(None, function));
        }
        Ok(planned)
    }

    fn slot(&self, index: Index) -> &Slot {
        &self.slots[index.map_or(0, |index| index + 1)]
    }
}

impl KernelInstance {
    /// `own` is what the program's handle `function` stands for.
    #[cold]
    pub(super) fn new(
        context: &Context,
        common: Arc<Common>,
        own: &Entry,
        function: Function,
    ) -> Option<Self> {
        let (_entered, _relaxed) = (Entered::new(context.handle).ok()?, Relaxed::new());
        let original = match own.context {
            Some(_) => function,
            None => get(|own| cuKernelGetFunction(own, function)).ok()?,
        };
        let planned = (common.is_tied).then(|| Planned::in_module(own.kernel, original));
        Some(Self {
            common,
            module: Arc::downgrade(own.loaded.as_ref()?),
            context_id: context.id,
            context: context.handle,
            original,
            own_kernel: own.kernel,
            was_launched: AtomicBool::new(false),
            is_listed: AtomicBool::new(false),
            planned: planned.map_or_else(OnceLock::new, OnceLock::from),
            failure: OnceLock::new(),
        })
    }

    /// Notes that its first launch may come when nothing can be loaded.
    pub(super) fn preloaded(self: &Arc<Self>, modules: &Modules) {
        if self.common.has_original && !self.is_listed.swap(true, Ordering::Relaxed) {
            ahead::note_preloaded(modules, self);
        }
    }

    /// Its plan, or why it gets no variants.
    #[inline]
    pub(super) fn planned(&self, modules: &Modules) -> std::result::Result<&Planned, &str> {
        let planned = self.planned.get().unwrap_or_else(|| {
            // Made outside the cell, so that no thread waits here while it holds the loader's lock.
            let made = self.make_plan(modules);
            self.planned.get_or_init(|| made)
        });
        match (self.failure.get(), planned) {
            (Some(why), _) | (_, Err(why)) => Err(why),
            (None, Ok(planned)) => Ok(planned),
        }
    }

    #[cold]
    fn make_plan(&self, modules: &Modules) -> std::result::Result<Planned, String> {
        let Common { name, source, .. } = &*self.common;
        let unit = modules.catalog.add_unit(source.plan(modules, name)?);
        let plan = unit.kernel(name).ok_or("it is not in its module's PTX")?;
        let checked_by = (unit.plan.tag, Plan::Ptx(plan));
        let recurses = self.common.has_original && !unit.plan.recursive.is_empty();
        let lookup = recurses.then(|| self.build(modules, gpusafe_ptx::Entry::Lookup));
        let recursion = lookup.transpose()?.and_then(|built| built.frames);
        let kernel = modules.catalog.add_kernel(name, Ok(checked_by));
        Ok(Planned::new(kernel, plan, recursion))
    }

    /// The function for a launch that has chosen `index`, unless that cannot be had now.
    #[inline]
    pub fn function(&self, modules: &Modules, context: &Context, index: Index) -> Option<Function> {
        let function = self.obtain(modules, context, index)?;
        self.was_launched.store(true, Ordering::Relaxed);
        Some(function)
    }

    /// Likewise, for a launch that is yet to come.
    #[inline]
    pub fn obtain(&self, modules: &Modules, context: &Context, index: Index) -> Option<Function> {
        let planned = self.planned.get()?.as_ref().ok()?;
        self.ready(planned, index).or_else(|| {
            self.compile_and_load(modules, context, planned, index);
            self.ready(planned, index)
        })
    }

    /// Whether some variant could not be had, for good.
    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Whether the code for `index` needs no loading.
    pub fn is_loaded(&self, index: Index) -> bool {
        let planned = self.planned.get().and_then(|planned| planned.as_ref().ok());
        planned.is_some_and(|planned| {
            self.is_original(planned, index) || planned.slot(index).loaded.get().is_some()
        })
    }

    #[inline]
    fn is_original(&self, Planned { plan, .. }: &Planned, index: Index) -> bool {
        match index {
            Some(index) => self.common.has_original && plan.variants[index].is_original,
            None => !self.common.has_original || plan.is_original,
        }
    }

    /// The function for `index`, if it needs no loading.
    #[inline]
    fn ready(&self, planned: &Planned, index: Index) -> Option<Function> {
        if self.is_original(planned, index) {
            return Some(self.original);
        }
        let variant = planned.slot(index).loaded.get()?;
        let changes = self.common.changes.load(Ordering::Acquire);
        if variant.changes.load(Ordering::Acquire) != changes {
            settings::copy(
                self.original,
                variant.function,
                self.common.cache_config.load(Ordering::Relaxed),
            );
            variant.changes.store(changes, Ordering::Release);
        }
        Some(variant.function)
    }

    /// Compiles the code for `index`, unless that is loaded or waits to be. Any thread may.
    pub fn compile(&self, modules: &Modules, index: Index) {
        let Ok(planned) = self.planned(modules) else {
            return;
        };
        let slot = planned.slot(index);
        if self.is_loaded(index) || slot.waiting.lock().is_some() {
            return;
        }
        let entry = index.map_or(gpusafe_ptx::Entry::Lookup, |index| {
            planned.plan.variants[index].entry()
        });
        match self.build(modules, entry) {
            Ok(built) => *slot.waiting.lock() = Some(built),
            Err(why) => self.fail(why),
        }
    }

    fn build(
        &self,
        modules: &Modules,
        entry: gpusafe_ptx::Entry,
    ) -> std::result::Result<Built, String> {
        let Common { name, source, .. } = &*self.common;
        let (_entered, _relaxed) = (Entered::new(self.context), Relaxed::new());
        let registers = get(|value| cuFuncGetAttribute(value, attribute::REGISTERS, self.original))
            .map_err(not_loaded)?;
        source.compile(modules, name, entry, registers.cast_unsigned())
    }

    fn fail(&self, why: String) {
        tracing::debug!("{} gets no more variants: {why}", self.common.name);
        let _ = self.failure.set(why);
    }

    #[cold]
    fn compile_and_load(
        &self,
        modules: &Modules,
        context: &Context,
        planned: &Planned,
        index: Index,
    ) {
        self.compile(modules, index);
        let has_other = self.is_loaded(None) || index.is_some() && self.is_loaded(Some(0));
        let stake = match has_other && modules.timeline.unfinished() > Some(Waits::Never) {
            true => Stake::Speed,
            false => Stake::Checks,
        };
        if !self.has_failed() {
            modules.admit(context, stake, || {
                self.load(modules, context, planned, index)
            });
        }
    }

    /// Loads the code that waits in the slot for `index`. The context is current.
    fn load(&self, modules: &Modules, context: &Context, planned: &Planned, index: Index) {
        let slot = planned.slot(index);
        let mut waiting = slot.waiting.lock();
        let Some(built) = waiting.take().filter(|_| slot.loaded.get().is_none()) else {
            return;
        };
        // SAFETY: the code is a cubin.
        let module = get(|module| unsafe { cuModuleLoadData(module, built.cubin.as_ptr().cast()) });
        let variant = module.and_then(|module| {
            let loaded = load::adopt(modules, module, false, Ok(built), None, None);
            let function = Finder::Module.find(module, &self.common.name);
            let function = function.and_then(|function| {
                let home = self.module.upgrade().ok_or(Status::NOT_FOUND)?;
                home.set_up(modules, context);
                loaded.set_up(modules, context);
                loaded.import_from(context, &home).map(|()| function)
            });
            let function = function.inspect_err(|_| unload(modules, module))?;
            if index.is_none() {
                // A graph's node may be given this one.
                enter(
                    modules,
                    function,
                    planned.kernel,
                    &loaded,
                    Some(self.context),
                );
            }
            Ok(Variant::new(Some(module), function))
        });
        match variant {
            Ok(variant) => _ = slot.loaded.set(variant),
            Err(status) => self.fail(not_loaded(status)),
        }
    }

    /// Whether its first launch is yet to come.
    pub fn is_awaited(&self) -> bool {
        !self.was_launched.load(Ordering::Relaxed)
    }

    fn modules(&self) -> impl Iterator<Item = Image> {
        let slots = self
            .planned
            .get()
            .into_iter()
            .flatten()
            .flat_map(|own| &own.slots);
        slots.filter_map(|slot| slot.loaded.get()?.module)
    }

    pub(super) fn unload(&self, modules: &Modules) {
        let (_entered, _relaxed) = (Entered::new(self.context), Relaxed::new());
        self.modules().for_each(|module| unload(modules, module));
    }

    /// For when its context has ended.
    pub(super) fn forget(&self, modules: &Modules) {
        let images = &mut modules.handles.write().images;
        self.modules().for_each(|module| _ = images.remove(&module));
    }
}

fn unload(modules: &Modules, module: Image) {
    let _ = load::unload(modules, module, &|| cuModuleUnload(module).into());
}
