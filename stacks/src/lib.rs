//! Host stacks: cheap to capture, and symbolised only for a report.
//!
//! A capture follows unwind rules that it remembers by return address, so it needs no frame
//! pointers. Once a stack has been seen it takes no lock and allocates nothing. All state starts
//! as zeros, so loading the library runs no code.

mod memo;
mod modules;
mod rules;
mod symbols;
mod trim;
mod walk;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpusafe_report::Frame;

use memo::{Interner, mix};
use modules::Location;
use walk::{Registers, walk};

/// Most calls kept of one stack, the innermost ones.
const DEPTH: usize = 48;
/// Most distinct stacks kept.
const CAPACITY: usize = 1 << 16;

static STACKS: Interner<Vec<Location>, CAPACITY> = Interner::new();
/// Libraries unloaded so far. It is part of every key, since their addresses get new owners.
static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Names a captured stack. The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackId(u32);

/// The stack of the calling thread; the empty one if too many distinct stacks have been seen.
#[inline(never)]
pub fn capture() -> StackId {
    let start = Registers::here();
    let mut buffer = [0; DEPTH];
    loop {
        let epoch = EPOCH.load(Relaxed);
        let calls = walk(start, epoch, &mut buffer);
        let key = calls
            .iter()
            .fold(mix(1, epoch), |key, call| mix(key, *call));
        if let Some(number) = STACKS.find(key) {
            return StackId(number);
        }
        // Stale rules lead to a stack not seen before, so this is the only place to ask.
        let unloads = modules::unloads();
        if unloads == epoch {
            let number = STACKS.add(key, || modules::locate(calls));
            return StackId(number.unwrap_or_default());
        }
        EPOCH.store(unloads, Relaxed);
    }
}

/// The program's own frames of a stack, innermost first: from its call into CUDA up to `main`.
///
/// The first use of each executable or library reads its symbols.
pub fn resolve(stack: StackId) -> Vec<Frame> {
    let calls = STACKS.get(stack.0).map_or(&[][..], Vec::as_slice);
    // The first is the place in `capture` itself.
    let calls = calls.iter().skip(1).filter(|call| !call.is_in_runtime());
    trim::users_frames(calls.flat_map(symbols::frames).collect())
}
