//! Module and library loads. CUDA is given the checked code, or if that fails, the program's own.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::Arc;

use gpusafe_ptx::container::{self, Extent, Format, Wrapper};
use parking_lot::Mutex;

use super::Loaded;
use super::build::{self, Built, Request};
use crate::cuda::driver::{cuLibraryLoadData, cuModuleLoadData};
use crate::cuda::{self, Image, Pointers, Status};
use crate::findings;
use crate::interpose::{Call, Out, hooks, read, slice};
use crate::objects::Source;
use crate::process::Runtime;

/// The image at `start`, whose length CUDA's calls do not give.
///
/// # Safety
/// `start` is an image as CUDA takes it, and stays valid for `'a`.
unsafe fn measure<'a>(start: *const u8) -> Result<&'a [u8], container::Error> {
    let mut known = 0;
    loop {
        // SAFETY: an image is as long as its own headers say.
        unsafe {
            match container::extent(slice(start, known))? {
                Extent::AtLeast(length) => known = length,
                Extent::Total(length) => return Ok(slice(start, length)),
                Extent::UntilNul => return Ok(CStr::from_ptr(start.cast()).to_bytes()),
            }
        }
    }
}

/// The image at `start`, out of its wrapper, and the units that it was linked from.
///
/// # Safety
/// As for [`measure`].
unsafe fn unwrap<'a>(start: *const u8) -> Result<(&'a [u8], Vec<&'a [u8]>), container::Error> {
    // SAFETY: a wrapper points at a fatbin, and perhaps at a null-terminated list of more.
    unsafe {
        let image = measure(start)?;
        if container::sniff(image) != Format::Wrapper {
            return Ok((image, Vec::new()));
        }
        let wrapper = Wrapper::parse(image)?;
        let list = wrapper.units.unwrap_or(0) as *const *const u8;
        let units =
            (0..).map_while(|index| read(list.wrapping_add(index)).filter(|unit| !unit.is_null()));
        Ok((
            measure(wrapper.fatbin as *const u8)?,
            units.map(|unit| measure(unit)).collect::<Result<_, _>>()?,
        ))
    }
}

/// The program's `CUjit_option`s.
#[derive(Clone, Copy)]
struct Jit {
    options: *const u32,
    values: Pointers,
    count: u32,
}

impl Jit {
    const NONE: Self = Self {
        options: std::ptr::null(),
        values: null_mut(),
        count: 0,
    };

    /// The options as ptxas spells them, or why the module cannot be built with them.
    fn command_line(self) -> Result<String, String> {
        // SAFETY: pointer arguments of the load.
        let (options, values) = unsafe {
            (
                slice(self.options, self.count as usize),
                slice(self.values, self.count as usize),
            )
        };
        let word = |(&option, &value): (&u32, &*mut c_void)| {
            Ok(match (option, value as usize & 0xffff_ffff) {
                (0, registers @ 1..) => format!("-maxrregcount={registers} "),
                (7, level) => format!("-O{level} "),
                (11, 1..) => "-g ".into(),
                (13, 1..) => "-lineinfo ".into(),
                (14, 1) => "-dlcm=cg ".into(),
                (14, 2) => "-dlcm=ca ".into(),
                // Logs, timing, the choice of target, and switches that are off.
                (0 | 2..=6 | 8..=16, _) => String::new(),
                _ => {
                    return Err(format!(
                        "it was loaded with JIT option {option}, which gpusafe cannot keep"
                    ));
                }
            })
        };
        options.iter().zip(values).map(word).collect()
    }
}

