//! What checked code needs in each context before its first launch there.

use std::ffi::CString;
use std::sync::atomic::Ordering;

use gpusafe_ptx::PADDING_BYTES;
use gpusafe_uapi::device::Env;
use gpusafe_uapi::heap::Heap;
use rand::RngExt;
use rustc_hash::FxHashMap;

use super::{Loaded, Modules};
use crate::contexts::Context;
use crate::cuda::driver::*;
use crate::cuda::{Entered, Image, Relaxed, Result, Status, get, limit};
use crate::findings::Tally;
use crate::metadata::random;
use crate::process::Runtime;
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

fn upload(context: &Context, address: u64, bytes: &[u8]) -> Result<()> {
    // SAFETY: callers pass memory of gpusafe's own that holds `bytes`.
    context.aside(|stream| unsafe {
        cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), stream)
    })
}

fn set_environments(
    runtime: &Runtime,
    context: &Context,
    addresses: &[u64],
    heap: Option<&DeviceHeap>,
) {
    for &address in addresses {
        let tables = context.mirror(runtime).unwrap_or(runtime.shared.address());
        let environment = Env {
            tables,
            heap: heap.map_or(0, |heap| heap.address),
        };
        // SAFETY: `Env` is two integers, without padding.
        let bytes = unsafe { std::mem::transmute::<Env, [u8; size_of::<Env>()]>(environment) };
        if let Err(status) = upload(context, address, &bytes) {
            tracing::debug!("cannot set a module's environment: {status}");
        }
    }
}

/// A context's heap for in-kernel `malloc`. It dies with the context.
pub struct DeviceHeap {
    address: u64,
    /// Its header before the first `malloc`.
    fresh: Vec<u8>,
}

impl DeviceHeap {
    fn new(context: &Context) -> Result<Self> {
        let limit = get(|value| cuCtxGetLimit(value, limit::MALLOC_HEAP_SIZE))?;
        let bytes = Heap::bytes_for(limit);
        let address = get(|address| cuMemAlloc_v2(address, bytes))?;
        // SAFETY: the range was just allocated.
        context.aside(|stream| unsafe { cuMemsetD8Async(address, 0, bytes, stream) })?;
        let fresh = Heap::new(address, bytes, limit, random().random()).to_bytes();
        upload(context, address, &fresh)?;
        Ok(Self { address, fresh })
    }

    /// Whether a kernel has allocated from it.
    pub fn is_used(&self, context: &Context) -> bool {
        let mut header = vec![0; self.fresh.len()];
        // SAFETY: `header` has this length, and outlives the wait for the stream.
        let read = context.aside(|stream| unsafe {
            cuMemcpyDtoHAsync_v2(header.as_mut_ptr(), self.address, header.len(), stream)
        });
        read.is_err() || header != self.fresh
    }
}

/// Gives `context`, which is current, a heap of its present limit in place of `heap`. All of its
/// modules learn of it, since any may be handed pointers into it.
pub fn renew_heap(runtime: &Runtime, context: &Context, heap: &mut Option<DeviceHeap>) {
    if let Some(old) = heap.take() {
        // SAFETY: the memory is gpusafe's own, and unused.
        let _ = unsafe { cuMemFree_v2(old.address) };
    }
    *heap = DeviceHeap::new(context)
        .map_err(|status| runtime.note(format!("in-kernel malloc is not checked: {status}")))
        .ok();
    context.heap_address.store(
        heap.as_ref().map_or(0, |heap| heap.address),
        Ordering::Release,
    );
    for loaded in runtime.modules.loaded() {
        for instance in loaded
            .instances
            .lock()
            .iter()
            .filter(|instance| instance.context == context.id)
        {
            set_environments(runtime, context, &instance.environments, heap.as_ref());
        }
    }
}

impl Modules {
    /// The bytes that gpusafe has added to the variable `name` of a module or library.
    pub fn padding(&self, image: Image, name: &str) -> u64 {
        let images = self.images.read();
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
            upload(context, self.variable(&imports.symbol)?.0, &table)?;
        }
        Ok(())
    }

    /// Readies the module for launches in `context`. Where that fails, its checks still work: they
    /// read the host's tables, and `malloc` uses CUDA's heap.
    pub(super) fn set_up(&self, runtime: &Runtime, context: &Context) {
        let unpadded = match (&self.units, &self.lazy, &self.machine) {
            (Err(_), Some(lazy), _) => lazy.variables(),
            (Err(_), None, Some(code)) => code.variables(),
            _ => &[],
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
            renew_heap(runtime, context, &mut heap);
        }
        if let Some(frames) = self.frames {
            super::limits::raise_stack(context, frames);
        }
        set_environments(runtime, context, &environments, heap.as_ref());
        let mut variables = Vec::new();
        for name in plans().flat_map(|plan| &plan.globals).chain(unpadded) {
            if let Ok((base, taken)) = self.variable(name)
                && let Some(size @ 1..) = taken.checked_sub(self.padding(name))
            {
                let object = Object::new(
                    base,
                    size,
                    Source::Variable(name.as_str().into()),
                    Default::default(),
                );
                runtime.objects.write().resize(Object {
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
