//! Python functions from numbers to a number. A call by `ctypes` would cost more than they do.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::null;
use std::sync::OnceLock;

use crate::loader::address_of;

pub type Object = *mut c_void;
pub type Function = unsafe extern "C" fn(Object, *const Object, isize) -> Object;

/// A `PyMethodDef`.
#[repr(C)]
pub struct Method(*const c_char, Function, c_int, *const c_char);

// SAFETY: its pointers lead to constants.
unsafe impl Sync for Method {}

impl Method {
    pub const fn new(name: &'static CStr, function: Function) -> Self {
        const FASTCALL: c_int = 0x80;
        Self(name.as_ptr(), function, FASTCALL, null())
    }

    /// Its address, for `PyCFunction_NewEx`. Zero if the interpreter lacks what [`call`] needs.
    pub fn address(&'static self) -> usize {
        let api = Api::find().map(|api| API.get_or_init(|| api));
        api.map_or(0, |_| std::ptr::from_ref(self) as usize)
    }
}

struct Api {
    number: unsafe extern "C" fn(Object) -> u64,
    object: unsafe extern "C" fn(u64) -> Object,
}

static API: OnceLock<Api> = OnceLock::new();

impl Api {
    #[allow(clippy::missing_transmute_annotations)]
    fn find() -> Option<Self> {
        // SAFETY: the default handle is always valid, and these are the signatures of Python.h.
        unsafe {
            let symbol = |name| address_of(libc::RTLD_DEFAULT, name);
            Some(Self {
                number: transmute(symbol(c"PyLong_AsUnsignedLongLongMask")?),
                object: transmute(symbol(c"PyLong_FromUnsignedLongLong")?),
            })
        }
    }
}

/// The body of a [`Function`]. A call with another number of arguments raises `SystemError`.
///
/// # Safety
/// The interpreter has given `arguments` and their `count`, and holds the GIL.
#[inline]
pub unsafe fn call<const N: usize>(
    arguments: *const Object,
    count: isize,
    body: impl FnOnce([u64; N]) -> u64,
) -> Object {
    let Some(api) = API.get().filter(|_| usize::try_from(count) == Ok(N)) else {
        return std::ptr::null_mut();
    };
    // SAFETY: the caller's promise.
    let numbers = std::array::from_fn(|index| unsafe { (api.number)(*arguments.add(index)) });
    let result = body(numbers);
    // SAFETY: likewise.
    unsafe { (api.object)(result) }
}
