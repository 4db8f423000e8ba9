//! Module and library loads. CUDA is given the checked code, or if that fails, the program's own.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use gpusafe_container::{self as container, Kind};
use gpusafe_report::closed_reason;
use parking_lot::Mutex;

use super::build::{self, Built, Form, Request};
use super::closed::closed_code;
use super::image::{Jit, read_file, unwrap};
use super::key::Key;
use super::lazy::LazyModule;
use super::machine::MachineCode;
use super::{GUARD_MODE, Loaded, ahead, frees, not_loaded};
use super::{MODULES, Modules};
use crate::cuda::driver::{cuLibraryLoadData, cuModuleLoadData};
use crate::cuda::{self, Image, Pointers, Status};
use crate::interpose::{Call, Out, hooks};
use gpusafe_memory::objects::Source;

/// The kind of GPU that the code is for. A library serves all contexts.
fn target(modules: &Modules, is_library: bool) -> Result<u32, String> {
    let devices: Vec<i32> = if is_library {
        cuda::devices().collect()
    } else {
        modules
            .contexts
            .current()
            .iter()
            .map(|context| context.gpu.ordinal)
            .collect()
    };
    let mut kinds = devices.into_iter().map(cuda::sm);
    match kinds.next() {
        Some(Ok(sm)) if kinds.all(|other| other == Ok(sm)) => Ok(sm),
        _ => {
            Err("the GPUs differ in kind; choose some of one kind with CUDA_VISIBLE_DEVICES".into())
        }
    }
}

/// Where the code comes from: memory, or a file by name.
#[derive(Clone, Copy)]
enum Code {
    Memory(*const c_void),
    File(*const c_char),
}

/// What to give CUDA, and what checks its kernels later.
struct Choice {
    /// Checked code, or why CUDA gets the program's own image.
    whole: Result<Built, String>,
    lazy: Option<LazyModule>,
    machine: Option<MachineCode>,
}

impl Choice {
    fn without_ptx(why: String, machine: Option<MachineCode>) -> Self {
        tracing::debug!("a module's PTX is not checked: {why}");
        Self {
            whole: Err(why),
            lazy: None,
            machine,
        }
    }
}

fn checked_form(
    modules: &Modules,
    code: Code,
    jit: Jit,
    is_library: bool,
) -> Result<Choice, String> {
    if !modules.process.checks_kernels() {
        return Err(GUARD_MODE.into());
    }
    let start = match code {
        Code::Memory(start) => start,
        Code::File(_) => std::ptr::null(),
    };
    if let Some(library) = closed_code(start) {
        return Err(closed_reason(library));
    }
    if super::tuning::is_tuning() {
        return Err("XLA ran it only to time it".into());
    }
    if let Some(Err(status)) = cuda::current_context().map(|context| modules.contexts.get(context))
    {
        return Err(format!(
            "the bounds tables cannot be mapped for the GPU: {status}"
        ));
    }
    let file;
    let (image, units) = match code {
        Code::Memory(start) if !start.is_null() => {
            // SAFETY: a pointer argument of the load.
            unsafe { unwrap(start.cast()) }.map_err(|error| error.to_string())?
        }
        Code::Memory(_) => return Err("no image".into()),
        Code::File(path) => {
            // SAFETY: a pointer argument of the load.
            file = unsafe { read_file(path) }.map_err(|error| error.to_string())?;
            (&file[..], Vec::new())
        }
    };
    let jit_options = jit.command_line();
    let mut request = Request {
        image,
        units,
        jit_options: jit_options.clone().unwrap_or_default(),
        sm: target(modules, is_library)?,
    };
    let machine = MachineCode::keep(modules, &request);
    let linked_from = modules.handles.read().links.inputs_of(image);
    let is_linked = linked_from.is_some() || !request.units.is_empty();
    let without_ptx = |why, mut machine: Option<MachineCode>, sm| {
        if let Some(machine) = machine.as_mut().filter(|_| is_linked) {
            machine.extend(modules);
        }
        // Only nvcc's own registration passes a wrapper.
        let is_wrapped = !start.is_null() && image.as_ptr() != start.cast();
        frees::loading(modules, image, sm, is_wrapped);
        Choice::without_ptx(why, machine)
    };
    if let Err(why) = jit_options {
        // They make no difference to code that is compiled already.
        let is_compiled =
            container::choose(image, request.sm).is_ok_and(|code| code.kind == Kind::Cubin);
        return Ok(without_ptx(
            why,
            machine.filter(|_| is_compiled),
            request.sm,
        ));
    }
    if let Some(inputs) = &linked_from {
        request.units = inputs.units.iter().map(Vec::as_slice).collect();
        request.jit_options.clone_from(&inputs.options);
    }
    let key = Key::of(modules, &request);
    Ok(match build::build(modules, &request, key) {
        Ok(Form {
            whole,
            splits,
            unchecked,
        }) => Choice {
            lazy: Some(LazyModule::new(&request, key, splits, unchecked)),
            whole: whole.ok_or_else(|| "it is not in its module's PTX".into()),
            machine,
        },
        Err(why) => without_ptx(why, machine, request.sm),
    })
}

