//! Gets `adapt.py` into a Python program before that has imported CuPy, Numba or JAX.
//!
//! All three import NumPy first. To load its core, the interpreter asks `dlsym` for a function,
//! and at that moment it holds the GIL and can run other code. JAX's plugin is met likewise.

mod builtins;
mod cupy;
mod xla;

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::transmute;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering};

use gpusafe_options::{Mode, Options};

use crate::loader::address_of;
use crate::process;

const NUMPY_ENTRY: &CStr = c"PyInit__multiarray_umath";
const PLUGIN_ENTRY: &CStr = c"GetPjrtApi";
const SCRIPT: &str = include_str!("adapt.py");

/// Called for each name that the program gives to `dlsym`.
#[inline]
pub fn looked_up(name: &CStr) {
    static SEEN: AtomicBool = AtomicBool::new(false);
    if name == NUMPY_ENTRY && process::wanted() && !SEEN.swap(true, Ordering::Relaxed) {
        let _ = catch_unwind(run_script);
    } else if name == PLUGIN_ENTRY && process::wanted() {
        let _ = catch_unwind(watch_plugin);
    }
}

/// The options, if they ask for arrays. Bad ones are reported when the runtime starts.
fn options() -> Option<Options> {
    Options::from_env().ok()?.filter(|options| options.arrays)
}

fn watch_plugin() -> Option<()> {
    static SEEN: AtomicBool = AtomicBool::new(false);
    let library = options().and(gpusafe_stacks::library(xla::LIBRARY))?;
    if !SEEN.swap(true, Ordering::Relaxed) && xla::watch(&library).is_none() {
        let cure = "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async gives them some";
        process::PROCESS.get()?.shortfall(format!(
            "the arrays in this version of JAX's pool have no bounds of their own; {cure}"
        ));
    }
    Some(())
}

/// A statement that runs the script and leaves no name behind. An older Python ignores it.
fn statement(options: &Options) -> Option<CString> {
    let exact = u8::from(options.mode == Mode::Full);
    let scope = format!("{{'__name__': 'gpusafe', 'EXACT': {exact}}}");
    let recent = "__import__('sys').version_info >= (3, 8)";
    CString::new(format!(
        "{recent} and exec(compile(r'''{SCRIPT}''', '<gpusafe>', 'exec'), {scope})"
    ))
    .ok()
}

fn run_script() -> Option<()> {
    let statement = statement(&options()?)?;
    // SAFETY: the default handle is always valid.
    let symbol = |name| unsafe { address_of(libc::RTLD_DEFAULT, name) };
    type HoldsGil = extern "C" fn() -> c_int;
    type Run = unsafe extern "C" fn(*const c_char) -> c_int;
    // SAFETY: both have the signatures of Python.h, and code runs only under the GIL.
    unsafe {
        let holds_gil = transmute::<usize, HoldsGil>(symbol(c"PyGILState_Check")?);
        let run = transmute::<usize, Run>(symbol(c"PyRun_SimpleString")?);
        (holds_gil() == 1 && run(statement.as_ptr()) == 0).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_fits_in_its_quotes() {
        assert!(!SCRIPT.contains("'''") && SCRIPT.ends_with('\n'));
        assert!(statement(&Options::default()).is_some());
    }

    #[test]
    fn the_script_passes_its_own_tests() {
        let tests = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/src/frameworks/arrays/tests.py"
        );
        let status = std::process::Command::new("python3").arg(tests).status();
        assert!(status.expect("python3 is needed").success());
    }
}
