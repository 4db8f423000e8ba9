//! The checked copy of one kernel in one context.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use gpusafe_plan::{Launch, Resolved};
use gpusafe_sass::{self as sass, Environment, HeapFunctions, Rewritten};

use super::{MachineKernel, NOT_COPIED, Source, heap, known};
use crate::contexts::Context;
use crate::contexts::stack::{self, Frames};
use crate::cuda::driver::*;
use crate::cuda::{
    ContextHandle, Entered, Function, Image, Relaxed, Result, Status, Stream,
    function_attribute as attribute, get,
};
use crate::modules::Modules;
use crate::modules::{Entry, Kernel, Loaded, Stake, build, frees, gate, not_loaded, settings};

/// What only checks in machine code need to know of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Details {
    /// Zero if the launch does not say.
    pub cluster_blocks: u32,
    /// Its position in the history. For a graph's node, that of the first launch with these bounds.
    pub position: u64,
}

pub struct CheckedCopy {
    plan: &'static sass::Plan,
    context: ContextHandle,
    /// None if it is in the program's own.
    module: Option<Image>,
    pub function: Function,
    original: Function,
    /// What a launch counts as that could not go to the copy.
    pub unchecked: &'static Kernel,
    tables: u64,
    /// The addresses of the plan's variables.
    variables: Vec<u64>,
    /// Where the copy's `__constant__` variables are, and where the program's own.
    constants: Option<(u64, u64)>,
    static_shared: u32,
    /// The size of the cluster that the function asks for, or zero.
    cluster_blocks: AtomicU32,
    /// The [`MachineKernel::changes`] that it has followed.
    changes: AtomicU32,
}

struct Program<'a> {
    modules: &'a Modules,
    context: &'a Context,
    loaded: &'a Loaded,
    source: &'a Source,
}

impl sass::Program for Program<'_> {
    fn variable(&mut self, name: &str) -> Option<u64> {
        Some(self.loaded.variable(name).ok()?.0)
    }

    fn heap_functions(&mut self) -> Option<HeapFunctions> {
        // The search of the files has trusted a module's PTX, which may have failed since.
        let Source {
            cubin,
            sm,
            kernels,
            frees_seen,
            ..
        } = self.source;
        frees_seen.get_or_init(|| {
            if !heap::replaces_every_free(self.modules, cubin, *sm, kernels) {
                frees::leave_to_cuda(self.modules, kernels);
            }
        });
        let functions = heap::functions(self.modules, self.context);
        if functions.is_none() {
            frees::leave_to_cuda(self.modules, kernels);
        }
        functions
    }
}

/// What a launch of `original` counts as that has no checks in its machine code either, and `why`.
pub(super) fn unchecked(modules: &Modules, original: &Entry, why: &str) -> &'static Kernel {
    let Kernel { name, plan, .. } = original.kernel;
    let without_ptx = plan.as_ref().err().map_or("", |why| why);
    (modules.catalog).add_kernel(name, Err(format!("{why} ({without_ptx})").into()))
}

