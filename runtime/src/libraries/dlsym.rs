//! What `dlsym` answers for the functions in the table: what it would without gpusafe, behind a
//! thunk that checks the operands. An export of gpusafe's never passes for a library.

use std::ffi::{CStr, c_char, c_void};
use std::panic::catch_unwind;

use gpusafe_stacks::library_at;

use super::binding::{self, Target};
use super::{entry, table};
use crate::loader::system_dlsym;
use crate::process;

/// Whether [`find`] is to answer this call of `dlsym`, which returns to `caller`.
pub fn answers(handle: *mut c_void, name: &CStr, caller: u64) -> bool {
    // Whoever asks for the next definition is another interposer, and glibc knows what follows it.
    // But what follows the executable is gpusafe's export, even if there is no library.
    let probes_in_vain = || {
        library_at(caller).is_some_and(|caller| caller.path.as_os_str().is_empty())
            && binding::global(name).is_none()
    };
    table::by_name(name).is_some() && (handle != libc::RTLD_NEXT || probes_in_vain())
}

/// # Safety
/// The first two arguments are as `dlsym` takes them.
pub unsafe extern "C" fn find(
    handle: *mut c_void,
    name: *const c_char,
    caller: u64,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let found = unsafe { system_dlsym(handle, name) };
    if found.is_null() {
        return found;
    }
    // SAFETY: likewise.
    let text = unsafe { CStr::from_ptr(name) };
    match catch_unwind(|| replace(found as usize, text, handle == libc::RTLD_DEFAULT, caller)) {
        Ok(Some(address)) => address as *mut c_void,
        // SAFETY: likewise. This lookup fails, and leaves its message for `dlerror`.
        Ok(None) => unsafe { system_dlsym(libc::RTLD_NEXT, name) },
        Err(_) => found,
    }
}

/// What to answer in place of `found`. The lookup may reach into the caller's `own_scope`.
fn replace(found: usize, name: &CStr, own_scope: bool, caller: u64) -> Option<usize> {
    let caller = library_at(caller);
    let local = || binding::local(caller.as_ref().filter(|_| own_scope)?, name);
    let address = if binding::is_ours(found) {
        binding::global(name).or_else(local)?
    } else {
        found
    };
    let thunk = || {
        let function = table::by_name(name).filter(|_| process::wanted())?;
        let target = Target::new(function, address, caller.as_ref());
        target.queries.and_then(|_| entry::thunk_for(target))
    };
    Some(thunk().unwrap_or(address))
}
