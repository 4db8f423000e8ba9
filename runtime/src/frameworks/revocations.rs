//! Unmaps aliases in the order of a stream, without making the host wait.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::shelf::Alias;
use crate::cuda::driver::{cuLaunchHostFunc, cuStreamQuery};
use crate::cuda::{Entered, Relaxed, Stream};
use crate::process::{self, Runtime};

/// CUDA goes on knowing this many unmapped aliases. Frameworks ask it about a pointer before they
/// launch, and would hide a use after free behind an error of their own.
const MOST_CONCEALED: usize = 512;
/// How long a stream waits for the allocator, whose holder may be waiting for that stream.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
struct State {
    last_ticket: usize,
    /// Each waits for a stream to reach its ticket.
    queued: FxHashMap<usize, Vec<Alias>>,
    concealed: VecDeque<Alias>,
}

/// Its lock is never held across a CUDA call, since streams take it.
#[derive(Default)]
pub struct Revocations(Mutex<State>);

impl Revocations {
    /// Unmaps `aliases` when the work that `stream` has now is done. Gives them back if it cannot.
    pub fn revoke(&self, runtime: &Runtime, stream: Stream, aliases: Vec<Alias>) -> Vec<Alias> {
        let Some(Ok(_entered)) = aliases.first().map(|alias| Entered::new(alias.context)) else {
            return aliases;
        };
        let _relaxed = Relaxed::new();
        let ticket = {
            let mut state = self.0.lock();
            state.last_ticket += 1;
            let ticket = state.last_ticket;
            state.queued.insert(ticket, aliases);
            ticket
        };
        if cuStreamQuery(stream).is_ok() {
            self.conceal(runtime, ticket);
        // SAFETY: the function takes its argument for a number.
        } else if unsafe { cuLaunchHostFunc(stream, reached, ticket as *mut c_void) }.is_err() {
            return self.0.lock().queued.remove(&ticket).unwrap_or_default();
        }
        let surplus: Vec<Alias> = {
            let concealed = &mut self.0.lock().concealed;
            concealed
                .drain(..concealed.len().saturating_sub(MOST_CONCEALED))
                .collect()
        };
        close(runtime, surplus);
        Vec::new()
    }

    /// Makes no CUDA call, which a host function must not.
    fn conceal(&self, runtime: &Runtime, ticket: usize) {
        let mut allocator = runtime.allocator.try_lock_for(PATIENCE);
        let mut state = self.0.lock();
        for alias in state.queued.remove(&ticket).unwrap_or_default() {
            withdraw(runtime, alias);
            if let Some(Err(error)) = allocator
                .as_mut()
                .map(|allocator| allocator.conceal(alias.start))
            {
                tracing::debug!("cannot unmap {:#x}: {error}", alias.start);
            }
            state.concealed.push_back(alias);
        }
    }

    /// Takes all aliases of blocks in `segment`.
    pub fn clear(&self, segment: &Range<u64>) -> Vec<Alias> {
        let inside = |alias: &Alias| segment.contains(&alias.block.start);
        let mut state = self.0.lock();
        let mut taken: Vec<Alias> = state.concealed.iter().copied().filter(inside).collect();
        state.concealed.retain(|alias| !inside(alias));
        for queued in state.queued.values_mut() {
            taken.extend(queued.extract_if(.., |alias| inside(alias)));
        }
        taken
    }
}

extern "C" fn reached(ticket: *mut c_void) {
    let _ = std::panic::catch_unwind(|| {
        if let Some(runtime) = process::runtime() {
            runtime
                .tensors
                .revocations
                .conceal(runtime, ticket as usize);
        }
    });
}

/// Tells running kernels that the last tensor of `alias` is gone.
pub fn withdraw(runtime: &Runtime, alias: Alias) {
    let mut objects = runtime.objects.write();
    if let Some(base) = objects.owner(alias.start).map(|tensor| tensor.base) {
        objects.withdraw(base);
    }
}

/// Gives up the addresses of aliases that no queued work uses.
pub fn close(runtime: &Runtime, aliases: Vec<Alias>) {
    for alias in aliases {
        crate::memory::ipc::freed(runtime, alias.start);
        if let Err(error) = runtime.allocator.lock().free(alias.start) {
            tracing::debug!("cannot close {:#x}: {error}", alias.start);
        }
    }
}
