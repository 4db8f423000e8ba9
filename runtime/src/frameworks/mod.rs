//! Adapters for the frameworks that cache GPU memory, so that each tensor or array has its own bounds.

pub mod arrays;
mod pytorch;
mod vtable;

pub use pytorch::attach;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::cuda::{Stream, StreamInfo};
use crate::memory::{MEMORY, Memory};

/// Does gpusafe's part, unless this is a forked child. A panic must not reach the framework.
#[inline]
fn with_memory<T>(work: impl FnOnce(&'static Memory) -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(|| work(MEMORY.get()?))).ok()?
}

/// The `stream` in which a framework reuses a block, unless some stream is being captured.
fn reusing_stream(memory: &Memory, stream: Stream) -> Option<StreamInfo> {
    let found = (!memory.captures.any()).then(|| memory.contexts.stream(stream));
    Some(found?.ok()?.1)
}
