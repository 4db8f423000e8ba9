//! The calls that hand out function and kernel handles, or change their settings. The program sees
//! only its own, and not the checked copies that a module may hold.

use std::ffi::{CString, c_char};
use std::sync::Arc;

use gpusafe_plan::is_name_in_module;

use super::entries::{enter, function_of_kernel, home};
use super::{Loaded, Plan, ahead};
use super::{MODULES, Modules};
use crate::cuda::driver::*;
use crate::cuda::{self, Function, Image, Result, Status, get};
use crate::interpose::{Call, Out, hooks};

/// How functions are found in a module, or kernels in a library.
#[derive(Clone, Copy)]
pub(super) enum Finder {
    Module,
    Library,
}

impl Finder {
    pub(super) fn of(loaded: &Loaded) -> Self {
        if loaded.is_library {
            Self::Library
        } else {
            Self::Module
        }
    }

    pub(super) fn find(self, image: Image, name: &str) -> Result<Function> {
        let name = CString::new(name).map_err(|_| Status::INVALID_VALUE)?;
        let find = match self {
            Self::Module => cuModuleGetFunction,
            Self::Library => cuLibraryGetKernel,
        };
        // SAFETY: the name is a C string.
        get(|function| unsafe { find(function, image, name.as_ptr()) })
    }

    /// Records what `function` stands for, which the program has found as `name` in `image`.
    pub(super) fn register(self, modules: &Modules, image: Image, name: &str, function: Function) {
        let Some(loaded) = modules.handles.read().images.get(&image).cloned() else {
            modules.handles.write().entries.remove(&function);
            return;
        };
        let checked_by = own_checks(modules, &loaded, name);
        let kernel = modules.catalog.add_kernel(name, checked_by);
        let context = match self {
            Self::Module => home(modules),
            Self::Library => None,
        };
        enter(modules, function, kernel, &loaded, context);
    }

    fn found<F: Copy>(
        self,
        modules: &Modules,
        call: &Call<'_, F>,
        out: Out<Function>,
        image: Image,
        name: *const c_char,
    ) -> Status {
        call.then(|| {
            // SAFETY: a pointer argument.
            if let (Some(function), Some(name)) = (out.get(), unsafe { cuda::string(name) }) {
                self.register(modules, image, &name, function);
                ahead::function(modules, function);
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
    pub(super) fn own(self, image: Image) -> Result<Vec<(String, Function)>> {
        let functions = self.list(image)?;
        let named = functions
            .into_iter()
            .map(|function| (cuda::kernel_name(function).unwrap_or_default(), function));
        Ok(named
            .filter(|(name, _)| !name.contains("__gpusafe_") && !is_name_in_module(name))
            .collect())
    }

    fn count<F: Copy>(self, call: &Call<'_, F>, out: Out<u32>, image: Image) -> Status {
        call.then(|| {
            if let Ok(Ok(count)) = self.own(image).map(|own| own.len().try_into()) {
                out.set(count);
            }
        })
    }

    fn enumerate<F: Copy>(
        self,
        modules: &Modules,
        call: &Call<'_, F>,
        out: *mut Function,
        room: u32,
        image: Image,
    ) -> Status {
        let Some(own) = self.own(image).ok().filter(|_| !out.is_null()) else {
            return call.forward();
        };
        for (index, (name, function)) in own.into_iter().take(room as usize).enumerate() {
            self.register(modules, image, &name, function);
            // SAFETY: the program's array has `room` elements.
            unsafe { out.add(index).write(function) };
        }
        Status::SUCCESS
    }
}

/// The tag and the plan of the code that the program's own handle for `name` leads to, or why that
/// has no checks.
fn own_checks(
    modules: &Modules,
    loaded: &Loaded,
    name: &str,
) -> std::result::Result<(u64, Plan), Arc<str>> {
    if let Some(lazy) = &loaded.lazy {
        if !modules.process.options.checks_kernel(name) {
            return Err("excluded by the options".into());
        }
        if lazy.kernel(name).is_some_and(|own| own.has_original()) {
            return Err("some launches could not go to its checked code".into());
        }
    }
    let mut units = loaded.units.as_ref().map_err(Arc::clone)?.iter();
    let found = units.find_map(|unit| Some((unit.plan.tag, unit.kernel(name)?)));
    let (tag, plan) = found.ok_or("it was linked in as machine code, without PTX")?;
    match &plan.unchecked_reason {
        Some(why) => Err(why.as_str().into()),
        None => Ok((tag, Plan::Ptx(plan))),
    }
}

/// The program may go on to look for other functions in the `module` of a library's `function`.
fn module_found(modules: &Modules, module: Option<Image>, function: Function) {
    let loaded = modules
        .known(function)
        .and_then(|entry| entry.loaded.clone());
    if let Some((module, loaded)) = module.zip(loaded) {
        modules.handles.write().images.insert(module, loaded);
    }
}

/// Notes a setting on `function`, for the code that stands in for it.
fn changed(modules: &Modules, function: Function, cache_config: Option<u32>) {
    let Some(entry) = modules.known(function) else {
        return;
    };
    (entry.machine.iter()).for_each(|machine| machine.changed(cache_config));
    (entry.lazy.iter()).for_each(|lazy| lazy.changed(cache_config));
}

hooks! {
    for MODULES;
    fn cuModuleGetFunction(out: Out<Function>, module: Image, name: *const c_char) =
        |modules, call| Finder::Module.found(modules, call, out, module, name);
    fn cuLibraryGetKernel(out: Out<Function>, library: Image, name: *const c_char) =
        |modules, call| Finder::Library.found(modules, call, out, library, name);
    fn cuModuleGetFunctionCount(out: Out<u32>, module: Image) = |_modules, call| Finder::Module.count(call, out, module);
    fn cuLibraryGetKernelCount(out: Out<u32>, library: Image) = |_modules, call| Finder::Library.count(call, out, library);
    fn cuModuleEnumerateFunctions(out: *mut Function, room: u32, module: Image) =
        |modules, call| Finder::Module.enumerate(modules, call, out, room, module);
    fn cuLibraryEnumerateKernels(out: *mut Function, room: u32, library: Image) =
        |modules, call| Finder::Library.enumerate(modules, call, out, room, library);
    fn cuKernelGetFunction(out: Out<Function>, kernel: Function) =
        |modules, call| call.then(|| {
            let function = out.get().unwrap_or_default();
            function_of_kernel(modules, function, kernel);
            ahead::function(modules, function);
        });
    fn cuFuncLoad(function: Function) = |modules, call| call.then(|| ahead::function(modules, function));
    fn cuFuncGetModule(out: Out<Image>, function: Function) =
        |modules, call| call.then(|| module_found(modules, out.get(), function));
    fn cuFuncSetAttribute(function: Function, attribute: u32, value: i32) =
        |modules, call| call.then(|| changed(modules, function, None));
    fn cuFuncSetCacheConfig(function: Function, config: u32) =
        |modules, call| call.then(|| changed(modules, function, Some(config)));
    fn cuKernelSetAttribute(attribute: u32, value: i32, kernel: Function, device: i32) =
        |modules, call| call.then(|| changed(modules, kernel, None));
    fn cuKernelSetCacheConfig(kernel: Function, config: u32, device: i32) =
        |modules, call| call.then(|| changed(modules, kernel, Some(config)));
}
