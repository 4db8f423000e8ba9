//! What becomes of an object after its free.
//!
//! An object ends in three steps: for the host at the call; for kernels once all work queued
//! before the call is done; and then its memory goes back. A placed object is unmapped. One that
//! CUDA made waits in a quarantine first, because CUDA reuses addresses at once.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use gpusafe_uapi::device::Entry;

use super::{ipc, mapped};
use crate::contexts::Context;
use crate::cuda::driver::{cuMemFree_v2, cuMemFreeHost, cuStreamWriteValue64_v2};
use crate::cuda::{Entered, Relaxed, Result, Status, Stream};
use crate::findings::{self, host};
use crate::objects::{Object, Source, State};
use crate::process::Runtime;

/// Objects that the program has freed and whose memory has not gone back yet.
#[derive(Default)]
pub struct Limbo {
    /// Placed; each waits for a stream to mark its table entry dead.
    ordered: Vec<Object>,
    /// Each waits for a moment when its context can be synchronised.
    deferred: Vec<Object>,
    quarantine: VecDeque<Object>,
    quarantined_bytes: u64,
}

/// Keeps the kernels' table of foreign objects short.
const MOST_QUARANTINED: usize = 4096;

/// Waits, as CUDA's own free does, for every context that may be using `object`.
fn wait_for_users(runtime: &Runtime, object: &Object) -> Result<()> {
    let shared = !object.placed || runtime.memory.peers.load(Ordering::Relaxed);
    let uses = |context: &Context| {
        shared
            || object
                .context
                .map_or(context.gpu.ordinal == object.device, |owner| {
                    owner == context.handle
                })
    };
    runtime
        .contexts
        .all()
        .iter()
        .filter(|context| uses(context))
        .try_for_each(|context| context.synchronize(runtime))
}

/// Retires `object` once its users are done, which it waits for if it can.
pub fn free_now(runtime: &Runtime, object: Object) -> Status {
    // No context can be synchronised now, so the earlier deferred frees need not be tried.
    if runtime.captures.any() {
        runtime.memory.limbo.lock().deferred.push(object);
        return Status::SUCCESS;
    }
    finish_frees(runtime, Some(object)).into()
}

/// Waits for the users of `own` and of the deferred objects, and retires them.
fn finish_frees(runtime: &Runtime, own: Option<Object>) -> Result<()> {
    let deferred = std::mem::take(&mut runtime.memory.limbo.lock().deferred);
    let mut outcome = Ok(());
    for object in own.into_iter().chain(deferred) {
        let waited = wait_for_users(runtime, &object);
        if waited == Err(Status::CAPTURE_UNSUPPORTED) {
            runtime.memory.limbo.lock().deferred.push(object);
            continue;
        }
        if let Err(status) = waited {
            // Name the fault while the object still looks as it did then.
            runtime.explain(status);
        }
        outcome = outcome.and(waited);
        retire(runtime, object);
    }
    reap(runtime);
    outcome
}

/// Has `stream` mark `object` dead, for [`reap`] to see.
pub fn free_in_stream(runtime: &Runtime, object: Object, stream: Stream) -> Status {
    let offset = runtime.objects.write().tables.lend_slot(object.base) as u64;
    let tables = runtime
        .shared
        .writable_tables()
        .filter(|_| runtime.context_of(stream).is_ok());
    // SAFETY: the address is that of the object's entry, which stays its own until it is retired.
    let queued = tables.map(|tables| unsafe {
        cuStreamWriteValue64_v2(stream, tables + offset, object.size | Entry::DEAD, 0)
    });
    let mut limbo = runtime.memory.limbo.lock();
    match queued {
        Some(Ok(())) => limbo.ordered.push(object),
        _ => limbo.deferred.push(object),
    }
    Status::SUCCESS
}

/// Tells kernels of the freed allocations of graphs that no launch may use any more.
pub fn bury_nodes(runtime: &Runtime) {
    if runtime.objects.read().has_doomed_nodes() {
        let settled = runtime.history.lock().settled();
        runtime.objects.write().bury_nodes(settled);
    }
}

/// Retires the objects whose stream has passed their free. Never waits.
pub fn reap(runtime: &Runtime) {
    runtime.memory.shadow.catch_up(runtime);
    bury_nodes(runtime);
    let passed: Vec<Object> = {
        let mut limbo = runtime.memory.limbo.lock();
        if limbo.ordered.is_empty() {
            return;
        }
        let objects = runtime.objects.read();
        limbo
            .ordered
            .extract_if(.., |object| {
                objects.tables.slot(object.base).size & Entry::DEAD != 0
            })
            .collect()
    };
    findings::collect(runtime);
    for object in passed {
        retire(runtime, object);
    }
}

