//! The limits of a context's stacks and heap, which checked code uses in its own way.

use super::instance::renew_heap;
use super::{MODULES, Modules};
use crate::contexts::{Context, stack};
use crate::cuda::driver::cuCtxSynchronize;
use crate::cuda::{Status, limit};
use crate::interpose::{Out, hooks};

fn set(modules: &Modules, context: &Context, which: u32, set: impl FnOnce() -> Status) -> Status {
    let mut heap = context.heap.lock();
    let resizes_heap = which == limit::MALLOC_HEAP_SIZE && heap.is_some();
    if resizes_heap {
        let _ = modules.captures.exclude(cuCtxSynchronize);
    }
    // CUDA refuses this once its own heap has been used.
    if resizes_heap && heap.as_ref().is_some_and(|heap| heap.is_used(context)) {
        return Status::INVALID_VALUE;
    }
    let status = set();
    if status.is_ok() && resizes_heap {
        renew_heap(modules, context, &mut heap);
        // Also a launch that gpusafe only forwards must find the new one.
        let _ = modules.captures.exclude(cuCtxSynchronize);
    }
    if status.is_ok() && which == limit::STACK_SIZE {
        stack::limit_set(context);
    }
    status
}

hooks! {
    for MODULES;
    fn cuCtxSetLimit(which: u32, value: u64) = |modules, call| match modules.contexts.current() {
        Ok(context) => set(modules, &context, which, || call.forward()),
        Err(_) => call.forward(),
    };
    fn cuCtxGetLimit(value: Out<u64>, which: u32) = |modules, call| call.then(|| {
        if let Some(context) = modules.contexts.current().ok().filter(|_| which == limit::STACK_SIZE)
            && let Some(own) = stack::hidden_limit(&context)
        {
            value.set(own);
        }
    });
}
