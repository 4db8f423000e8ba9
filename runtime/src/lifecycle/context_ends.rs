//! The calls that end a context or a module, which concern every part.

use std::sync::Arc;

use super::watcher;
use crate::contexts::Context;
use crate::cuda::driver::cuDevicePrimaryCtxGetState;
use crate::cuda::{ContextHandle, Entered, GreenContext, Image, Relaxed, Status, get};
use crate::interpose::hooks;
use crate::memory::{MEMORY, Memory};
use crate::pools::POOLS;
use crate::{findings, memory, modules};

/// Learns all that a context can still tell. Harmless if it lives on.
pub fn settle(memory: &Memory, context: &Context) {
    if let Err(status) = memory.findings.synchronize(context)
        && status != Status::CAPTURE_UNSUPPORTED
    {
        memory.findings.explain(status);
        return;
    }
    memory.with_heap(|heap| {
        heap.verify_canaries(context.gpu.ordinal);
        heap.mind_snapshots(memory.timeline.positions().now());
    });
    memory.findings.await_reports();
    findings::count_repeats(memory.findings, context);
}

/// Lets go of everything that dies with a context.
fn dissolve(memory: &Memory, context: &Context) {
    memory.contexts.remove(context);
    memory.with_heap(|heap| heap.end_work(context.handle));
    context.drop_mirror();
    modules::context_ended(memory.modules, context);
    memory::context_ended(memory, context);
    POOLS.get().inspect(|pools| pools.context_ended(context));
    memory.captures.context_ended(context.handle);
}

/// Hands the shared block to another context if `ended` had registered it.
fn pass_on_registration(memory: &Memory, ended: ContextHandle) {
    if memory.contexts.shared.context_ended(ended)
        && let Some(heir) = memory.contexts.all().first()
    {
        let _relaxed = Relaxed::new();
        if let Err(status) = Entered::new(heir.handle)
            .and_then(|_entered| memory.contexts.shared.register(heir.handle))
        {
            memory.process.note(format!(
                "the tables could not be mapped again after a context ended: {status}"
            ));
        }
    }
}

/// Ends a context that `destroy` is sure to destroy.
fn end(memory: &Memory, context: Option<Arc<Context>>, destroy: impl FnOnce() -> Status) -> Status {
    let Some(context) = context else {
        return destroy();
    };
    settle(memory, &context);
    dissolve(memory, &context);
    let status = destroy();
    pass_on_registration(memory, context.handle);
    status
}

/// Libraries can retain a primary context unseen, so only the driver knows whether this release
/// was the last, and only afterwards.
fn release(memory: &Memory, device: i32, release: impl FnOnce() -> Status) -> Status {
    let last = memory.contexts.released(device);
    let Some(context) = memory
        .contexts
        .primary(device)
        .filter(|_| !memory.process.is_exiting())
    else {
        return release();
    };
    if last {
        settle(memory, &context);
    }
    let paused = watcher::pause();
    let status = release();
    let ended = get(|active| cuDevicePrimaryCtxGetState(device, &mut 0, active)) == Ok(0);
    if ended {
        memory.contexts.remove(&context);
        memory.with_heap(|heap| heap.end_work(context.handle));
    }
    drop(paused);
    if ended {
        dissolve(memory, &context);
        pass_on_registration(memory, context.handle);
    }
    status
}

hooks! {
    for MEMORY;
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(device: i32) =
        |memory, call| release(memory, device, || call.forward());
    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(device: i32) =
        |memory, call| end(memory, memory.contexts.primary(device), || call.forward());
    fn cuCtxDestroy | cuCtxDestroy_v2(context: ContextHandle) =
        |memory, call| end(memory, memory.contexts.destroy(context), || call.forward());
    fn cuCtxDetach(context: ContextHandle) = |memory, call| end(memory, memory.contexts.detach(context), || call.forward());
    fn cuGreenCtxDestroy(green: GreenContext) = |memory, call| match memory.contexts.green_ends(green) {
        Some(device) => release(memory, device, || call.forward()),
        None => call.forward(),
    };
    fn cuModuleUnload | cuLibraryUnload(image: Image) = |memory, call| {
        if !memory.process.is_exiting() {
            findings::count_all_repeats(memory.findings);
        }
        modules::unload(memory.modules, image, &|| call.forward())
    };
}
