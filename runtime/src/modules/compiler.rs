//! Compiles and links PTX with what the driver ships, so no toolkit is needed.
//!
//! The driver's compiler library takes ptxas's own options and needs no context. Where it does not
//! export that interface, the driver's linker compiles instead.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use gpusafe_container::{self as container, CompileOptions, Format, Target};

use crate::cuda::driver::*;
use crate::cuda::{self, Entered, LinkState, Relaxed, get};
use crate::interpose::slice;
use crate::loader::address_of;

type Handle = *mut c_void;

/// A pair of calls that gives a size and then that many bytes.
struct Output(
    unsafe extern "C" fn(Handle, &mut usize) -> c_int,
    unsafe extern "C" fn(Handle, *mut u8) -> c_int,
);

impl Output {
    fn read(&self, compiler: Handle) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: `compiler` is live, and the buffer has the size that it asks for and a NUL.
        unsafe {
            (self.0)(compiler, &mut size);
            let mut bytes = vec![0; size + 1];
            (self.1)(compiler, bytes.as_mut_ptr());
            bytes.truncate(size);
            bytes
        }
    }
}

/// The `nvPTXCompiler` interface.
struct Library {
    create: unsafe extern "C" fn(&mut Handle, usize, *const u8) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, *const *const c_char) -> c_int,
    destroy: unsafe extern "C" fn(&mut Handle) -> c_int,
    version: unsafe extern "C" fn(&mut u32, &mut u32) -> c_int,
    program: Output,
    errors: Output,
    info: Option<Output>,
}

impl Library {
    fn load() -> Option<Self> {
        /// # Safety
        /// `F` is the type of the function `name`.
        unsafe fn find<F>(library: Handle, name: &CStr) -> Option<F> {
            // SAFETY: the caller's promise; function pointers have the size of any other.
            unsafe { address_of(library, name).map(|address| std::mem::transmute_copy(&address)) }
        }
        // SAFETY: the driver loads this library itself to compile PTX, and the types above are
        // those of nvPTXCompiler.h.
        unsafe {
            let library = libc::dlopen(c"libnvidia-ptxjitcompiler.so.1".as_ptr(), libc::RTLD_LAZY);
            if library.is_null() {
                return None;
            }
            Some(Self {
                create: find(library, c"nvPTXCompilerCreate")?,
                compile: find(library, c"nvPTXCompilerCompile")?,
                destroy: find(library, c"nvPTXCompilerDestroy")?,
                version: find(library, c"nvPTXCompilerGetVersion")?,
                program: Output(
                    find(library, c"nvPTXCompilerGetCompiledProgramSize")?,
                    find(library, c"nvPTXCompilerGetCompiledProgram")?,
                ),
                errors: Output(
                    find(library, c"nvPTXCompilerGetErrorLogSize")?,
                    find(library, c"nvPTXCompilerGetErrorLog")?,
                ),
                info: find(library, c"nvPTXCompilerGetInfoLogSize")
                    .zip(find(library, c"nvPTXCompilerGetInfoLog"))
                    .map(|(size, log)| Output(size, log)),
            })
        }
    }

    fn get() -> Option<&'static Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        // Loaded outside the cell, so that no thread waits here while it holds the loader's lock.
        if LIBRARY.get().is_none() {
            let _ = LIBRARY.set(Self::load());
        }
        LIBRARY.get()?.as_ref()
    }

    fn compile(&self, ptx: &str, arguments: Vec<String>) -> Result<(Vec<u8>, String), String> {
        let text = CString::new(ptx).map_err(|error| error.to_string())?;
        let arguments: Vec<CString> = arguments
            .into_iter()
            .filter_map(|word| CString::new(word).ok())
            .collect();
        let pointers: Vec<_> = arguments.iter().map(|word| word.as_ptr()).collect();
        let count = c_int::try_from(pointers.len()).map_err(|error| error.to_string())?;
        let mut compiler = null_mut();
        // SAFETY: the text and the arguments outlive the compiler, which is destroyed once.
        unsafe {
            if (self.create)(&mut compiler, ptx.len(), text.as_ptr().cast()) != 0 {
                return Err("the compiler did not start".into());
            }
            let outcome = match (self.compile)(compiler, count, pointers.as_ptr()) {
                0 => {
                    let info = self
                        .info
                        .as_ref()
                        .map(|info| info.read(compiler))
                        .unwrap_or_default();
                    Ok((
                        self.program.read(compiler),
                        String::from_utf8_lossy(&info).into_owned(),
                    ))
                }
                code => Err(first_error(&self.errors.read(compiler), code)),
            };
            (self.destroy)(&mut compiler);
            outcome
        }
    }
}

/// The newest version of PTX that the compiler takes.
pub fn newest_ptx() -> (u16, u16) {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call only writes the two numbers.
    let status = Library::get().map(|library| unsafe { (library.version)(&mut major, &mut minor) });
    if status != Some(0) {
        let version = get(cuDriverGetVersion).map_or(0, i32::unsigned_abs);
        (major, minor) = (version / 1000, version % 1000 / 10);
    }
    let [major, minor] = [major, minor].map(|number| u16::try_from(number).unwrap_or(u16::MAX));
    // PTX 8.n came with CUDA 12.n, until CUDA 12.6 brought no new one.
    (
        major.saturating_sub(4),
        if major == 12 && minor >= 6 {
            minor - 1
        } else {
            minor
        },
    )
}

