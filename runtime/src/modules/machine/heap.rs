//! The functions through which machine code reaches the device heap.

use gpusafe_container::{CompileOptions, Cubin, Scope, Target};
use gpusafe_ptx::device::heap_module;
use gpusafe_sass::{self as sass, HeapFunctions};

use super::copy::{attribute_of, function_in, rewrite, variable_in};
use crate::contexts::Context;
use crate::cuda::driver::{cuMemcpyDtoHAsync_v2, cuModuleLoadData};
use crate::cuda::{self, function_attribute as attribute, get};
use crate::modules::compiler;
use crate::modules::instance::renew_heap;
use crate::modules::{Modules, Stake};

/// Whether every `free` in a module is replaced wherever its kernel is launched. CUDA's own would not
/// know a block of gpusafe's heap.
pub fn replaces_every_free(modules: &Modules, cubin: &[u8], sm: u32, kernels: &[String]) -> bool {
    kernels.iter().all(|name| {
        let options = sass::Options::default();
        let plan = rewrite(cubin, sm, name, &options, &mut sass::Offline)
            .and_then(Result::ok)
            .map(|rewritten| rewritten.plan);
        plan.is_some_and(|plan| {
            !plan.uses_heap
                || plan.constants.is_none() && modules.process.options.checks_kernel(name)
        })
    })
}

/// Those of `context`, which is current. The first call that can loads them, and gives it a heap.
pub fn functions(modules: &Modules, context: &Context) -> Option<HeapFunctions> {
    let make = || {
        let functions = load(modules, context).map_err(|why| {
            modules.process.note(format!(
                "in-kernel malloc is not checked in machine code: {why}"
            ))
        });
        let mut heap = context.heap.lock();
        if functions.is_ok() && heap.is_none() {
            renew_heap(modules, context, &mut heap);
        }
        functions.ok()
    };
    let known = &context.heap_functions;
    let load = || modules.admit(context, Stake::Checks, || *known.get_or_init(make));
    known.get().copied().or_else(load)?
}

fn load(modules: &Modules, context: &Context) -> Result<HeapFunctions, Box<dyn std::error::Error>> {
    let (sm, (major, minor)) = (cuda::sm(context.gpu.ordinal)?, compiler::newest_ptx());
    let ptx = heap_module::ptx(modules.shared.address(), sm, (major.into(), minor.into()));
    let options = CompileOptions::parse("--compile-only");
    let cubin = compiler::link(&[compiler::compile(
        &ptx,
        Target {
            sm,
            scope: Scope::Portable,
        },
        &options,
        sm,
    )?])?;
    if Cubin::parse(&cubin)?.has_constant_data() {
        return Err("the compiler gave its functions constants of their own".into());
    }
    // SAFETY: the code is a cubin. The module dies with the context.
    let module = get(|module| unsafe { cuModuleLoadData(module, cubin.as_ptr().cast()) })?;
    let (caller, table) = (
        function_in(module, heap_module::CALLER)?,
        variable_in(module, heap_module::ENTRIES)?,
    );
    let mut entries = [0_u64; 2];
    // SAFETY: the table has this size, and `entries` outlives the wait for the stream.
    context.aside(|stream| unsafe {
        cuMemcpyDtoHAsync_v2(
            entries.as_mut_ptr().cast(),
            table,
            size_of_val(&entries),
            stream,
        )
    })?;
    Ok(HeapFunctions {
        malloc: entries[0],
        free: entries[1],
        registers: attribute_of(caller, attribute::REGISTERS)?.try_into()?,
        stack: attribute_of(caller, attribute::LOCAL_BYTES)?,
    })
}
