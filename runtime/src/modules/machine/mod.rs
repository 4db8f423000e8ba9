//! Checks in machine code, for the kernels that get none in their PTX.
//!
//! CUDA is given the program's own module. When a kernel is first used in a context, a checked copy
//! of it is loaded beside that, as a module of its own, and launches go to the copy. Only a module
//! with CUDA's device runtime has some [copies inside it](extended).

mod copy;
mod extended;
mod heap;
mod known;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use gpusafe_container::{self as container, Cubin, Kind};
use gpusafe_options::{MachineCode as Wanted, Options};
use gpusafe_report::{closed_kernel, closed_reason};
use gpusafe_sass::isa::Arch;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use copy::{CheckedCopy, Details};
pub(super) use heap::replaces_every_free;

use super::build::{self, Request};
use super::{Entry, compiler};
use crate::contexts::Context;
use crate::cuda::{self, Function, Stream, StreamId};
use crate::modules::Modules;

/// The most copies of one kernel.
const MAX_COPIES: usize = 32;
const NOT_COPIED: &str = "some launches could not go to its checked copy";

/// The code that CUDA runs of one module.
pub struct MachineCode {
    /// As the program had it, which may be compressed, or be PTX that CUDA compiled.
    image: Vec<u8>,
    jit_options: String,
    sm: u32,
    source: OnceLock<Result<Source, String>>,
    /// What CUDA was given in place of the image.
    extended: Option<extended::Extended>,
    kernels: Mutex<FxHashMap<String, Arc<MachineKernel>>>,
}

/// A module's cubin.
struct Source {
    cubin: Vec<u8>,
    sm: u32,
    hash: blake3::Hash,
    kernels: Vec<String>,
    /// Set once its calls of `free` have been looked at.
    frees_seen: OnceLock<()>,
    /// The program's variables in global memory.
    variables: Vec<String>,
}

/// One kernel of a module, whichever handle names it.
#[derive(Default)]
pub struct MachineKernel {
    /// How often the program has changed its settings.
    changes: AtomicU32,
    /// The last `CUfunc_cache` that it was given, which cannot be read back.
    cache_config: AtomicU32,
    entries: Mutex<SmallVec<[Replacement; 1]>>,
}

/// What is launched in place of a kernel, or tells why nothing can be.
struct Replacement {
    /// [`Context::id`].
    context: u64,
    /// The id of the one stream that may use it, once it is taken. Streams would overwrite each other's
    /// `__constant__` variables, so a kernel that has those has a copy for each.
    stream: Option<StreamId>,
    entry: Arc<Entry>,
}

pub(super) fn is_wanted(options: &Options, sm: u32) -> bool {
    match options.machine_code {
        Wanted::Off => false,
        Wanted::Tested => Arch::of(sm) == Some(Arch::Hopper),
        Wanted::All => Arch::of(sm).is_some(),
    }
}

/// Whether kernels without PTX get checks on this process's GPUs, which must be of one kind for that.
pub fn checks_machine_code(options: &Options) -> bool {
    let first = cuda::sm(0);
    first.is_ok_and(|sm| is_wanted(options, sm))
        && cuda::devices().all(|device| cuda::sm(device) == first)
}

impl MachineCode {
    /// None if the user or the GPU rules checks out, or there is no code to add them to.
    pub(super) fn keep(modules: &Modules, request: &Request<'_>) -> Option<Self> {
        let is_wanted = is_wanted(&modules.process.options, request.sm);
        Some(Self {
            image: is_wanted.then(|| container::extract(request.image, request.sm).ok())??,
            jit_options: request.jit_options.clone(),
            sm: request.sm,
            source: OnceLock::new(),
            extended: None,
            kernels: Mutex::default(),
        })
    }

    pub(super) fn kernel(&self, name: &str) -> Arc<MachineKernel> {
        self.kernels.lock().entry(name.into()).or_default().clone()
    }

    fn source(&self) -> Result<&Source, String> {
        let source = self.source.get_or_init(|| self.unpack());
        source.as_ref().map_err(String::clone)
    }