/// The entry of the checked copy of `original`, or else one that tells why there is none. None if the
/// copy cannot be loaded now.
#[cold]
pub(super) fn make(
    modules: &Modules,
    context: &Context,
    original: &Entry,
    function: Function,
) -> Option<Arc<Entry>> {
    let (_entered, _relaxed) = (Entered::new(context.handle), Relaxed::new());
    let code = (original.loaded.as_ref()).and_then(|loaded| loaded.machine.as_ref());
    let in_module = code.is_some_and(|code| code.holds_copy_of(&original.kernel.name));
    // Else each launch would rewrite it in vain.
    if !in_module && gate::is_stalled(context) {
        return None;
    }
    let (name, start) = (&original.kernel.name, Instant::now());
    let unchecked = |why: &str| unchecked(modules, original, why);
    let made = original
        .loaded
        .as_deref()
        .ok_or_else(String::new)
        .and_then(|loaded| {
            let source = code.ok_or_else(String::new)?.source()?;
            let mut program = Program {
                modules,
                context,
                loaded,
                source,
            };
            let options = options(modules, source, name, in_module);
            let rewritten = rewrite(&source.cubin, source.sm, name, &options, &mut program)
                .ok_or("gpusafe failed on its machine code; please report this")?
                .map_err(|refusal| refusal.to_string())?;
            loaded.set_up(modules, context);
            let Rewritten {
                cubin,
                plan,
                variables,
            } = rewritten;
            let (kernel, plan) = modules.catalog.add_machine_kernel(name, options.tag, plan);
            if plan.constants.is_some() && loaded.units.is_ok() {
                return Err("its __constant__ variables have moved".into());
            }
            let function = match original.context {
                Some(_) => Ok(function),
                None => get(|own| cuKernelGetFunction(own, function)),
            };
            let load = || {
                CheckedCopy::load(
                    &program,
                    (name, (!in_module).then_some(&cubin), plan),
                    function?,
                    variables,
                    unchecked(NOT_COPIED),
                )
            };
            let copy = match (plan.has_checks(), in_module) {
                (false, _) => return Ok(Some((kernel, None))),
                (true, true) => Some(load()),
                (true, false) => modules.admit(context, Stake::Checks, load),
            };
            let copy = copy.transpose().map_err(not_loaded)?;
            Ok(copy.map(|copy| (kernel, Some(copy))))
        });
    let (kernel, copy) = made.unwrap_or_else(|why: String| Some((unchecked(&why), None)))?;
    tracing::debug!(
        "looked at the machine code of {name} in {:?}: {:?}",
        start.elapsed(),
        kernel.plan.as_ref().map(|plan| plan.counts())
    );
    Some(Entry::of_copy(kernel, context.handle, copy))
}

pub(super) fn options(
    modules: &Modules,
    source: &Source,
    name: &str,
    in_module: bool,
) -> sass::Options {
    let (hash, options) = (
        blake3::keyed_hash(source.hash.as_bytes(), name.as_bytes()),
        &modules.process.options,
    );
    sass::Options {
        metadata_address: modules.shared.address(),
        tag: u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])),
        halts: build::halts(options),
        permissive: build::is_permissive(options),
        uninitialised: options.uninitialised && !known::reads_unwritten(name),
        tolerance: known::tolerance(name),
        in_module,
    }
}

/// [`sass::rewrite`], or none if that panics.
pub(super) fn rewrite(
    cubin: &[u8],
    sm: u32,
    name: &str,
    options: &sass::Options,
    program: &mut dyn sass::Program,
) -> Option<std::result::Result<Rewritten, sass::Refusal>> {
    catch_unwind(AssertUnwindSafe(|| {
        sass::rewrite(cubin, sm, name, options, program)
    }))
    .ok()
}

pub(super) fn function_in(module: Image, name: &str) -> Result<Function> {
    let name = CString::new(name).map_err(|_| Status::INVALID_VALUE)?;
    // SAFETY: the name is a C string.
    get(|function| unsafe { cuModuleGetFunction(function, module, name.as_ptr()) })
}

pub(super) fn variable_in(module: Image, name: &str) -> Result<u64> {
    let name = CString::new(name).map_err(|_| Status::INVALID_VALUE)?;
    // SAFETY: the name is a C string.
    get(|address| unsafe { cuModuleGetGlobal_v2(address, &mut 0, module, name.as_ptr()) })
}

pub(super) fn attribute_of(function: Function, attribute: u32) -> Result<u32> {
    get(|value| cuFuncGetAttribute(value, attribute, function)).map(i32::cast_unsigned)
}

