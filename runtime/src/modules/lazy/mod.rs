//! Kernels that are compiled when they are launched, one variant at a time.
//!
//! The program keeps the handles that CUDA gave it. Each variant that a launch needs becomes a
//! module of its own, under the kernel's own name. A launch that needs no check runs the original.
//! Only a kernel that cannot leave its module finds its variants there, compiled already.

pub(super) mod graphs;
mod instance;
mod source;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use gpusafe_ptx::split::{Sharing, Split};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use instance::{Index, KernelInstance};
use source::Source;

use super::Entry;
use super::build::Request;
use super::key::Key;
use crate::contexts::{Context, stack};
use crate::cuda::Function;
use crate::modules::Modules;

/// The kernels of one module that have variants.
pub struct LazyModule {
    source: Arc<Source>,
    kernels: FxHashMap<String, Arc<LazyKernel>>,
}

/// One kernel of a module, whichever handle names it.
pub struct LazyKernel {
    common: Arc<Common>,
    contexts: Mutex<SmallVec<[PerContext; 1]>>,
}

/// What is the same for a kernel in all contexts.
struct Common {
    name: String,
    source: Arc<Source>,
    /// The program's handle leads to code without checks.
    has_original: bool,
    /// Its variants are in its own module.
    is_tied: bool,
    /// How often the program has changed its settings.
    changes: AtomicU32,
    /// The last `CUfunc_cache` that it was given, which cannot be read back.
    cache_config: AtomicU32,
}

/// A kernel in one context.
#[derive(Clone)]
struct PerContext {
    instance: Arc<KernelInstance>,
    /// What launches it by its variants, once one has asked.
    entry: Option<Arc<Entry>>,
    /// What launches it without them, once one has needed that.
    fallback: Option<Arc<Entry>>,
}

impl LazyModule {
    /// `splits` and `unchecked` are those of the module's [`Form`](super::build::Form).
    pub(super) fn new(
        request: &Request<'_>,
        key: Key,
        splits: Vec<Split>,
        unchecked: Option<Sharing>,
    ) -> Self {
        let source = Arc::new(Source::new(request, key, splits));
        let new = |(name, sharing): (&str, Sharing)| {
            let common = Common {
                name: name.to_owned(),
                source: source.clone(),
                has_original: Some(sharing) <= unchecked,
                is_tied: sharing == Sharing::Module,
                changes: AtomicU32::new(0),
                cache_config: AtomicU32::new(0),
            };
            let kernel = LazyKernel {
                common: Arc::new(common),
                contexts: Mutex::default(),
            };
            (name.to_owned(), Arc::new(kernel))
        };
        let kernels = source.kernels().into_iter();
        let varied = kernels.filter(|&(_, sharing)| sharing < Sharing::Name);
        Self {
            kernels: varied.map(new).collect(),
            source,
        }
    }

    /// The kernel of this name, unless it can have no variants.
    pub(super) fn kernel(&self, name: &str) -> Option<Arc<LazyKernel>> {
        self.kernels.get(name).cloned()
    }

    /// The names of the program's variables in global memory.
    pub(super) fn variables(&self) -> Vec<String> {
        self.source.variables().cloned().collect()
    }

    /// Takes its kernels out of the contexts for which `ends` holds.
    fn remove(&self, ends: impl Fn(u64) -> bool) -> Vec<Arc<KernelInstance>> {
        let mut removed = Vec::new();
        for kernel in self.kernels.values() {
            kernel.contexts.lock().retain(|state| {
                let goes = ends(state.instance.context_id);
                removed.extend(goes.then(|| state.instance.clone()));
                !goes
            });
        }
        removed
    }

    /// Unloads the variants.
    pub(super) fn unload(&self, modules: &Modules) {
        for instance in self.remove(|_| true) {
            instance.unload(modules);
        }
    }

    /// Forgets the variants that died with `context`.
    pub(super) fn context_ended(&self, modules: &Modules, context: &Context) {
        for instance in self.remove(|id| id == context.id) {
            instance.forget(modules);
        }
    }
}

