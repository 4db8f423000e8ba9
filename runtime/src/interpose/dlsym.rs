//! The exported `dlsym`, through which cudart and the frameworks find the driver and the libraries.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

fn system() -> Dlsym {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    let mut address = ADDRESS.load(Ordering::Relaxed);
    if address == 0 {
        // SAFETY: both strings are C strings. Every x86-64 glibc has this version of `dlsym`.
        address =
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) }
                as usize;
        ADDRESS.store(address, Ordering::Relaxed);
    }
    // SAFETY: this is the address of glibc's `dlsym`.
    unsafe { std::mem::transmute::<usize, Dlsym>(address) }
}

/// glibc's `dlsym`, called from this library.
///
/// # Safety
/// As for `dlsym`.
pub unsafe fn system_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe { system()(handle, name) }
}

/// Looks `name` up for gpusafe's own use. The program does not find a failure in `dlerror`.
///
/// # Safety
/// `handle` is as `dlsym` takes it.
pub unsafe fn address_of(handle: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the caller's promise.
    let address = unsafe { system_dlsym(handle, name.as_ptr()) } as usize;
    if address == 0 {
        // SAFETY: no preconditions.
        unsafe { libc::dlerror() };
    }
    (address != 0).then_some(address)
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
    let hooked = handle != libc::RTLD_NEXT && super::by_name(name).is_some();
    if hooked {
        find_hooked as *const ()
    } else {
        system() as *const ()
    }
}

unsafe extern "C" fn find_hooked(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: `route` saw a C string.
    let hook = super::by_name(unsafe { CStr::from_ptr(name) });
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
