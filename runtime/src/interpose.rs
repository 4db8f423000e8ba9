//! Hooks: the functions that stand for the driver's.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use crate::cuda::driver::Symbol;
use crate::cuda::{Status, Stream};
use crate::process::Part;
use crate::stop;

/// One interposed driver function.
pub struct Hook {
    pub driver: &'static Symbol,
    pub entry: *const (),
    /// What the dynamic linker binds the name to: normally this library's export.
    pub export: *const (),
}

// SAFETY: the pointers are addresses of functions.
unsafe impl Sync for Hook {}

/// The hooks that one `hooks!` block declares, grouped by body.
pub type Hooks = &'static [&'static [Hook]];

/// A driver call in progress.
pub struct Call<'a, F> {
    name: &'static str,
    driver: F,
    unchanged: &'a dyn Fn(F) -> Status,
    outcome: &'a Cell<Option<Status>>,
}

impl<F: Copy> Call<'_, F> {
    /// Passes the call to the driver as the program made it.
    pub fn forward(&self) -> Status {
        self.with(self.unchanged)
    }

    /// Passes the call to the driver with other arguments.
    pub fn with(&self, call: impl FnOnce(F) -> Status) -> Status {
        let status = call(self.driver);
        self.outcome.set(Some(status));
        status
    }

    /// Passes the call on, and runs `then` if it succeeded.
    pub fn then(&self, then: impl FnOnce()) -> Status {
        let status = self.forward();
        if status.is_ok() {
            then();
        }
        status
    }

    /// The function's name in the driver's documentation.
    pub fn name(&self) -> &'static str {
        self.name.split('_').next().unwrap_or(self.name)
    }

    /// `stream` as the plain entry points spell it.
    pub fn stream(&self, stream: Stream) -> Stream {
        let per_thread = self.name.ends_with("_ptsz") || self.name.ends_with("_ptds");
        if per_thread && stream.0 == 0 {
            Stream::PER_THREAD
        } else {
            stream
        }
    }
}

/// Runs a hook's body. If that panics, the driver still gets the call exactly once.
#[inline]
pub fn dispatch<F: Copy>(
    name: &'static str,
    driver: F,
    unchanged: &dyn Fn(F) -> Status,
    body: impl FnOnce(&Call<'_, F>) -> Status,
) -> Status {
    let outcome = Cell::new(None);
    let call = Call {
        name,
        driver,
        unchanged,
        outcome: &outcome,
    };
    catch_unwind(AssertUnwindSafe(|| body(&call)))
        .unwrap_or_else(|_| outcome.get().unwrap_or_else(|| call.forward()))
}

/// Hears of each hooked call that fails, before the program does.
pub static ON_FAILURE: OnceLock<fn(Status)> = OnceLock::new();

/// Runs `body` if gpusafe is at work in this process, and else just passes the call on.
#[inline]
pub fn when_active<F: Copy, T>(
    part: &'static Part<T>,
    call: &Call<'_, F>,
    body: impl FnOnce(&'static T) -> Status,
) -> Status {
    let Some(part) = part.get() else {
        return call.forward();
    };
    if stop::refuses(call.name) {
        return stop::outcome(call.name, Status::SUCCESS);
    }
    let status = body(part);
    if !status.is_ok() {
        ON_FAILURE.get().inspect(|explain| explain(status));
    }
    stop::outcome(call.name, status)
}

/// Declares hooks for one [`Part`], and a `HOOKS` table of them.
///
/// `fn a | b(args) = |part, call| body;` gives one body to ABI variants that share a signature.
/// With `|call|` alone, the body also runs before the runtime has started. A body may rely on its
/// pointer arguments being null or valid as the driver API documents.
macro_rules! hooks {
    (for $part:expr; $(fn $($name:ident)|+ ($($args:tt)*) = |$($binding:ident),+| $body:expr;)*) => {
        pub const HOOKS: $crate::interpose::Hooks =
            &[$($crate::interpose::hooks!(@variants [$($name)+] ($($args)*) ($part; $($binding),+) $body)),*];
    };
    (@variants [$($name:ident)+] $args:tt $bindings:tt $body:expr) => {
        &[$($crate::interpose::hooks!(@hook $name $args $bindings $body)),+]
    };
    (@hook $name:ident $args:tt ($part:expr; $own:ident, $call:ident) $body:expr) => {
        $crate::interpose::hooks!(@hook $name $args ($part; $call) $crate::interpose::when_active(&$part, $call, |$own| $body))
    };
    (@hook $name:ident ($($arg:ident: $ty:ty),* $(,)?) ($part:expr; $call:ident) $body:expr) => {{
        type DriverFunction = unsafe extern "C" fn($($ty),*) -> $crate::cuda::Status;
        static DRIVER: $crate::cuda::driver::Symbol =
            $crate::cuda::driver::Symbol::new(concat!(stringify!($name), "\0"));

        unsafe extern "C" fn hook_entry($($arg: $ty),*) -> $crate::cuda::Status {
            let Some(address) = DRIVER.address() else {
                return $crate::cuda::Status::NOT_FOUND;
            };
            // SAFETY: a hook has the signature of the driver's function of its name.
            let driver = unsafe { std::mem::transmute::<usize, DriverFunction>(address) };
            // SAFETY: these are the program's own arguments.
            let unchanged = |driver: DriverFunction| unsafe { driver($($arg),*) };
            $crate::interpose::dispatch(stringify!($name), driver, &unchanged, |$call| $body)
        }

        #[unsafe(export_name = stringify!($name))]
        unsafe extern "C" fn hook_export($($arg: $ty),*) -> $crate::cuda::Status {
            // SAFETY: the same contract.
            unsafe { hook_entry($($arg),*) }
        }

        $crate::interpose::Hook { driver: &DRIVER, entry: hook_entry as *const (), export: hook_export as *const () }
    }};
}
pub(crate) use hooks;

/// Reads what a pointer argument points to.
///
/// # Safety
/// `pointer` is null or valid for reads, as a hook's pointer arguments are.
pub unsafe fn read<T: Copy>(pointer: *const T) -> Option<T> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { pointer.read_unaligned() })
}

/// The array behind a pointer argument.
///
/// # Safety
/// `pointer` is null or valid for `count` reads during the call.
pub unsafe fn slice<'a, T>(pointer: *const T, count: usize) -> &'a [T] {
    if pointer.is_null() {
        &[]
    } else {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(pointer, count) }
    }
}

/// An out-parameter of a driver call. Only the program can make one, by calling a hook.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl Out<std::ffi::c_void> {
    /// The parameter as the type that the call's other arguments give it.
    pub fn cast<T>(self) -> Out<T> {
        Out(self.0.cast())
    }
}

impl<T: Copy> Out<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn as_ptr(self) -> *mut T {
        self.0
    }

    /// What the driver wrote, after a call that succeeded.
    pub fn get(self) -> Option<T> {
        // SAFETY: the program passed null or a valid pointer.
        unsafe { read(self.0) }
    }

    pub fn set(self, value: T) {
        if !self.is_null() {
            // SAFETY: the program passed a valid pointer.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}