    fn unpack(&self) -> Result<Source, String> {
        let text = |error: container::Error| error.to_string();
        let code = container::choose(&self.image, self.sm).map_err(text)?;
        let cubin = match code.kind {
            Kind::Cubin => code.bytes.into_owned(),
            _ => {
                let ptx = build::select(&self.image, self.sm, &self.jit_options).map_err(text)?;
                compiler::compile(&ptx.ptx, ptx.target, &ptx.options, self.sm)?
            }
        };
        let parsed = Cubin::parse(&cubin).map_err(text)?;
        let kernels: Vec<_> = parsed
            .kernels()
            .map_err(text)?
            .into_iter()
            .map(|kernel| kernel.name)
            .collect();
        if let Some(library) = kernels.iter().find_map(|kernel| closed_kernel(kernel)) {
            return Err(closed_reason(library));
        }
        let (sm, variables) = (parsed.target().sm, parsed.variables().map_err(text)?);
        Ok(Source {
            hash: blake3::hash(&cubin),
            cubin,
            sm,
            kernels,
            frees_seen: OnceLock::new(),
            variables,
        })
    }

    /// The names of its variables, once a kernel has been looked at.
    pub(super) fn variables(&self) -> &[String] {
        self.source
            .get()
            .and_then(|source| source.as_ref().ok())
            .map_or(&[], |source| &source.variables)
    }

    /// Unloads the copies.
    pub(super) fn unload(&self) {
        for kernel in std::mem::take(&mut *self.kernels.lock()).values() {
            for Replacement { entry, .. } in std::mem::take(&mut *kernel.entries.lock()) {
                entry.copy.iter().for_each(CheckedCopy::unload);
            }
        }
    }

    /// Forgets the copies that died with `context`.
    pub(super) fn context_ended(&self, context: &Context) {
        for kernel in self.kernels.lock().values() {
            kernel
                .entries
                .lock()
                .retain(|one| one.context != context.id);
        }
    }
}

impl MachineKernel {
    /// Whether it has been looked at in `context`.
    pub(super) fn is_in(&self, context: &Context) -> bool {
        self.entries
            .lock()
            .iter()
            .any(|one| one.context == context.id)
    }

    /// Notes that the program has changed a setting, which the copies take over at their next launch.
    pub(super) fn changed(&self, cache_config: Option<u32>) {
        cache_config.inspect(|&config| self.cache_config.store(config, Ordering::Relaxed));
        self.changes.fetch_add(1, Ordering::Release);
    }

    /// What stands in for `original`, whose handle is `function`, in `context`, and perhaps in a stream.
    #[inline]
    pub(super) fn entry(
        &self,
        modules: &Modules,
        context: &Context,
        stream: Option<Stream>,
        original: &Entry,
        function: Function,
    ) -> Arc<Entry> {
        let mut entries = self.entries.lock();
        let make = |entries: &mut SmallVec<[Replacement; 1]>| {
            let Some(entry) = copy::make(modules, context, original, function) else {
                modules.not_admitted();
                return None;
            };
            entries.push(Replacement {
                context: context.id,
                stream: None,
                entry,
            });
            Some(entries.len() - 1)
        };
        let known = entries.iter().position(|one| one.context == context.id);
        let Some(mut index) = known.or_else(|| make(&mut entries)) else {
            return Entry::of_copy(
                copy::unchecked(modules, original, NOT_COPIED),
                context.handle,
                None,
            );
        };
        let copy = entries[index].entry.copy.as_ref();
        if let Some((stream, copy)) = stream.zip(copy.filter(|copy| copy.has_constants())) {
            let (id, unchecked) = (cuda::stream_id(stream).ok(), copy.unchecked);
            let known = entries.iter().position(|one| {
                one.context == context.id && one.stream.is_none_or(|own| Some(own) == id)
            });
            let further = || (entries.len() < MAX_COPIES).then(|| make(&mut entries))?;
            let Some(own) = known.or_else(further) else {
                return Entry::of_copy(unchecked, context.handle, None);
            };
            index = own;
            entries[index].stream = id;
        }
        let entry = entries[index].entry.clone();
        entry.copy.iter().for_each(|copy| copy.follow(self));
        entry
    }
}
