//! The calls that hand out function and kernel handles, or change their settings. The program sees
//! only its own; each may have hidden variants.

use std::ffi::{CString, c_char};
use std::sync::Arc;

use super::entries::{enter, function_of_kernel, home};
use super::{Loaded, Plan, ahead, not_loaded};
use crate::cuda::driver::*;
use crate::cuda::{self, Entered, Function, Image, Relaxed, Result, Status, get};
use crate::interpose::{Call, Out, hooks};
use crate::process::Runtime;

/// How functions are found in a module, or kernels in a library.
#[derive(Clone, Copy)]
pub(super) enum Finder {
    Module,
    Library,
}

impl Finder {
    fn find(self, image: Image, name: &str) -> Result<Function> {
        let name = CString::new(name).map_err(|_| Status::INVALID_VALUE)?;
        let find = match self {
            Self::Module => cuModuleGetFunction,
            Self::Library => cuLibraryGetKernel,
        };
        // SAFETY: the name is a C string.
        get(|function| unsafe { find(function, image, name.as_ptr()) })
    }

    /// The handle to give the program for `name`, which CUDA knows as `function`.
    pub(super) fn hand_out(
        self,
        runtime: &Runtime,
        image: Image,
        name: &str,
        function: Function,
    ) -> Function {
        let Some(loaded) = runtime.modules.images.read().get(&image).cloned() else {
            runtime.modules.entries.write().remove(&function);
            return function;
        };
        let refusal = match loaded
            .parts
            .as_ref()
            .map(|parts| self.in_part(runtime, parts.get(runtime, name)?, name))
        {
            Some(Ok(checked)) => return checked,
            Some(Err(why)) => Some(why),
            None => loaded.units.as_ref().err().cloned(),
        };
        self.register(runtime, (image, loaded), name, function, refusal);
        function
    }

    /// A handle of this finder's kind for `name` in `part`, its own library.
    fn in_part(
        self,
        runtime: &Runtime,
        part: Image,
        name: &str,
    ) -> std::result::Result<Function, Arc<str>> {
        let handle = Self::Library.find(part, name).and_then(|kernel| {
            Self::Library.hand_out(runtime, part, name, kernel);
            match self {
                Self::Library => Ok(kernel),
                Self::Module => get(|function| cuKernelGetFunction(function, kernel))
                    .inspect(|&function| function_of_kernel(runtime, function, kernel)),
            }
        });
        handle.map_err(|status| not_loaded(status).into())
    }

    fn register(
        self,
        runtime: &Runtime,
        (image, loaded): (Image, Arc<Loaded>),
        name: &str,
        function: Function,
        refusal: Option<Arc<str>>,
    ) {
        let checked_by = refusal
            .map_or(Ok(loaded.units.iter().flatten()), Err)
            .and_then(|mut units| {
                let found = units.find_map(|unit| Some((unit.plan.tag, unit.kernel(name)?)));
                let (tag, plan) = found.ok_or("it was linked in as machine code, without PTX")?;
                plan.unchecked_reason
                    .as_deref()
                    .map_or(Ok((tag, Plan::Ptx(plan))), |why| Err(why.into()))
            });
        let kernel = runtime.modules.intern_kernel(name, checked_by);
        let context = match self {
            Self::Module => home(runtime),
            Self::Library => None,
        };
        enter(runtime, function, kernel, &loaded, context, || {
            let Ok(Plan::Ptx(plan)) = kernel.plan else {
                return Ok(Vec::new());
            };
            plan.variants
                .iter()
                .map(|variant| self.find(image, &variant.name))
                .collect()
        });
    }

    fn found<F: Copy>(
        self,
        runtime: &Runtime,
        call: &Call<'_, F>,
        out: Out<Function>,
        image: Image,
        name: *const c_char,
    ) -> Status {
        call.then(|| {
            // SAFETY: a pointer argument.
            if let (Some(function), Some(name)) = (out.get(), unsafe { cuda::string(name) }) {
                let function = self.hand_out(runtime, image, &name, function);
                ahead::function(runtime, function);
                out.set(function);
            }
        })
    }

    fn list(self, image: Image) -> Result<Vec<Function>> {
        let is_module = matches!(self, Self::Module);
        let count = if is_module {
            cuModuleGetFunctionCount
        } else {
            cuLibraryGetKernelCount
        };
        let list = if is_module {
            cuModuleEnumerateFunctions
        } else {
            cuLibraryEnumerateKernels
        };
        let count = get(|total| count(total, image))?;
        let mut functions = vec![Function::default(); count as usize];
        // SAFETY: the array has `count` elements.
        unsafe { list(functions.as_mut_ptr(), count, image) }?;
        Ok(functions)
    }

    /// The program's own kernels among those that the driver lists, with their names.
    pub(super) fn own(self, runtime: &Runtime, image: Image) -> Result<Vec<(String, Function)>> {
        let functions = self.list(image)?;
        let loaded = runtime.modules.images.read().get(&image).cloned();
        let units = loaded
            .iter()
            .flat_map(|loaded| loaded.units.iter().flatten());
        let plans = units.flat_map(|unit| &unit.plan.kernels);
        let hidden: rustc_hash::FxHashSet<&str> = plans
            .flat_map(|plan| &plan.variants)
            .map(|variant| variant.name.as_str())
            .collect();
        let named = functions
            .into_iter()
            .map(|function| (cuda::kernel_name(function).unwrap_or_default(), function));
        Ok(named
            .filter(|(name, _)| !hidden.contains(name.as_str()) && !name.starts_with("__gpusafe_"))
            .collect())
    }

