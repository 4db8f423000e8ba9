//! Objects that a program's own pool carves from a larger allocation: `include/gpusafe.h`.
//!
//! Launch arguments and host calls get their bounds from the registry, other pointers from shadow memory.

mod arena;
mod lookups;
mod nvtx;

use std::ops::Range;
use std::panic::catch_unwind;

use gpusafe_report::Kind;

pub use lookups::prepare_lookups;

use crate::contexts::Context;
use crate::findings::Findings;
use crate::findings::host;
use crate::memory::Memory;
use crate::process::{Part, Process};
use gpusafe_memory::objects::{Registry, State};
use gpusafe_memory::timeline::Timeline;
use parking_lot::RwLock;

pub static POOLS: Part<Pools> = Part::new();

pub struct Pools {
    pub process: &'static Process,
    pub objects: &'static RwLock<Registry>,
    pub timeline: &'static Timeline,
    pub findings: &'static Findings,
    pub memory: &'static Memory,
    shadow: lookups::Shadow,
}

impl Pools {
    pub fn new(memory: &'static Memory) -> Self {
        Self {
            process: memory.process,
            objects: memory.objects,
            timeline: memory.timeline,
            findings: memory.findings,
            memory,
            shadow: Default::default(),
        }
    }

    /// Notices the kernels that have stopped reading the shadow. Never waits.
    pub fn catch_up(&self) {
        self.shadow.catch_up(self);
    }

    pub fn context_ended(&self, context: &Context) {
        self.shadow.context_ended(self, context);
    }
}

/// Runs a call from the program, if gpusafe is at work.
fn enter(body: impl FnOnce(&Pools) + std::panic::UnwindSafe) {
    let _ = catch_unwind(|| POOLS.get().map(body));
}

fn range(address: u64, size: u64) -> Range<u64> {
    address..address.saturating_add(size)
}

fn register(pools: &Pools, address: u64, size: u64) {
    let stack = gpusafe_stacks::capture_script();
    pools.shadow.want();
    let mut objects = pools.objects.write();
    objects.carve(address, size, stack);
    // Kernels that have finished need no arrivals, and too many of those excuse everything.
    let is_due = objects.shadows.is_read && objects.tables.arrivals().is_multiple_of(64);
    drop(objects);
    if is_due {
        pools.shadow.catch_up(pools);
    }
}

fn release(pools: &Pools, call: &str, address: u64) {
    let state = State::Freed(gpusafe_stacks::capture_script());
    let before = pools.objects.write().release(address, state);
    if let Some(object) = before.filter(|object| !object.is_live()) {
        host::bad_free(
            pools.findings,
            call,
            Kind::DoubleFree,
            address,
            Some(&object),
        );
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn gpusafe_register_v1(address: u64, size: u64) {
    enter(|pools| {
        // Unlike NVTX, the header lets a pool register only some of its objects.
        pools.objects.write().tables.open_gaps();
        register(pools, address, size);
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn gpusafe_release_v1(address: u64, _size: u64) {
    enter(|pools| release(pools, "gpusafe_release", address));
}

#[unsafe(no_mangle)]
extern "C" fn gpusafe_redzone_v1(size: u64) -> u64 {
    POOLS
        .get()
        .map_or(0, |pools| pools.process.options.redzone(size))
}

#[unsafe(no_mangle)]
extern "C" fn gpusafe_forget_v1(address: u64, size: u64) {
    enter(|pools| pools.objects.write().uncarve(range(address, size)));
}
