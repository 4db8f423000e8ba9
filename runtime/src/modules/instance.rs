//! What checked code needs in each context before its first launch there.

use std::ffi::CString;
use std::sync::atomic::Ordering;

use gpusafe_ptx::PADDING_BYTES;
use gpusafe_uapi::device::Env;
use rustc_hash::FxHashMap;

use super::{Loaded, Modules, Tally, frees};
use crate::contexts::{Context, DeviceHeap, stack};
use crate::cuda::driver::*;
use crate::cuda::{self, Entered, Image, Relaxed, Result, Status};
use gpusafe_memory::objects::{Object, Source};

/// A loaded module in one context.
pub struct ModuleInstance {
    /// [`Context::id`].
    pub context: u64,
    /// Where its units keep their [`Env`].
    environments: Vec<u64>,
    /// The bases of its variables.
    pub(super) variables: Vec<u64>,
    /// By unit and site, for those that have failed.
    pub tallies: FxHashMap<(u64, u32), Tally>,
}

fn set_environments(
    modules: &Modules,
    context: &Context,
    addresses: &[u64],
    heap: Option<&DeviceHeap>,
) {
    for &address in addresses {
        let tables = context.mirror().unwrap_or(modules.shared.address());
        let environment = Env {
            tables,
            heap: heap.map_or(0, |heap| heap.address),
        };
        // SAFETY: `Env` is two integers, without padding.
        let bytes = unsafe { std::mem::transmute::<Env, [u8; size_of::<Env>()]>(environment) };
        if let Err(status) = context.upload(address, &bytes) {
            tracing::debug!("cannot set a module's environment: {status}");
        }
    }
}

/// Gives `context`, which is current, a heap of its present limit in place of `heap`. All of its
/// modules learn of it, since any may be handed pointers into it.
pub fn renew_heap(modules: &Modules, context: &Context, heap: &mut Option<DeviceHeap>) {
    if let Ok(sm) = cuda::sm(context.gpu.ordinal) {
        frees::search(modules, sm);
    }
    if let Some(old) = heap.take() {
        // SAFETY: the memory is gpusafe's own, and unused.
        let _ = unsafe { cuMemFree_v2(old.address) };
    }
    *heap = DeviceHeap::new(context)
        .map_err(|status| {
            modules
                .process
                .note(format!("in-kernel malloc is not checked: {status}"))
        })
        .ok();
    context.heap_address.store(
        heap.as_ref().map_or(0, |heap| heap.address),
        Ordering::Release,
    );
    for loaded in modules.loaded() {
        for instance in loaded
            .instances
            .lock()
            .iter()
            .filter(|instance| instance.context == context.id)
        {
            set_environments(modules, context, &instance.environments, heap.as_ref());
        }
    }
}

impl Modules {
    /// The bytes that gpusafe has added to the variable `name` of a module or library.
    pub fn padding(&self, image: Image, name: &str) -> u64 {
        let images = &self.handles.read().images;
        images.get(&image).map_or(0, |loaded| loaded.padding(name))
    }
}

impl Loaded {
    fn padding(&self, name: &str) -> u64 {
        let mut units = self.units.iter().flatten();
        if units.any(|unit| unit.plan.padded.contains(name)) {
            PADDING_BYTES
        } else {
            0
        }
    }

    /// The address and size of a variable in the current context.
    pub fn variable(&self, name: &str) -> Result<(u64, u64)> {
        let name = CString::new(name).map_err(|_| Status::INVALID_VALUE)?;
        let find = if self.is_library {
            cuLibraryGetGlobal
        } else {
            cuModuleGetGlobal_v2
        };
        let (mut address, mut size) = (0, 0);
        // SAFETY: the name is a C string.
        unsafe { find(&mut address, &mut size, self.image, name.as_ptr()) }?;
        Ok((address, size))
    }

    /// Tells a kernel that was compiled apart where the variables of its `home` lie in `context`,
    /// which is current.
    pub(super) fn import_from(&self, context: &Context, home: &Self) -> Result<()> {
        for imports in self
            .units
            .iter()
            .flatten()
            .flat_map(|unit| &unit.plan.imports)
        {
            let mut table = Vec::new();
            for name in &imports.variables {
                table.extend(home.variable(name)?.0.to_le_bytes());
            }
            context.upload(self.variable(&imports.symbol)?.0, &table)?;
        }
        Ok(())
    }

    /// Readies the module for launches in `context`. Where that fails, its checks still work: they
    /// read the host's tables, and `malloc` uses CUDA's heap.
    pub(super) fn set_up(&self, modules: &Modules, context: &Context) {
        let unpadded = match (&self.units, &self.lazy, &self.machine) {
            (Err(_), Some(lazy), _) => lazy.variables(),
            (Err(_), None, Some(code)) => code.variables().to_vec(),
            _ => Vec::new(),
        };
        if self.units.is_err() && unpadded.is_empty() {
            return;
        }
        // Also keeps two threads from doing this at once.
        let mut heap = context.heap.lock();
        if self
            .instances
            .lock()
            .iter()
            .any(|instance| instance.context == context.id)
        {
            return;
        }
        let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
        let plans = || self.units.iter().flatten().map(|unit| &unit.plan);
        let environments: Vec<u64> = plans()
            .filter_map(|plan| Some(self.variable(plan.env_symbol.as_ref()?).ok()?.0))
            .collect();
        if heap.is_none() && plans().any(|plan| plan.uses_heap) {
            renew_heap(modules, context, &mut heap);
        }
        if let Some(frames) = self.frames {
            stack::raise(context, frames);
        }
        set_environments(modules, context, &environments, heap.as_ref());
        let mut variables = Vec::new();
        for name in plans().flat_map(|plan| &plan.globals).chain(&unpadded) {
            if let Ok((base, taken)) = self.variable(name)
                && let Some(size @ 1..) = taken.checked_sub(self.padding(name))
            {
                let object = Object::new(
                    base,
                    size,
                    Source::Variable(name.as_str().into()),
                    Default::default(),
                );
                modules.objects.write().resize(Object {
                    context: Some(context.handle),
                    extent: base..base + taken,
                    ..object
                });
                variables.push(base);
            }
        }
        self.instances.lock().push(ModuleInstance {
            context: context.id,
            environments,
            variables,
            tallies: FxHashMap::default(),
        });
    }
}