fn first_error(log: &[u8], otherwise: impl ToString) -> String {
    let log = String::from_utf8_lossy(log);
    tracing::debug!("compiler log: {}", log.trim_end_matches('\0'));
    let lines = || {
        log.split(['\n', '\0'])
            .map(str::trim)
            .filter(|line| !line.is_empty())
    };
    lines().find(|line| !line.contains("warning")).map_or_else(
        || otherwise.to_string(),
        |line| line.chars().take(200).collect(),
    )
}

/// Compiles PTX that was written for `target` for a device of `sm`. The result is a cubin, or for
/// relocatable code, an input for [`link`].
pub fn compile(
    ptx: &str,
    target: Target,
    options: &CompileOptions,
    sm: u32,
) -> Result<Vec<u8>, String> {
    compile_and_tell(ptx, target, options, sm, None).map(|(code, _)| code)
}

/// Like [`compile`]. Also gives what ptxas says of each function, or nothing where the linker compiles.
/// Of the kernels, it may leave out all but `entry`.
pub fn compile_and_tell(
    ptx: &str,
    target: Target,
    options: &CompileOptions,
    sm: u32,
    entry: Option<&str>,
) -> Result<(Vec<u8>, String), String> {
    if let Some(library) = Library::get() {
        let suffix = target.to_string();
        let suffix = suffix.trim_start_matches(|c: char| c.is_ascii_digit());
        let mut arguments = options.arguments();
        arguments.push(format!("--gpu-name=sm_{sm}{suffix}"));
        arguments.push("--verbose".into());
        arguments.extend(entry.map(|name| format!("--entry={name}")));
        return library.compile(ptx, arguments);
    }
    let packed = container::pack(ptx, options).map_err(|error| error.to_string())?;
    let code = if options.relocatable {
        packed
    } else {
        link(&[packed])?
    };
    Ok((code, String::new()))
}

/// A context for the linker, which needs one even if the program has none yet.
struct Borrowed(Option<Entered>);

impl Borrowed {
    fn new() -> cuda::Result<Self> {
        if cuda::current_context().is_some() {
            return Ok(Self(None));
        }
        Ok(Self(Some(Entered::new(get(|context| {
            cuDevicePrimaryCtxRetain(context, 0)
        })?)?)))
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if self.0.take().is_some() {
            let _ = cuDevicePrimaryCtxRelease_v2(0);
        }
    }
}

/// `CUjitInputType`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Cubin = 0,
    Ptx = 1,
    Fatbin = 2,
    HostObject = 3,
    HostArchive = 4,
}

impl Input {
    pub fn of(bytes: &[u8]) -> Self {
        match container::sniff(bytes) {
            Format::Elf if container::Cubin::parse(bytes).is_ok() => Self::Cubin,
            Format::Elf => Self::HostObject,
            Format::Ptx if bytes.starts_with(b"!<arch>") => Self::HostArchive,
            Format::Ptx => Self::Ptx,
            Format::Fatbin | Format::Wrapper => Self::Fatbin,
        }
    }
}

/// Links `inputs` into one cubin.
pub fn link(inputs: &[Vec<u8>]) -> Result<Vec<u8>, String> {
    const ERROR_LOG: u32 = 5;
    const ERROR_LOG_BYTES: u32 = 6;
    let mut log = vec![0_u8; 4096];
    let mut options = [ERROR_LOG, ERROR_LOG_BYTES];
    let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
    let (_context, _relaxed) = (
        Borrowed::new().map_err(|status| status.to_string())?,
        Relaxed::new(),
    );
    // SAFETY: the options and the log outlive the link state.
    let state = get(|state| unsafe {
        cuLinkCreate_v2(2, options.as_mut_ptr(), values.as_mut_ptr(), state)
    });
    let cubin = state.and_then(|state| {
        let cubin = add_and_complete(state, inputs);
        cuLinkDestroy(state).and(cubin)
    });
    cubin.map_err(|status| first_error(&log, status))
}

fn add_and_complete(state: LinkState, inputs: &[Vec<u8>]) -> cuda::Result<Vec<u8>> {
    for input in inputs {
        let kind = Input::of(input) as u32;
        // SAFETY: the input has this length, and there are no options.
        unsafe {
            cuLinkAddData_v2(
                state,
                kind,
                input.as_ptr(),
                input.len(),
                c"unit".as_ptr(),
                0,
                null_mut(),
                null_mut(),
            )
        }?;
    }
    let (mut cubin, mut size) = (std::ptr::null(), 0);
    cuLinkComplete(state, &mut cubin, &mut size)?;
    // SAFETY: the link state owns these bytes until it is destroyed.
    Ok(unsafe { slice(cubin, size) }.to_vec())
}
