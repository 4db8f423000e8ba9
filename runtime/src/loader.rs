//! glibc's own `dlsym`, which this library's export hides.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

pub fn system() -> Dlsym {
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
