//! Blocks of a framework's cache of pinned memory, and the copies that are queued on them.
//!
//! The host may write such a block as soon as it is handed out again. The cache waits for the copies
//! that it knows of, so one that has not run by then is a use after free.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gpusafe_memory::objects::State;
use gpusafe_stacks::StackId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Memory;
use crate::cuda::driver::{cuEventRecord, cuStreamGetCtx};
use crate::cuda::{self, ContextHandle, Entered, Event, Relaxed, Stream, get};
use crate::findings::Span;
use crate::findings::host;

#[derive(Clone, Copy)]
struct QueuedCopy {
    call: &'static str,
    stack: StackId,
    span: Span,
}

#[derive(Default)]
struct Block {
    /// Follows its last copy.
    event: Option<(ContextHandle, Event)>,
    copy: Option<QueuedCopy>,
}

#[derive(Default)]
pub struct PinnedCache {
    in_use: AtomicBool,
    /// By base.
    blocks: Mutex<FxHashMap<u64, Block>>,
}

impl PinnedCache {
    /// Notes that the cache has handed out `size` bytes at `base`.
    pub fn allocated(&self, memory: &Memory, base: u64, size: u64) {
        self.in_use.store(true, Ordering::Relaxed);
        let last = {
            let mut blocks = self.blocks.lock();
            let block = blocks.entry(base).or_default();
            block.copy.take().zip(block.event)
        };
        if let Some((copy, _)) = last.filter(|&(_, (_, event))| is_pending(event)) {
            let object = memory.objects.read().innermost(base).cloned();
            host::copy_outlives_block(
                memory.findings,
                copy.call,
                copy.stack,
                copy.span,
                object.as_ref(),
            );
        }
        let stack = gpusafe_stacks::capture_script();
        memory.objects.write().carve(base, size, stack);
    }

    /// Notes that the block at `base` has gone back to the cache.
    pub fn freed(&self, memory: &Memory, base: u64) {
        let state = State::Freed(gpusafe_stacks::capture_script());
        memory.objects.write().release(base, state);
    }

    /// Notes that `call` has just queued a copy of `spans` in `stream`.
    #[inline]
    pub fn copied(&self, memory: &Memory, call: &'static str, stream: Stream, spans: &[Span]) {
        if !self.in_use.load(Ordering::Relaxed) {
            return;
        }
        for &span in spans {
            let base = memory
                .objects
                .read()
                .innermost(span.address)
                .map(|object| object.base);
            let mut blocks = self.blocks.lock();
            if let Some(block) = base.and_then(|base| blocks.get_mut(&base)) {
                block.event = follow(stream, block.event);
                block.copy = Some(QueuedCopy {
                    call,
                    stack: gpusafe_stacks::capture_script(),
                    span,
                });
            }
        }
    }

    /// Forgets the events that die with a context.
    pub fn context_ended(&self) {
        self.blocks.lock().clear();
    }
}

/// Records an event in `stream`: the `old` one, if that is of its context.
fn follow(stream: Stream, old: Option<(ContextHandle, Event)>) -> Option<(ContextHandle, Event)> {
    let context = get(|context| cuStreamGetCtx(stream, context)).ok()?;
    let new = || {
        let _entered = Entered::new(context).ok()?;
        Some((context, cuda::new_event().ok()?))
    };
    let (context, event) = old.filter(|old| old.0 == context).or_else(new)?;
    cuEventRecord(event, stream).ok().map(|()| (context, event))
}

/// A program may see a copy's last bytes arrive a moment before its event fires, so it is asked twice.
fn is_pending(event: Event) -> bool {
    let _relaxed = Relaxed::new();
    cuda::is_pending(event) && {
        std::thread::sleep(Duration::from_micros(200));
        cuda::is_pending(event)
    }
}
