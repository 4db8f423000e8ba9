//! Stream-ordered pools. The heap serves those of ordinary memory that cannot be exported.

use std::collections::BTreeSet;

use gpusafe_memory::heap::PoolUsage;
use gpusafe_memory::objects::Source;

use super::peers::{self, Pair};
use super::{MEMORY, Memory};
use crate::cuda::driver::cuDeviceGetDefaultMemPool;
use crate::cuda::{self, ALLOCATION_PINNED, AccessDesc, Location, Pool, PoolProps, get};
use crate::interpose::{Out, hooks, read, slice};

/// `CUmemPool_attribute` values.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;
const USED_HIGH: u32 = 8;

/// What the program has said of a pool that the heap does not serve, or not yet.
#[derive(Default)]
pub struct Unserved {
    is_limited: bool,
    /// The GPUs that it lets in.
    peers: BTreeSet<i32>,
}

/// Runs `visit` on the books of `pool`, if the heap serves it.
pub fn served<T>(memory: &Memory, pool: Pool, visit: impl Fn(&mut PoolUsage) -> T) -> Option<T> {
    let known = || memory.with_heap(|heap| heap.pool(pool).map(&visit));
    known().or_else(|| {
        let is_default =
            |&device: &i32| get(|default| cuDeviceGetDefaultMemPool(default, device)) == Ok(pool);
        // Asking about another device would start it.
        let device = memory
            .contexts
            .all()
            .iter()
            .map(|context| context.gpu.ordinal)
            .chain(current_device())
            .find(is_default)?;
        memory.with_heap(|heap| {
            heap.add_pool(
                pool,
                PoolUsage {
                    device,
                    ..PoolUsage::default()
                },
            )
        });
        let unserved = memory.outside.lock().pools.remove(&pool);
        for peer in unserved.unwrap_or_default().peers {
            peers::grant(
                memory,
                Pair {
                    owner: device,
                    peer,
                },
            );
        }
        known()
    })
}

fn current_device() -> Option<i32> {
    get(cuda::driver::cuCtxGetDevice).ok()
}

/// Whether CUDA serves `pool`, and would count padding against a limit.
pub fn is_limited(memory: &Memory, pool: Pool) -> bool {
    (memory.outside.lock().pools.get(&pool)).is_some_and(|pool| pool.is_limited)
}

hooks! {
    for MEMORY;
    fn cuMemPoolCreate(pool: Out<Pool>, props: *const PoolProps) = |memory, call| call.then(|| {
        // SAFETY: a pointer argument.
        let Some((pool, props)) = pool.get().zip(unsafe { read(props) }) else { return };
        if (props.kind, props.location.kind, props.handle_types, props.usage) == (ALLOCATION_PINNED, Location::DEVICE, 0, 0) {
            let usage = PoolUsage { device: props.location.id, limit: props.max_size, ..PoolUsage::default() };
            memory.with_heap(|heap| heap.add_pool(pool, usage));
        } else if props.max_size != 0 {
            memory.outside.lock().pools.entry(pool).or_default().is_limited = true;
        }
    });
    fn cuMemPoolDestroy(pool: Pool) = |memory, call| {
        memory.with_heap(|heap| heap.remove_pool(pool));
        memory.outside.lock().pools.remove(&pool);
        memory.objects.write().forget_freed(&Source::StreamOrdered(pool));
        call.forward()
    };
    fn cuMemPoolTrimTo(pool: Pool, keep: u64) = |memory, call| call.then(|| memory.with_heap(|heap| {
        heap.poll();
        heap.trim(keep);
    }));
    fn cuMemPoolGetAttribute(pool: Pool, attribute: u32, value: Out<u64>) = |memory, call| call.then(|| {
        let bytes = served(memory, pool, |usage| match attribute {
            RESERVED | USED => Some(usage.used),
            RESERVED_HIGH => Some(usage.reserved_high),
            USED_HIGH => Some(usage.used_high),
            _ => None,
        });
        if let Some(bytes) = bytes.flatten() {
            value.set(value.get().unwrap_or(0) + bytes);
        }
    });
    fn cuMemPoolSetAttribute(pool: Pool, attribute: u32, value: Out<u64>) = |memory, call| call.then(|| {
        served(memory, pool, |usage| match attribute {
            RELEASE_THRESHOLD => usage.release_threshold = value.get().unwrap_or(0),
            RESERVED_HIGH => usage.reserved_high = usage.used,
            USED_HIGH => usage.used_high = usage.used,
            _ => {}
        });
    });
    fn cuMemPoolSetAccess(pool: Pool, access: *const AccessDesc, count: usize) = |memory, call| call.then(|| {
        // SAFETY: a pointer argument. Access is per device here, so it is never taken back.
        let admitted = peers::admitted(unsafe { slice(access, count) });
        match served(memory, pool, |usage| usage.device) {
            Some(owner) => admitted.for_each(|peer| _ = peers::grant(memory, Pair { owner, peer })),
            None => memory.outside.lock().pools.entry(pool).or_default().peers.extend(admitted),
        }
    });
}