/// Gives back all freed memory, waiting for the GPU if need be. False if there was none.
pub fn reclaim(runtime: &Runtime) -> bool {
    let (waiting, quarantined) = {
        let limbo = runtime.memory.limbo.lock();
        (
            !limbo.ordered.is_empty() || !limbo.deferred.is_empty(),
            !limbo.quarantine.is_empty(),
        )
    };
    if runtime.captures.any() {
        return stop_recycling(runtime);
    }
    if waiting {
        for context in runtime.contexts.all() {
            let _ = context.synchronize(runtime);
        }
        let _ = finish_frees(runtime, None);
    }
    shrink_quarantine(runtime, 0);
    stop_recycling(runtime) || waiting || quarantined
}

/// Takes an object that no queued work may use from the kernels, and lets its memory go.
fn retire(runtime: &Runtime, object: Object) {
    runtime.objects.write().withdraw(object.base);
    if object.placed {
        runtime.canaries.remove(runtime, object.base);
        runtime.tensors.segment_freed(runtime, &object);
        ipc::freed(runtime, object.base);
        // Without exact checks, only unmapping shows a use after free.
        if matches!(object.source, Source::StreamOrdered(_)) && runtime.checks_kernels() {
            let quarantine = runtime.options.quarantine_size;
            let surplus = runtime.memory.recycler.lock().keep(object, quarantine);
            unmap(runtime, &surplus);
        } else {
            unmap(runtime, &[object]);
        }
    } else if object.size > runtime.options.quarantine_size {
        give_back(runtime, &object);
    } else {
        refund(runtime, object.base);
        let mut limbo = runtime.memory.limbo.lock();
        limbo.quarantined_bytes += object.size;
        limbo.quarantine.push_back(object);
        drop(limbo);
        shrink_quarantine(runtime, runtime.options.quarantine_size);
    }
}

fn unmap(runtime: &Runtime, objects: &[Object]) {
    for object in objects {
        let _relaxed = Relaxed::new();
        if let Err(error) = runtime.allocator.lock().free(object.base) {
            tracing::debug!("cannot unmap {:#x}: {error}", object.base);
        }
    }
}

/// Unmaps the blocks that wait to be handed out again. False if there were none.
pub fn stop_recycling(runtime: &Runtime) -> bool {
    let blocks = runtime.memory.recycler.lock().shrink(0);
    unmap(runtime, &blocks);
    !blocks.is_empty()
}

fn shrink_quarantine(runtime: &Runtime, most_bytes: u64) {
    loop {
        let mut limbo = runtime.memory.limbo.lock();
        let over =
            limbo.quarantined_bytes > most_bytes || limbo.quarantine.len() > MOST_QUARANTINED;
        let Some(oldest) = over.then(|| limbo.quarantine.pop_front()).flatten() else {
            return;
        };
        limbo.quarantined_bytes -= oldest.size;
        drop(limbo);
        give_back(runtime, &oldest);
    }
}

/// Takes an object that CUDA made off the quota. The allocator does so for those that it placed.
pub fn refund(runtime: &Runtime, base: u64) {
    if let Some(link) = runtime.link() {
        link.freed(base);
    }
}

fn give_back(runtime: &Runtime, object: &Object) {
    refund(runtime, object.base);
    runtime.objects.write().forget(object.base);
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

/// Frees what dies with `context`, whose work is done.
pub fn context_ended(runtime: &Runtime, context: &Context) {
    let owned = |object: &Object| object.context == Some(context.handle);
    tracing::debug!("context {} ends", context.id);
    reap(runtime);
    let mut dying: Vec<Object> = runtime
        .objects
        .read()
        .live()
        .filter(|object| owned(object))
        .cloned()
        .collect();
    host::leaks(runtime, &dying);
    {
        let mut limbo = runtime.memory.limbo.lock();
        dying.extend(limbo.deferred.extract_if(.., |object| owned(object)));
        let (theirs, others) = std::mem::take(&mut limbo.quarantine)
            .into_iter()
            .partition::<VecDeque<_>, _>(owned);
        limbo.quarantined_bytes = others.iter().map(|object| object.size).sum();
        limbo.quarantine = others;
        dying.extend(theirs);
    }
    let state = State::Destroyed(gpusafe_stacks::capture());
    for object in dying {
        runtime.objects.write().end(object.base, state);
        if object.placed {
            retire(runtime, object);
        } else {
            refund(runtime, object.base);
            runtime.objects.write().forget(object.base);
        }
    }
    runtime.objects.write().drop_nodes_of(context.handle);
    runtime.memory.shadow.context_ended(runtime, context);
    mapped::context_ended(runtime, context);
    ipc::context_ended(runtime, context);
    stop_recycling(runtime);
    runtime.allocator.lock().trim(context.gpu.ordinal);
}
