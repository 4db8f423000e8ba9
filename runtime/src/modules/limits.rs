//! The limits of a context's stacks and heap, which checked code uses in its own way.
//!
//! Checked frames are larger, so where a kernel's stack depth is not known in advance (recursion,
//! indirect calls, `alloca`), the real limit is higher than the one that the program sets and reads.

use super::residence::renew_heap;
use crate::contexts::Context;
use crate::cuda::driver::{cuCtxGetLimit, cuCtxSetLimit};
use crate::cuda::{Status, get, limit};
use crate::interpose::{Out, hooks};
use crate::process::Runtime;

/// For the functions that checks call.
const LIBRARY_BYTES: u64 = 512;

/// Above this limit the margin costs gigabytes, since each thread that can run has a stack.
const LARGE_BYTES: u64 = 4096;

/// What checks make of a kernel's frames.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Frames {
    /// In machine code.
    Same,
    /// In PTX, they at most about double.
    Larger,
}

/// The factor is less if memory does not allow more.
fn set_above(own: u64, frames: Frames) {
    let most = match frames {
        Frames::Same => 1,
        Frames::Larger if own > LARGE_BYTES => 2,
        Frames::Larger => 3,
    };
    let _ = (1..=most).rev().find(|&factor| {
        cuCtxSetLimit(
            limit::STACK_SIZE,
            own.saturating_mul(factor) + LIBRARY_BYTES,
        )
        .is_ok()
    });
}

/// Raises the stack limit of `context`, which is current.
pub fn raise_stack(context: &Context, frames: Frames) {
    let mut known = context.stack_limit.lock();
    if known.is_none_or(|(_, raised_for)| raised_for < frames) {
        let own = known
            .map(|(own, _)| own)
            .or_else(|| get(|value| cuCtxGetLimit(value, limit::STACK_SIZE)).ok());
        *known = own
            .inspect(|&own| set_above(own, frames))
            .map(|own| (own, frames));
    }
}

fn set(runtime: &Runtime, context: &Context, which: u32, set: impl FnOnce() -> Status) -> Status {
    let mut heap = context.heap.lock();
    let resizes_heap = which == limit::MALLOC_HEAP_SIZE && heap.is_some();
    if resizes_heap && !runtime.captures.any() {
        let _ = crate::contexts::synchronize(runtime, context);
    }
    // CUDA refuses this once its own heap has been used.
    if resizes_heap && heap.as_ref().is_some_and(|heap| heap.is_used(context)) {
        return Status::INVALID_VALUE;
    }
    let status = set();
    if status.is_ok() && resizes_heap {
        renew_heap(runtime, context, &mut heap);
    }
    let raised = context
        .stack_limit
        .lock()
        .take_if(|_| status.is_ok() && which == limit::STACK_SIZE);
    if let Some((_, frames)) = raised {
        raise_stack(context, frames);
    }
    status
}

hooks! {
    fn cuCtxSetLimit(which: u32, value: u64) = |runtime, call| match runtime.context() {
        Ok(context) => set(runtime, &context, which, || call.forward()),
        Err(_) => call.forward(),
    };
    fn cuCtxGetLimit(value: Out<u64>, which: u32) = |runtime, call| call.then(|| {
        if let Some(context) = runtime.context().ok().filter(|_| which == limit::STACK_SIZE)
            && let Some((own, _)) = *context.stack_limit.lock()
        {
            value.set(own);
        }
    });
}
