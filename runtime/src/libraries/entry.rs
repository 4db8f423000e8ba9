//! The machine code through which calls come in, and go on to the library.
//!
//! Every function in the table takes only integers and pointers. So one Rust function serves all:
//! a stub leaves the arguments where they are, and jumps to it with two more in floating-point
//! registers, namely which function was called and where the caller's stack is.

use std::arch::naked_asm;
use std::panic::catch_unwind;
use std::sync::OnceLock;

use super::arguments::{MAX_PARAMETERS, Words};
use super::binding::{self, Target};
use super::call;
use super::table::Function;

/// The arguments that are passed in registers.
const IN_REGISTERS: usize = 6;
/// Enough for every function of several copies of each library.
const THUNKS: usize = 1024;
const THUNK_BYTES: usize = 16;

/// What a function returns if its library is not loaded: `CUBLAS_STATUS_NOT_INITIALIZED`.
const NO_CUBLAS: i32 = 1;
/// Likewise: `ncclSystemError`.
const NO_NCCL: i32 = 2;

/// Exports a stub called `$name` for the static [`Function`] `$function`.
macro_rules! export {
    ($name:expr, $function:ident) => {
        #[unsafe(naked)]
        #[unsafe(export_name = $name)]
        unsafe extern "C" fn stub() {
            std::arch::naked_asm!(
                "lea rax, [rip + {function}]",
                "movq xmm0, rax",
                "movq xmm1, rsp",
                "jmp {exported}",
                function = sym $function,
                exported = sym $crate::libraries::entry::exported,
            )
        }
    };
}
pub(super) use export;

/// The return address and the arguments of a call of `function`.
///
/// # Safety
/// `stack` holds the bits of the stack pointer at that call, which is still in progress.
unsafe fn gather(function: &Function, registers: [u64; IN_REGISTERS], stack: f64) -> (u64, Words) {
    let on_stack = function.signature.len().saturating_sub(IN_REGISTERS);
    // SAFETY: the further arguments follow the return address.
    let stack = unsafe { std::slice::from_raw_parts(stack.to_bits() as *const u64, 1 + on_stack) };
    let mut words = [0; MAX_PARAMETERS];
    words[..IN_REGISTERS].copy_from_slice(&registers);
    words[IN_REGISTERS..][..on_stack].copy_from_slice(&stack[1..]);
    (stack[0], words)
}

/// Where the stubs of [`export`] lead.
///
/// # Safety
/// Only they may come here.
pub unsafe extern "C" fn exported(
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    function: f64,
    stack: f64,
) -> i32 {
    // SAFETY: the stub passes the address of a static.
    let function = unsafe { &*(function.to_bits() as *const Function) };
    // SAFETY: the stub passes its stack pointer.
    let (caller, words) = unsafe { gather(function, [a, b, c, d, e, f], stack) };
    match catch_unwind(|| binding::for_call(function, caller)) {
        // SAFETY: these are the program's arguments for that function.
        Ok(Some(target)) => unsafe { call::run(&target, &words) },
        _ if function.routine.is_nccl() => NO_NCCL,
        _ => NO_CUBLAS,
    }
}

/// What each thunk stands for.
static TARGETS: [OnceLock<Target>; THUNKS] = [const { OnceLock::new() }; THUNKS];

/// A row of thunks. Each passes an address inside itself.
#[unsafe(naked)]
unsafe extern "C" fn thunks() {
    naked_asm!(
        ".rept {count}",
        "3:",
        "lea rax, [rip]",
        // A jump of the long form, so that all thunks have one size.
        ".byte 0xe9",
        ".long 2f - . - 4",
        ".fill {bytes} - (. - 3b), 1, 0xcc",
        ".endr",
        "2:",
        "movq xmm0, rax",
        "movq xmm1, rsp",
        "jmp {bound}",
        count = const THUNKS,
        bytes = const THUNK_BYTES,
        bound = sym bound,
    )
}

/// Where the thunks lead.
unsafe extern "C" fn bound(
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    thunk: f64,
    stack: f64,
) -> i32 {
    let offset = thunk.to_bits() - thunks as *const () as u64;
    let index = usize::try_from(offset).unwrap_or(usize::MAX) / THUNK_BYTES;
    let Some(target) = TARGETS.get(index).and_then(OnceLock::get) else {
        return NO_CUBLAS;
    };
    // SAFETY: the thunk passes its stack pointer, and the program took it for this function.
    unsafe {
        call::run(
            target,
            &gather(target.function, [a, b, c, d, e, f], stack).1,
        )
    }
}

/// The address of a function that checks a call and passes it to `target`, while thunks last.
pub fn thunk_for(target: Target) -> Option<usize> {
    let index = TARGETS
        .iter()
        .position(|slot| *slot.get_or_init(|| target) == target)?;
    Some(thunks as *const () as usize + index * THUNK_BYTES)
}

/// Calls the function at `address`. It ignores the words beyond its own parameters.
///
/// # Safety
/// `words` start with arguments that it takes.
#[rustfmt::skip]
pub unsafe fn forward(address: usize, words: &Words) -> i32 {
    type W = u64;
    type Widest = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> i32;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w] = *words;
    // SAFETY: the caller's promise. In this ABI the caller removes the arguments from the stack.
    unsafe { std::mem::transmute::<usize, Widest>(address)(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w) }
}
