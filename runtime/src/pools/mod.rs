//! Objects that a program's own pool carves from a larger allocation: `include/gpusafe.h`.
//!
//! Launch arguments and host calls get their bounds from the registry, other pointers from shadow memory.

mod arena;
mod lookups;
mod nvtx;

use std::ops::Range;
use std::panic::catch_unwind;

use gpusafe_report::Kind;

pub use lookups::{Reads, Shadow, prepare_lookups};

use crate::findings::host;
use crate::process::{self, Runtime};
use gpusafe_memory::objects::State;

/// Runs a call from the program, if gpusafe is at work.
fn enter(body: impl FnOnce(&Runtime) + std::panic::UnwindSafe) {
    let _ = catch_unwind(|| process::runtime().map(body));
}

fn range(address: u64, size: u64) -> Range<u64> {
    address..address.saturating_add(size)
}

fn register(runtime: &Runtime, address: u64, size: u64) {
    let stack = gpusafe_stacks::capture_script();
    runtime.memory.shadow.want();
    let mut objects = runtime.objects.write();
    objects.carve(address, size, stack);
    // Kernels that have finished need no arrivals, and too many of those excuse everything.
    let is_due = objects.shadows.is_read && objects.tables.arrivals().is_multiple_of(64);
    drop(objects);
    if is_due {
        runtime.memory.shadow.catch_up(runtime);
    }
}

fn release(runtime: &Runtime, call: &str, address: u64) {
    let state = State::Freed(gpusafe_stacks::capture_script());
    let before = runtime.objects.write().release(address, state);
    if let Some(object) = before.filter(|object| !object.is_live()) {
        host::bad_free(runtime, call, Kind::DoubleFree, address, Some(&object));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn gpusafe_register_v1(address: u64, size: u64) {
    enter(|runtime| {
        // Unlike NVTX, the header lets a pool register only some of its objects.
        runtime.objects.write().tables.open_gaps();
        register(runtime, address, size);
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn gpusafe_release_v1(address: u64, _size: u64) {
    enter(|runtime| release(runtime, "gpusafe_release", address));
}

#[unsafe(no_mangle)]
extern "C" fn gpusafe_redzone_v1(size: u64) -> u64 {
    process::runtime().map_or(0, |runtime| runtime.options.redzone(size))
}

#[unsafe(no_mangle)]
extern "C" fn gpusafe_forget_v1(address: u64, size: u64) {
    enter(|runtime| runtime.objects.write().uncarve(range(address, size)));
}