/// Loads `code` by `load_cubin` if it can be checked, and else as the program asked.
fn load<F: Copy>(
    modules: &Modules,
    call: &Call<'_, F>,
    out: Out<Image>,
    code: Code,
    jit: Jit,
    load_cubin: impl Fn(*const c_void) -> Status,
) -> Status {
    let is_library = call.name().starts_with("cuLibrary");
    let mut choice = checked_form(modules, code, jit, is_library)
        .unwrap_or_else(|why| Choice::without_ptx(why, None));
    if let Ok(built) = &choice.whole
        && let Err(status) = load_cubin(built.cubin.as_ptr().cast()).result()
    {
        choice = Choice::without_ptx(not_loaded(status), choice.machine);
    }
    let is_loaded = choice.whole.is_ok()
        || (choice.machine.as_mut()).is_some_and(|machine| machine.load_extended(&load_cubin));
    if !is_loaded && let Err(status) = call.forward().result() {
        return status;
    }
    if let Some(image) = out.get() {
        adopt(
            modules,
            image,
            is_library,
            choice.whole,
            choice.lazy,
            choice.machine,
        );
    }
    Status::SUCCESS
}

/// Remembers what CUDA has just loaded as `image`.
pub(super) fn adopt(
    modules: &Modules,
    image: Image,
    is_library: bool,
    built: Result<Built, String>,
    lazy: Option<LazyModule>,
    machine: Option<MachineCode>,
) -> Arc<Loaded> {
    let (units, cubin, frames) = match built {
        Ok(Built {
            plans,
            cubin,
            frames,
        }) => {
            let units = plans.into_iter().map(|plan| modules.catalog.add_unit(plan));
            (Ok(units.collect()), cubin, frames)
        }
        Err(why) => (Err(why.into()), Vec::new(), None),
    };
    let loaded = Arc::new(Loaded {
        units,
        frames,
        lazy,
        machine,
        image,
        is_library,
        home: super::entries::home(modules).filter(|_| !is_library),
        _cubin: cubin,
        instances: Mutex::default(),
    });
    modules.handles.write().images.insert(image, loaded.clone());
    ahead::module(modules, &loaded);
    loaded
}

pub fn unload(modules: &Modules, image: Image, unload: &dyn Fn() -> Status) -> Status {
    let Some(loaded) = modules
        .handles
        .read()
        .images
        .get(&image)
        .filter(|loaded| loaded.image == image)
        .cloned()
    else {
        return unload();
    };
    if !modules.process.is_exiting() {
        loaded.lazy.iter().for_each(|lazy| lazy.unload(modules));
        loaded.machine.iter().for_each(MachineCode::unload);
    }
    // Forgotten first, since another thread may be given the same handles right after.
    let mut handles = modules.handles.write();
    (handles.images).retain(|_, other| !Arc::ptr_eq(other, &loaded));
    (handles.entries).retain(|_, entry| !entry.belongs_to(&loaded));
    handles.eager.retain(|&(own, _)| own != image);
    drop(handles);
    let variables: Vec<u64> = loaded
        .instances
        .lock()
        .drain(..)
        .flat_map(|instance| instance.variables)
        .collect();
    let mut objects = modules.objects.write();
    for base in variables {
        if objects
            .at(base)
            .is_some_and(|object| matches!(object.source, Source::Variable(_)))
        {
            objects.forget(base);
        }
    }
    drop(objects);
    unload()
}

hooks! {
    for MODULES;
    fn cuModuleLoadData | cuModuleLoadFatBinary(out: Out<Image>, image: *const c_void) = |modules, call| {
        // SAFETY: the program's own call, for another image.
        load(modules, call, out, Code::Memory(image), Jit::NONE, |cubin| unsafe { cuModuleLoadData(out.as_ptr(), cubin) }.into())
    };
    fn cuModuleLoad(out: Out<Image>, path: *const c_char) = |modules, call| {
        // SAFETY: the program's own call, for an image in memory.
        load(modules, call, out, Code::File(path), Jit::NONE, |cubin| unsafe { cuModuleLoadData(out.as_ptr(), cubin) }.into())
    };
    fn cuModuleLoadDataEx(out: Out<Image>, image: *const c_void, count: u32, options: *mut u32, values: Pointers) = |modules, call| {
        load(modules, call, out, Code::Memory(image), Jit { options, values, count }, |cubin| {
            // SAFETY: the program's own call, for another image.
            call.with(|driver| unsafe { driver(out, cubin, count, options, values) })
        })
    };
    fn cuLibraryLoadData(
        out: Out<Image>, image: *const c_void, options: *mut u32, values: Pointers, count: u32,
        library_options: *mut u32, library_values: Pointers, library_count: u32
    ) = |modules, call| load(modules, call, out, Code::Memory(image), Jit { options, values, count }, |cubin| {
        // SAFETY: the program's own call, for another image.
        call.with(|driver| unsafe { driver(out, cubin, options, values, count, library_options, library_values, library_count) })
    });
    fn cuLibraryLoadFromFile(
        out: Out<Image>, path: *const c_char, options: *mut u32, values: Pointers, count: u32,
        library_options: *mut u32, library_values: Pointers, library_count: u32
    ) = |modules, call| load(modules, call, out, Code::File(path), Jit { options, values, count }, |cubin| {
        // SAFETY: the program's own call, for an image in memory.
        unsafe { cuLibraryLoadData(out.as_ptr(), cubin, options, values, count, library_options, library_values, library_count) }.into()
    });
    fn cuLibraryGetModule(out: Out<Image>, library: Image) = |modules, call| call.then(|| {
        let images = &mut modules.handles.write().images;
        if let (Some(module), Some(loaded)) = (out.get(), images.get(&library).cloned()) {
            images.insert(module, loaded);
        }
    });
}
