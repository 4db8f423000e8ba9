//! Allocation, free, and every other call that takes a pointer.

mod allocate;
mod canaries;
pub mod copies;
mod free;
pub mod ipc;
mod limbo;
mod mapped;
mod ordered_pools;
mod queries;
mod recycling;
mod tensor_maps;

use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

pub use allocate::PADDING;
pub use canaries::Canaries;
pub use limbo::{context_ended, reap};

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
    limbo: Mutex<limbo::Limbo>,
    pools: Mutex<ordered_pools::Pools>,
    recycler: Mutex<recycling::Recycler>,
    ranges: Mutex<mapped::Ranges>,
    ipc: Mutex<ipc::Ipc>,
    pub shadow: crate::pools::Shadow,
    /// Some context may reach another's memory.
    peers: AtomicBool,
}