impl LazyKernel {
    /// Whether the program's handle leads to code without checks.
    pub(super) fn has_original(&self) -> bool {
        self.common.has_original
    }

    /// Notes that the program has changed a setting, which the variants take over at their next launch.
    pub(super) fn changed(&self, cache_config: Option<u32>) {
        let common = &self.common;
        cache_config.inspect(|&config| common.cache_config.store(config, Ordering::Relaxed));
        common.changes.fetch_add(1, Ordering::Release);
    }

    /// The function with the signature of `own`, whose handle is `function`, that has checks for any
    /// launch. None if that is the program's own, or cannot be had.
    pub(super) fn lookup(
        &self,
        modules: &Modules,
        context: &Context,
        own: &Entry,
        function: Function,
    ) -> Option<Function> {
        let instance = self.in_context(context, own, function)?.instance;
        (self.has_original() && instance.planned(modules).is_ok()).then_some(())?;
        let lookup = instance.obtain(modules, context, None);
        lookup.filter(|&lookup| lookup != instance.original)
    }

    /// Notes that CUDA has loaded it into `context`, though the program has not launched it yet.
    pub(super) fn preloaded(
        &self,
        modules: &Modules,
        context: &Context,
        own: &Entry,
        function: Function,
    ) {
        if let Some(state) = self.in_context(context, own, function) {
            state.instance.preloaded(modules);
        }
    }

    /// `own` is what its handle `function` stands for. None if CUDA cannot load it.
    #[inline]
    fn in_context(&self, context: &Context, own: &Entry, function: Function) -> Option<PerContext> {
        let find = |all: &[PerContext]| {
            let found = all.iter().find(|one| one.instance.context_id == context.id);
            found.cloned()
        };
        if let Some(known) = find(&self.contexts.lock()) {
            return Some(known);
        }
        let instance = KernelInstance::new(context, self.common.clone(), own, function)?;
        let mut contexts = self.contexts.lock();
        if find(&contexts).is_none() {
            contexts.push(PerContext {
                instance: Arc::new(instance),
                entry: None,
                fallback: None,
            });
        }
        find(&contexts)
    }

    /// Stores `made` in a field of `state`, unless another thread was first.
    #[cold]
    fn remember(
        &self,
        state: &PerContext,
        field: fn(&mut PerContext) -> &mut Option<Arc<Entry>>,
        made: Arc<Entry>,
    ) -> Arc<Entry> {
        let mut contexts = self.contexts.lock();
        let mut all = contexts.iter_mut();
        match all.find(|one| Arc::ptr_eq(&one.instance, &state.instance)) {
            Some(stored) => field(stored).get_or_insert(made).clone(),
            None => made,
        }
    }

    /// What to launch in `context` for `own`, whose handle is `function`. `by_machine_code` gives
    /// the same for an entry without PTX.
    #[inline]
    pub(super) fn entry(
        &self,
        modules: &Modules,
        context: &Context,
        own: &Arc<Entry>,
        function: Function,
        by_machine_code: impl Fn(&Arc<Entry>, Function) -> Arc<Entry>,
    ) -> Arc<Entry> {
        let Some(state) = self.in_context(context, own, function) else {
            return own.clone();
        };
        let instance = &state.instance;
        let without_variants = |why: &str| {
            if !self.has_original() {
                return own.clone();
            }
            let fallback = state.fallback.clone().unwrap_or_else(|| {
                let made = own.without_ptx(modules, context, why);
                self.remember(&state, |one| &mut one.fallback, made)
            });
            by_machine_code(&fallback, instance.original)
        };
        let planned = match instance.planned(modules) {
            Ok(planned) => planned,
            Err(why) => return without_variants(why),
        };
        if (planned.recursion).is_some_and(|frames| stack::is_costly(context, frames)) {
            let entry =
                without_variants("it recurses, and checks in its PTX would need too much stack");
            if entry.kernel.plan.is_ok() {
                return entry;
            }
        }
        state.entry.clone().unwrap_or_else(|| {
            let made = Entry::of_instance(planned.kernel, instance.clone());
            self.remember(&state, |one| &mut one.entry, made)
        })
    }
}