    fn count<F: Copy>(
        self,
        runtime: &Runtime,
        call: &Call<'_, F>,
        out: Out<u32>,
        image: Image,
    ) -> Status {
        call.then(|| {
            if let Ok(Ok(count)) = self.own(runtime, image).map(|own| own.len().try_into()) {
                out.set(count);
            }
        })
    }

    fn enumerate<F: Copy>(
        self,
        runtime: &Runtime,
        call: &Call<'_, F>,
        out: *mut Function,
        room: u32,
        image: Image,
    ) -> Status {
        let Some(own) = self.own(runtime, image).ok().filter(|_| !out.is_null()) else {
            return call.forward();
        };
        for (index, (name, function)) in own.into_iter().take(room as usize).enumerate() {
            let function = self.hand_out(runtime, image, &name, function);
            // SAFETY: the program's array has `room` elements.
            unsafe { out.add(index).write(function) };
        }
        Status::SUCCESS
    }
}

/// The load in which the program found `function`. The library of a part is gpusafe's own.
fn origin(runtime: &Runtime, function: Function) -> Option<Arc<Loaded>> {
    let own = runtime.modules.known(function)?.loaded.clone()?;
    let is_whole = |loaded: &Arc<Loaded>| {
        loaded
            .parts
            .as_ref()
            .is_some_and(|parts| parts.holds(own.image))
    };
    Some(
        runtime
            .modules
            .loaded()
            .into_iter()
            .find(is_whole)
            .unwrap_or(own),
    )
}

/// The module of `function`, in which the program may go on to look for others.
fn module_of(runtime: &Runtime, function: Function) -> Option<Image> {
    let loaded = origin(runtime, function)?;
    if !loaded.is_library {
        return Some(loaded.image);
    }
    let context = runtime.modules.known(function)?.context?;
    let (_entered, _relaxed) = (Entered::new(context).ok()?, Relaxed::new());
    let module = get(|module| cuLibraryGetModule(module, loaded.image)).ok()?;
    runtime.modules.images.write().insert(module, loaded);
    Some(module)
}

/// Makes a setting on `function`, and then on its variants.
fn mirror<F: Copy>(
    runtime: &Runtime,
    call: &Call<'_, F>,
    function: Function,
    cache_config: Option<u32>,
    set: impl Fn(F, Function) -> Status,
) -> Status {
    let status = call.forward();
    let Some(entry) = runtime.modules.known(function).filter(|_| status.is_ok()) else {
        return status;
    };
    entry
        .machine
        .iter()
        .for_each(|machine| machine.changed(cache_config));
    for &variant in &entry.variants {
        // A variant that refuses may fail to launch, and then the original runs.
        let _ = call.with(|driver| set(driver, variant));
    }
    status
}

hooks! {
    fn cuModuleGetFunction(out: Out<Function>, module: Image, name: *const c_char) =
        |runtime, call| Finder::Module.found(runtime, call, out, module, name);
    fn cuLibraryGetKernel(out: Out<Function>, library: Image, name: *const c_char) =
        |runtime, call| Finder::Library.found(runtime, call, out, library, name);
    fn cuModuleGetFunctionCount(out: Out<u32>, module: Image) = |runtime, call| Finder::Module.count(runtime, call, out, module);
    fn cuLibraryGetKernelCount(out: Out<u32>, library: Image) = |runtime, call| Finder::Library.count(runtime, call, out, library);
    fn cuModuleEnumerateFunctions(out: *mut Function, room: u32, module: Image) =
        |runtime, call| Finder::Module.enumerate(runtime, call, out, room, module);
    fn cuLibraryEnumerateKernels(out: *mut Function, room: u32, library: Image) =
        |runtime, call| Finder::Library.enumerate(runtime, call, out, room, library);
    fn cuKernelGetFunction(out: Out<Function>, kernel: Function) =
        |runtime, call| call.then(|| {
            let function = out.get().unwrap_or_default();
            function_of_kernel(runtime, function, kernel);
            ahead::function(runtime, function);
        });
    fn cuFuncLoad(function: Function) = |runtime, call| call.then(|| ahead::function(runtime, function));
    fn cuFuncGetModule(out: Out<Image>, function: Function) = |runtime, call| call.then(|| {
        if let Some(module) = module_of(runtime, function) {
            out.set(module);
        }
    });
    fn cuKernelGetLibrary(out: Out<Image>, kernel: Function) = |runtime, call| call.then(|| {
        if let Some(loaded) = origin(runtime, kernel) {
            out.set(loaded.image);
        }
    });
    fn cuFuncSetAttribute(function: Function, attribute: u32, value: i32) =
        // SAFETY: the program's own call, for another function.
        |runtime, call| mirror(runtime, call, function, None, |driver, variant| unsafe { driver(variant, attribute, value) });
    fn cuFuncSetCacheConfig(function: Function, config: u32) =
        // SAFETY: the program's own call, for another function.
        |runtime, call| mirror(runtime, call, function, Some(config), |driver, variant| unsafe { driver(variant, config) });
    fn cuFuncSetSharedMemConfig(function: Function, config: u32) =
        // SAFETY: the program's own call, for another function.
        |runtime, call| mirror(runtime, call, function, None, |driver, variant| unsafe { driver(variant, config) });
    fn cuKernelSetAttribute(attribute: u32, value: i32, kernel: Function, device: i32) =
        // SAFETY: the program's own call, for another kernel.
        |runtime, call| mirror(runtime, call, kernel, None, |driver, variant| unsafe { driver(attribute, value, variant, device) });
    fn cuKernelSetCacheConfig(kernel: Function, config: u32, device: i32) =
        // SAFETY: the program's own call, for another kernel.
        |runtime, call| mirror(runtime, call, kernel, Some(config), |driver, variant| unsafe { driver(variant, config, device) });
}
