//! Allocation, free, and every other call that takes a pointer.

mod allocate;
pub mod copies;
mod free;
pub mod ipc;
mod mapped;
mod ordered_pools;
mod pinned;
mod queries;
mod release;
mod tensor_maps;

use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

pub use allocate::PADDING;
pub use release::{context_ended, refund};

use crate::interpose::Hooks;

pub const HOOKS: &[Hooks] = &[
    allocate::HOOKS,
    copies::HOOKS,
    free::HOOKS,
    ipc::HOOKS,
    mapped::HOOKS,
    ordered_pools::HOOKS,
    queries::HOOKS,
    tensor_maps::HOOKS,
];

/// What these calls must remember, besides the objects.
#[derive(Default)]
pub struct Memory {
    /// Those that CUDA serves and that have a size limit.
    limited_pools: Mutex<rustc_hash::FxHashSet<crate::cuda::Pool>>,
    ranges: Mutex<mapped::Ranges>,
    ipc: Mutex<ipc::Ipc>,
    pub pinned: pinned::PinnedCache,
    pub shadow: crate::pools::Shadow,
    /// Some context may reach another's memory.
    peers: AtomicBool,
}
