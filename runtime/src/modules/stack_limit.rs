//! Checked frames are larger, so where a kernel's stack depth is not known in advance (recursion,
//! indirect calls, `alloca`), the real limit is higher than the one that the program sets and reads.

use crate::contexts::Context;
use crate::cuda::driver::{cuCtxGetLimit, cuCtxSetLimit};
use crate::cuda::{get, limit};
use crate::interpose::{Out, hooks};

/// For the functions that checks call.
const LIBRARY_BYTES: u64 = 512;

/// Frames about double. The factor is less if memory does not allow more.
fn set_above(own: u64) {
    let _ = [3, 2, 1].iter().find(|&&factor| {
        cuCtxSetLimit(
            limit::STACK_SIZE,
            own.saturating_mul(factor) + LIBRARY_BYTES,
        )
        .is_ok()
    });
}

/// Raises the limit of `context`, which is current.
pub fn raise(context: &Context) {
    let mut known = context.stack_limit.lock();
    if known.is_none() {
        *known = get(|value| cuCtxGetLimit(value, limit::STACK_SIZE))
            .ok()
            .inspect(|&own| set_above(own));
    }
}

hooks! {
    fn cuCtxSetLimit(which: u32, value: u64) = |runtime, call| call.then(|| {
        if let Some(context) = runtime.context().ok().filter(|_| which == limit::STACK_SIZE)
            && context.stack_limit.lock().take().is_some()
        {
            raise(&context);
        }
    });
    fn cuCtxGetLimit(value: Out<u64>, which: u32) = |runtime, call| call.then(|| {
        if let Some(context) = runtime.context().ok().filter(|_| which == limit::STACK_SIZE)
            && let Some(own) = *context.stack_limit.lock()
        {
            value.set(own);
        }
    });
}