/// The kind of GPU that the code is for. A library serves all contexts.
fn target(runtime: &Runtime, is_library: bool) -> Result<u32, String> {
    let devices: Vec<i32> = if is_library {
        cuda::devices().collect()
    } else {
        runtime
            .context()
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

fn checked_form(
    runtime: &Runtime,
    code: Code,
    jit: Jit,
    is_library: bool,
) -> Result<Built, String> {
    if !runtime.checks_kernels() {
        return Err("guard mode".into());
    }
    let file;
    let (image, units) = match code {
        // SAFETY: a pointer argument of the load.
        Code::Memory(start) if !start.is_null() => {
            unsafe { unwrap(start.cast()) }.map_err(|error| error.to_string())?
        }
        Code::File(path) if !path.is_null() => {
            // SAFETY: a pointer argument of the load.
            let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
            file = std::fs::read(path).map_err(|error| error.to_string())?;
            (&file[..], Vec::new())
        }
        _ => return Err("no image".into()),
    };
    build::build(
        runtime,
        &Request {
            image,
            units,
            jit_options: jit.command_line()?,
            sm: target(runtime, is_library)?,
        },
    )
}

/// Loads `code` by `load_cubin` if it can be checked, and else as the program asked.
fn load<F: Copy>(
    runtime: &Runtime,
    call: &Call<'_, F>,
    out: Out<Image>,
    code: Code,
    jit: Jit,
    load_cubin: impl FnOnce(*const c_void) -> Status,
) -> Status {
    let is_library = call.name().starts_with("cuLibrary");
    let built = checked_form(runtime, code, jit, is_library).and_then(|built| {
        let loaded = load_cubin(built.cubin.as_ptr().cast()).result();
        loaded
            .map(|()| built)
            .map_err(|status| format!("the checked code did not load: {status}"))
    });
    let (units, cubin) = match built {
        Ok(Built { plans, cubin }) => (
            Ok(plans
                .into_iter()
                .map(|plan| runtime.modules.intern_unit(plan))
                .collect()),
            cubin,
        ),
        Err(why) => {
            tracing::debug!("a module runs unchanged: {why}");
            if let Err(status) = call.forward().result() {
                return status;
            }
            (Err(why.into()), Vec::new())
        }
    };
    if let Some(image) = out.get() {
        let loaded = Loaded {
            units,
            image,
            is_library,
            _cubin: cubin,
            residences: Mutex::default(),
        };
        runtime
            .modules
            .images
            .write()
            .insert(image, Arc::new(loaded));
    }
    Status::SUCCESS
}

fn unload(runtime: &Runtime, image: Image, unload: impl FnOnce() -> Status) -> Status {
    let Some(loaded) = runtime
        .modules
        .images
        .read()
        .get(&image)
        .filter(|loaded| loaded.image == image)
        .cloned()
    else {
        return unload();
    };
    if !runtime.is_exiting() {
        for context in runtime.contexts.all() {
            findings::count_repeats(runtime, &context, |other| std::ptr::eq(other, &*loaded));
        }
    }
    // Forgotten first, since another thread may be given the same handles right after.
    runtime
        .modules
        .images
        .write()
        .retain(|_, other| !Arc::ptr_eq(other, &loaded));
    runtime
        .modules
        .entries
        .write()
        .retain(|_, entry| !entry.belongs_to(&loaded));
    let variables: Vec<u64> = loaded
        .residences
        .lock()
        .drain(..)
        .flat_map(|residence| residence.variables)
        .collect();
    let mut objects = runtime.objects.write();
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
    fn cuModuleLoadData | cuModuleLoadFatBinary(out: Out<Image>, image: *const c_void) = |runtime, call| {
        // SAFETY: the program's own call, for another image.
        load(runtime, call, out, Code::Memory(image), Jit::NONE, |cubin| unsafe { cuModuleLoadData(out.as_ptr(), cubin) }.into())
    };
    fn cuModuleLoad(out: Out<Image>, path: *const c_char) = |runtime, call| {
        // SAFETY: the program's own call, for an image in memory.
        load(runtime, call, out, Code::File(path), Jit::NONE, |cubin| unsafe { cuModuleLoadData(out.as_ptr(), cubin) }.into())
    };
    fn cuModuleLoadDataEx(out: Out<Image>, image: *const c_void, count: u32, options: *mut u32, values: Pointers) = |runtime, call| {
        load(runtime, call, out, Code::Memory(image), Jit { options, values, count }, |cubin| {
            // SAFETY: the program's own call, for another image.
            call.with(|driver| unsafe { driver(out, cubin, count, options, values) })
        })
    };
    fn cuLibraryLoadData(
        out: Out<Image>, image: *const c_void, options: *mut u32, values: Pointers, count: u32,
        library_options: *mut u32, library_values: Pointers, library_count: u32
    ) = |runtime, call| load(runtime, call, out, Code::Memory(image), Jit { options, values, count }, |cubin| {
        // SAFETY: the program's own call, for another image.
        call.with(|driver| unsafe { driver(out, cubin, options, values, count, library_options, library_values, library_count) })
    });
    fn cuLibraryLoadFromFile(
        out: Out<Image>, path: *const c_char, options: *mut u32, values: Pointers, count: u32,
        library_options: *mut u32, library_values: Pointers, library_count: u32
    ) = |runtime, call| load(runtime, call, out, Code::File(path), Jit { options, values, count }, |cubin| {
        // SAFETY: the program's own call, for an image in memory.
        unsafe { cuLibraryLoadData(out.as_ptr(), cubin, options, values, count, library_options, library_values, library_count) }.into()
    });
    fn cuLibraryGetModule(out: Out<Image>, library: Image) = |runtime, call| call.then(|| {
        let mut images = runtime.modules.images.write();
        if let (Some(module), Some(loaded)) = (out.get(), images.get(&library).cloned()) {
            images.insert(module, loaded);
        }
    });
    fn cuModuleUnload | cuLibraryUnload(image: Image) = |runtime, call| unload(runtime, image, || call.forward());
}
