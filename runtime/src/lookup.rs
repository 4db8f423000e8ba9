//! How a program comes by the hooks.
//!
//! It finds a driver function by linking to it, by `dlsym`, or by `cuGetProcAddress`. Each hook is
//! exported under the driver's name for the first. For the other two the driver answers, and its
//! answer is swapped only if it is the very function that a hook stands for. So every ABI variant
//! gets the hook written for it, and one that gpusafe does not know is left alone.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use crate::interpose::{Hook, Out, hooks};
use crate::loader::{system, system_dlsym};
use crate::{lifecycle, process};

fn all() -> impl Iterator<Item = &'static Hook> {
    let groups = [
        &[
            HOOKS,
            crate::contexts::HOOKS,
            crate::captures::HOOKS,
            lifecycle::HOOKS,
        ][..],
        crate::memory::HOOKS,
        crate::modules::HOOKS,
        crate::launch::HOOKS,
    ];
    groups
        .into_iter()
        .flatten()
        .copied()
        .flatten()
        .flat_map(|variants| variants.iter())
}

fn by_name(name: &CStr) -> Option<&'static Hook> {
    if !name.to_bytes().starts_with(b"cu") {
        return None;
    }
    all().find(|hook| hook.driver.name() == name)
}

/// glibc reads the return address to learn whose scope `RTLD_NEXT` and `RTLD_DEFAULT` mean, so
/// this must jump, not call, to whichever implementation [`route`] picks. That and `route` get the
/// return address as a third argument.
///
/// # Safety
/// As for glibc's `dlsym`.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "push rax",
        "call {route}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "mov rdx, [rsp]",
        "jmp rax",
        route = sym route,
    )
}

unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char, caller: u64) -> *const () {
    if name.is_null() {
        return system() as *const ();
    }
    // SAFETY: `dlsym` takes a C string.
    let name = unsafe { CStr::from_ptr(name) };
    crate::frameworks::arrays::looked_up(name);
    if crate::libraries::dlsym::answers(handle, name, caller) {
        return crate::libraries::dlsym::find as *const ();
    }
    // Whoever asks for the next definition is another interposer, and wants the driver.
    let hooked = handle != libc::RTLD_NEXT && by_name(name).is_some();
    if hooked {
        find_hooked as *const ()
    } else {
        system() as *const ()
    }
}

unsafe extern "C" fn find_hooked(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: `route` saw a C string.
    let hook = by_name(unsafe { CStr::from_ptr(name) });
    // Looked up first, so that `dlerror` tells of the program's own lookup.
    let driver = hook.and_then(|hook| hook.driver.address());
    // SAFETY: these are the program's arguments to `dlsym`.
    let found = unsafe { system_dlsym(handle, name) };
    match hook {
        Some(hook) if driver == Some(found as usize) && crate::process::wanted() => {
            hook.entry as *mut c_void
        }
        // Our export must not make a program believe that it has a driver.
        // SAFETY: as above.
        Some(hook) if driver.is_none() && std::ptr::addr_eq(found, hook.export) => unsafe {
            system_dlsym(libc::RTLD_NEXT, name)
        },
        _ => found,
    }
}

/// Swaps the driver's answer to `cuGetProcAddress` for the hook that stands for it.
fn substitute(function: Out<usize>) {
    let Some(found) = function
        .get()
        .filter(|&found| found != 0 && process::wanted())
    else {
        return;
    };
    static BY_ADDRESS: std::sync::OnceLock<rustc_hash::FxHashMap<usize, usize>> =
        std::sync::OnceLock::new();
    // Built outside the cell: `dlsym` takes the loader's lock, and a thread that holds that lock
    // may be on its way here from a library's constructor.
    if BY_ADDRESS.get().is_none() {
        let _ = BY_ADDRESS.set(
            all()
                .filter_map(|hook| Some((hook.driver.address()?, hook.entry as usize)))
                .collect(),
        );
    }
    if let Some(&entry) = BY_ADDRESS.get().and_then(|hooks| hooks.get(&found)) {
        function.set(entry);
    }
}

/// AddressSanitizer stops a program in which another library comes before it, lest that one hide
/// its `malloc`. This one does not. `ASAN_OPTIONS` and the program's own definition still win.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

hooks! {
    for ();
    fn cuInit(flags: u32) = |call| call.then(lifecycle::start);
    fn cuGetProcAddress(name: *const c_char, function: Out<usize>, version: i32, flags: u64) =
        |call| call.then(|| substitute(function));
    fn cuGetProcAddress_v2(name: *const c_char, function: Out<usize>, version: i32, flags: u64, why: *mut u32) =
        |call| call.then(|| substitute(function));
}
