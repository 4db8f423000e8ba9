//! The limit of a context's stacks.
//!
//! Checked frames are larger, so where a kernel's stack depth is not known in advance (recursion,
//! indirect calls, `alloca`), the real limit is higher than the one that the program sets and reads.

use serde::{Deserialize, Serialize};

use super::Context;
use crate::cuda::driver::{cuCtxGetLimit, cuCtxSetLimit};
use crate::cuda::{Entered, get, limit};

/// For the functions that checks call.
const LIBRARY_BYTES: u64 = 512;

/// Each thread that can run has a stack, so this much more takes a gigabyte of a large GPU.
const COSTLY_BYTES: u64 = 4096;
/// The most by which a recursion's stack is multiplied, in percent.
const MAX_PERCENT: u64 = 800;

/// What checks make of a kernel's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frames {
    /// In machine code.
    Same,
    /// In PTX, a stack may grow to `percent` of its size, and by `bytes` besides.
    Larger { percent: u64, bytes: u64 },
}

impl Frames {
    /// What serves kernels of both kinds.
    fn max(self, other: Self) -> Self {
        match (self, other) {
            (Self::Same, any) | (any, Self::Same) => any,
            (
                Self::Larger { percent, bytes },
                Self::Larger {
                    percent: factor,
                    bytes: more,
                },
            ) => Self::Larger {
                percent: percent.max(factor),
                bytes: bytes.max(more),
            },
        }
    }

    /// How much a stack of `own` bytes grows.
    fn growth(self, own: u64) -> u64 {
        let Self::Larger { percent, bytes } = self else {
            return 0;
        };
        let recursion = own.saturating_mul(percent.clamp(100, MAX_PERCENT) - 100);
        // `bytes` counts all functions of a module, of which few are on the stack at once.
        recursion.div_ceil(100) + bytes.min(COSTLY_BYTES / 2)
    }
}

/// The margin is less if memory does not allow more.
fn set_above(own: u64, frames: Frames) {
    let growth = frames.growth(own);
    let _ = (0..=4).rev().find(|quarters| {
        let bytes = own.saturating_add(growth * quarters / 4 + LIBRARY_BYTES);
        cuCtxSetLimit(limit::STACK_SIZE, bytes).is_ok()
    });
}

/// The stack limit of the current context, as the program has set it.
fn own_limit(known: Option<(u64, Frames)>) -> Option<u64> {
    let ask = || get(|value| cuCtxGetLimit(value, limit::STACK_SIZE)).ok();
    known.map(|(own, _)| own).or_else(ask)
}

/// Whether such frames would take gigabytes under the stack limit of `context`.
pub fn is_costly(context: &Context, frames: Frames) -> bool {
    let _entered = Entered::new(context.handle);
    own_limit(*context.stack_limit.lock()).is_some_and(|own| frames.growth(own) > COSTLY_BYTES)
}

/// Raises the stack limit of `context`, which is current.
pub fn raise(context: &Context, frames: Frames) {
    let mut known = context.stack_limit.lock();
    let frames = known.map_or(frames, |(_, raised_for)| raised_for.max(frames));
    if known.is_none_or(|(_, raised_for)| raised_for != frames) {
        let own = own_limit(*known).inspect(|&own| set_above(own, frames));
        *known = own.map(|own| (own, frames));
    }
}

/// Raises the limit anew, above the one that the program has just set.
pub fn limit_set(context: &Context) {
    let raised = context.stack_limit.lock().take();
    raised.inspect(|&(_, frames)| raise(context, frames));
}

/// The limit as the program knows it, if the real one is higher.
pub fn hidden_limit(context: &Context) -> Option<u64> {
    context.stack_limit.lock().map(|(own, _)| own)
}
