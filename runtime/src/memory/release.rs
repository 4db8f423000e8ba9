//! The parts of a free that wait for the GPU, which the heap never does.

use std::time::{Duration, Instant};

use gpusafe_memory::heap::When;
use gpusafe_memory::objects::{Object, Source, State};

use super::Memory;
use super::{ipc, mapped};
use crate::contexts::Context;
use crate::cuda::driver::{cuMemFree_v2, cuMemFreeHost};
use crate::cuda::{Entered, Relaxed, Status};
use crate::findings::host;

/// How long an allocation that finds no memory waits for frees, where a real wait could hang or
/// would end a capture.
const PATIENCE: Duration = Duration::from_secs(5);

/// Whether CUDA's own free of `object` would wait for `context`.
fn waits_for(object: &Object, context: &Context) -> bool {
    let is_there = context.gpu.ordinal == object.device;
    !object.placed || (object.context).map_or(is_there, |owner| owner == context.handle)
}

/// Frees `object` once its users are done. It never waits for another GPU, whose kernel may be
/// waiting for this thread.
pub fn free_now(memory: &Memory, object: Object) -> Status {
    let mut contexts = memory.contexts.all();
    let count = contexts.len();
    contexts.retain(|context| waits_for(&object, context));
    let waits_for_all = contexts.len() == count;
    let waited = (contexts.iter()).try_for_each(|context| memory.findings.synchronize(context));
    if waited == Err(Status::CAPTURE_UNSUPPORTED) {
        memory.with_heap(|heap| {
            heap.free(object, When::Settled);
            heap.poll();
        });
        return Status::SUCCESS;
    }
    if let Err(status) = waited {
        // Name the fault while the object still looks as it did then.
        memory.findings.explain(status);
    }
    let is_shared = !waits_for_all && memory.peers.is_shared(object.device);
    let has_releases = memory.with_heap(|heap| {
        if is_shared {
            heap.free(object, When::Settled);
            heap.poll();
        } else {
            heap.free(object, When::Now);
        }
        heap.after_wait();
        heap.has_releases()
    });
    memory.findings.await_reports();
    if has_releases && waits_for_all {
        release_foreign(memory);
    }
    waited.into()
}

/// Has CUDA free those of its own objects that have left the quarantine, which waits for every GPU.
/// False if there were none.
fn release_foreign(memory: &Memory) -> bool {
    let mut any = false;
    // CUDA's free waits for the context, which would invalidate a capture.
    let _ = memory.captures.exclude(|| {
        for object in memory.with_heap(|heap| heap.take_releases()) {
            any = true;
            let (_entered, _relaxed) = (object.context.map(Entered::new), Relaxed::new());
            let free = if object.source == Source::Pinned {
                cuMemFreeHost
            } else {
                cuMemFree_v2
            };
            // SAFETY: the program has freed this memory, and CUDA has not been told before.
            if let Err(status) = unsafe { free(object.base) } {
                tracing::debug!("cannot free {:#x}: {status}", object.base);
            }
        }
        Ok(())
    });
    any
}

/// Gives back freed memory, for `size` bytes from `source` on GPU `device`. False if there was none.
/// CUDA's allocations never wait for the GPU, so this waits only for what CUDA would have free by now.
pub fn reclaim(memory: &Memory, device: i32, source: &Source, size: u64) -> bool {
    let reclaim = || memory.with_heap(|heap| (heap.reclaim(), heap.holds_back(source, size)));
    let (mut any, mut waits) = reclaim();
    let (own, others): (Vec<_>, Vec<_>) =
        (memory.contexts.all().into_iter()).partition(|context| context.gpu.ordinal == device);
    let start = Instant::now();
    while waits && start.elapsed() < PATIENCE {
        let waited = (own.iter()).try_for_each(|context| memory.findings.synchronize(context));
        let may_progress = waited == Err(Status::CAPTURE_UNSUPPORTED) || !others.is_empty();
        let (more, still) = reclaim();
        (any, waits) = (any || more, still && may_progress);
        std::thread::sleep(Duration::from_micros(200));
    }
    let is_foreign = matches!(source, Source::Managed | Source::Pinned);
    is_foreign && others.is_empty() && release_foreign(memory) || any
}

/// Takes an object that CUDA made off the quota. The allocator does so for those that it placed.
pub fn refund(memory: &Memory, base: u64) {
    if let Some(link) = memory.process.link.as_ref() {
        link.freed(base);
    }
}

/// Frees what dies with `context`, whose work is done.
pub fn context_ended(memory: &Memory, context: &Context) {
    tracing::debug!("context {} ends", context.id);
    if memory.process.options.leak_check {
        let objects = memory.objects.read();
        let owned = objects
            .live()
            .filter(|object| object.context == Some(context.handle));
        let leaked: Vec<Object> = owned.cloned().collect();
        drop(objects);
        host::leaks(memory.findings, &leaked);
    }
    let state = State::Destroyed(gpusafe_stacks::capture());
    memory.with_heap(|heap| heap.context_ended(context.handle, state));
    memory.pinned.context_ended();
    mapped::context_ended(memory, context);
    ipc::context_ended(memory, context);
}
