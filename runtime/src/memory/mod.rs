//! Allocation, free, and every other call that takes a pointer.

mod allocate;
pub mod copies;
pub mod crossings;
pub mod fills;
mod free;
pub mod ipc;
mod mapped;
mod ordered_pools;
mod peers;
mod pinned;
mod queries;
mod release;
mod staging;
mod tensor_maps;
pub mod transfers;

use std::sync::atomic::{AtomicBool, Ordering};

use gpusafe_memory::heap::{Heap, Notice};
use gpusafe_memory::objects::Registry;
use gpusafe_memory::timeline::{Queuing, Timeline};
use parking_lot::{Mutex, MutexGuard, RwLock};
use rustc_hash::FxHashMap;

pub use release::context_ended;

use crate::captures::Captures;
use crate::contexts::Contexts;
use crate::cuda::Pool;
use crate::cuda::vmm::DriverVmm;
use crate::findings::{Findings, host};
use crate::history::History;
use crate::interpose::Hooks;
use crate::modules::Modules;
use crate::process::{Part, Process};

pub static MEMORY: Part<Memory> = Part::new();

pub const HOOKS: &[Hooks] = &[
    allocate::HOOKS,
    copies::HOOKS,
    fills::HOOKS,
    crossings::HOOKS,
    free::HOOKS,
    ipc::HOOKS,
    mapped::HOOKS,
    ordered_pools::HOOKS,
    peers::HOOKS,
    queries::HOOKS,
    tensor_maps::HOOKS,
];

/// What these calls must remember, besides the objects.
pub struct Memory {
    pub process: &'static Process,
    pub objects: &'static RwLock<Registry>,
    pub timeline: &'static Timeline,
    pub contexts: &'static Contexts,
    pub captures: &'static Captures,
    pub modules: &'static Modules,
    pub history: &'static History,
    pub findings: &'static Findings,
    heap: &'static Mutex<Heap<DriverVmm>>,
    /// [`Heap::has_reuses`], which each launch asks without the lock.
    has_reuses: AtomicBool,
    /// Lets a framework that was loaded late be noticed.
    before_allocation: fn(&Process),
    outside: Mutex<OutsideHeap>,
    fills: Mutex<fills::Fills>,
    pub pinned: pinned::PinnedCache,
    peers: peers::Peers,
}

/// What is known of the memory that the heap does not serve, or that other processes share.
#[derive(Default)]
struct OutsideHeap {
    pools: FxHashMap<Pool, ordered_pools::Unserved>,
    ranges: mapped::Ranges,
    ipc: ipc::Ipc,
}

impl Memory {
    pub fn new(
        findings: &'static Findings,
        heap: &'static Mutex<Heap<DriverVmm>>,
        before_allocation: fn(&Process),
    ) -> Self {
        Self {
            process: findings.process,
            objects: findings.objects,
            timeline: findings.timeline,
            contexts: findings.contexts,
            captures: findings.captures,
            modules: findings.modules,
            history: findings.history,
            findings,
            heap,
            has_reuses: AtomicBool::new(false),
            before_allocation,
            outside: Mutex::default(),
            fills: Default::default(),
            pinned: Default::default(),
            peers: peers::Peers::new(),
        }
    }

    /// Runs `work` on the heap, and then does what that has left to do.
    #[inline]
    pub fn with_heap<T>(&self, work: impl FnOnce(&mut Heap<DriverVmm>) -> T) -> T {
        let mut heap = self.heap.try_lock().unwrap_or_else(|| self.await_heap());
        let result = work(&mut heap);
        if heap.has_reuses() != self.has_reuses.load(Ordering::Relaxed) {
            self.has_reuses.store(heap.has_reuses(), Ordering::Relaxed);
        }
        let notices = heap.take_notices();
        if !notices.is_empty() {
            let _reporting = self.findings.reporting();
            drop(heap);
            self.heed(notices);
        }
        result
    }

    /// Before CUDA gets work that is given `pointers`.
    #[inline]
    pub fn before_use(&self, queuing: &mut Queuing<'_>, pointers: impl Iterator<Item = u64>) {
        if self.has_reuses.load(Ordering::Relaxed) {
            self.with_heap(|heap| heap.hasten_views(queuing, pointers));
        }
    }

    /// The heap is held for a few microseconds. That is longer than its lock spins, but shorter than a thread
    /// takes to wake, so with many threads it would stand idle half of the time.
    #[cold]
    fn await_heap(&self) -> MutexGuard<'_, Heap<DriverVmm>> {
        const SPINS: u32 = 1000;
        let spun = (0..SPINS).find_map(|_| {
            std::hint::spin_loop();
            self.heap.try_lock()
        });
        spun.unwrap_or_else(|| self.heap.lock())
    }

    #[cold]
    fn heed(&self, notices: Vec<Notice>) {
        for notice in notices {
            match notice {
                Notice::Refund(base) => release::refund(self, base),
                Notice::Damage(damage) => host::bad_canary(self.findings, &damage),
                Notice::Shortfall(text) => self.process.warn(text),
            }
        }
    }
}
