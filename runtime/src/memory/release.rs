//! The parts of a free that wait for the GPU, which the heap never does.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use gpusafe_memory::heap::When;
use gpusafe_memory::objects::{Object, Source, State};

use super::Memory;
use super::{ipc, mapped};
use crate::contexts::Context;
use crate::cuda::driver::{cuMemFree_v2, cuMemFreeHost};
use crate::cuda::{Entered, Relaxed, Result, Status};
use crate::findings::host;

/// How long an allocation that finds no memory waits for frees, while a capture forbids a real wait.
const PATIENCE: Duration = Duration::from_secs(5);

/// Waits, as CUDA's own free does, for every context that may be using `object`.
fn wait_for_users(memory: &Memory, object: &Object) -> Result<()> {
    let shared = !object.placed || memory.peers.load(Ordering::Relaxed);
    let uses = |context: &Context| {
        shared
            || (object.context).map_or(context.gpu.ordinal == object.device, |owner| {
                owner == context.handle
            })
    };
    (memory.contexts.all().iter())
        .filter(|context| uses(context))
        .try_for_each(|context| memory.findings.synchronize(context))
}

/// Frees `object` once its users are done, which it waits for if it can.
pub fn free_now(memory: &Memory, object: Object) -> Status {
    let waited = wait_for_users(memory, &object);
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
    let has_releases = memory.with_heap(|heap| {
        heap.free(object, When::Now);
        heap.after_wait();
        heap.has_releases()
    });
    memory.findings.await_reports();
    if has_releases {
        release_foreign(memory);
    }
    waited.into()
}

/// Has CUDA free those of its own objects that have left the quarantine. False if there were none.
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

/// Gives back all freed memory, waiting for the GPU if need be. False if there was none.
pub fn reclaim(memory: &Memory) -> bool {
    let reclaim = || memory.with_heap(|heap| (heap.reclaim(), heap.awaits_the_gpu()));
    let (mut any, mut waits) = reclaim();
    let start = Instant::now();
    while waits && start.elapsed() < PATIENCE {
        let all = memory.contexts.all();
        let waited = all
            .iter()
            .try_for_each(|context| memory.findings.synchronize(context));
        let (more, still) = reclaim();
        (any, waits) = (
            any || more,
            still && waited == Err(Status::CAPTURE_UNSUPPORTED),
        );
        std::thread::sleep(Duration::from_micros(200));
    }
    release_foreign(memory) || any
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