impl CheckedCopy {
    /// Loads `cubin`, or without one finds the copy in the original's module.
    fn load(
        program: &Program<'_>,
        (name, cubin, plan): (&str, Option<&[u8]>, &'static sass::Plan),
        original: Function,
        variables: Vec<u64>,
        unchecked: &'static Kernel,
    ) -> Result<Self> {
        let Program {
            modules,
            context,
            loaded,
            ..
        } = program;
        if plan.unbounded_stack {
            stack::raise(context, Frames::Same);
        }
        let (module, name) = match cubin {
            // SAFETY: the code is a cubin.
            Some(cubin) => (
                get(|module| unsafe { cuModuleLoadData(module, cubin.as_ptr().cast()) })?,
                name.into(),
            ),
            None => (
                get(|module| cuFuncGetModule(module, original))?,
                gpusafe_plan::name_in_module(name, 0),
            ),
        };
        let own = cubin.map(|_| module);
        let constants = |constants: &sass::Constants| -> Result<_> {
            let places = (
                variable_in(module, &constants.variable)?,
                loaded.variable(&constants.variable)?.0,
            );
            Ok((places.0 - constants.offset, places.1 - constants.offset))
        };
        let copy = function_in(module, &name).and_then(|function| {
            Ok(Self {
                plan,
                context: context.handle,
                module: own,
                function,
                original,
                unchecked,
                tables: plan
                    .looks_up
                    .then(|| context.mirror().ok())
                    .flatten()
                    .unwrap_or(modules.shared.address()),
                variables,
                constants: plan.constants.as_ref().map(constants).transpose()?,
                static_shared: attribute_of(original, attribute::SHARED_BYTES)?,
                cluster_blocks: AtomicU32::new(0),
                changes: AtomicU32::new(u32::MAX),
            })
        });
        copy.inspect_err(|_| _ = own.map(cuModuleUnload))
    }

    /// Takes over the settings that the original has now.
    #[inline]
    pub(super) fn follow(&self, kernel: &MachineKernel) {
        let changes = kernel.changes.load(Ordering::Acquire);
        if self.changes.swap(changes, Ordering::Relaxed) == changes {
            return;
        }
        settings::copy(
            self.original,
            self.function,
            kernel.cache_config.load(Ordering::Relaxed),
        );
        let cluster = attribute::CLUSTER.map(|axis| attribute_of(self.original, axis).unwrap_or(0));
        self.cluster_blocks.store(
            cluster.into_iter().fold(1, u32::saturating_mul),
            Ordering::Relaxed,
        );
    }

    /// Puts its appended parameter for a launch into `extra`.
    #[inline]
    pub fn prepare(
        &self,
        context: &Context,
        launch: &Launch<'_>,
        details: Details,
        resolve: &mut dyn FnMut(u64) -> Resolved,
        extra: &mut Vec<u8>,
    ) {
        let environment = Environment {
            tables: self.tables,
            heap: context.heap_address.load(Ordering::Acquire),
            variables: &self.variables,
            static_shared: self.static_shared,
            cluster_blocks: self
                .cluster_blocks
                .load(Ordering::Relaxed)
                .max(details.cluster_blocks)
                .max(1),
            launch: details.position,
        };
        self.plan.prepare(launch, &environment, resolve, extra);
    }

    /// Whether each launch needs [`CheckedCopy::update_constants`] before it, which no graph does.
    pub fn has_constants(&self) -> bool {
        self.constants.is_some()
    }

    /// Gives it the program's `__constant__` variables, as they are when `stream` comes to this.
    #[inline]
    pub fn update_constants(&self, stream: Stream) -> Result<()> {
        let Some(((own, original), constants)) = self.constants.zip(self.plan.constants.as_ref())
        else {
            return Ok(());
        };
        // SAFETY: the two banks have this size.
        unsafe { cuMemcpyDtoDAsync_v2(own, original, constants.bytes, stream) }
    }

    pub(super) fn unload(&self) {
        let (_entered, _relaxed) = (Entered::new(self.context), Relaxed::new());
        let _ = self.module.map(cuModuleUnload);
    }
}
