//! Stream-ordered pools. The heap serves those of ordinary memory that cannot be exported.

use gpusafe_memory::heap::PoolUsage;
use gpusafe_memory::objects::Source;

use super::queries::set_peer_access;
use crate::cuda::driver::cuDeviceGetDefaultMemPool;
use crate::cuda::{self, ALLOCATION_PINNED, AccessDesc, Location, Pool, PoolProps, get};
use crate::interpose::{Out, hooks, read, slice};
use crate::process::Runtime;

/// `CUmemPool_attribute` values.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;
const USED_HIGH: u32 = 8;

/// Runs `visit` on the books of `pool`, if the heap serves it.
pub fn served<T>(runtime: &Runtime, pool: Pool, visit: impl Fn(&mut PoolUsage) -> T) -> Option<T> {
    let known = || runtime.with_heap(|heap| heap.pool(pool).map(&visit));
    known().or_else(|| {
        let is_default =
            |&device: &i32| get(|default| cuDeviceGetDefaultMemPool(default, device)) == Ok(pool);
        // Asking about another device would start it.
        let device = runtime
            .contexts
            .all()
            .iter()
            .map(|context| context.gpu.ordinal)
            .chain(current_device())
            .find(is_default)?;
        runtime.with_heap(|heap| {
            heap.add_pool(
                pool,
                PoolUsage {
                    device,
                    ..PoolUsage::default()
                },
            )
        });
        known()
    })
}

fn current_device() -> Option<i32> {
    get(cuda::driver::cuCtxGetDevice).ok()
}

/// Whether CUDA serves `pool`, and would count padding against a limit.
pub fn is_limited(runtime: &Runtime, pool: Pool) -> bool {
    runtime.memory.limited_pools.lock().contains(&pool)
}

hooks! {
    fn cuMemPoolCreate(pool: Out<Pool>, props: *const PoolProps) = |runtime, call| call.then(|| {
        // SAFETY: a pointer argument.
        let Some((pool, props)) = pool.get().zip(unsafe { read(props) }) else { return };
        if (props.kind, props.location.kind, props.handle_types, props.usage) == (ALLOCATION_PINNED, Location::DEVICE, 0, 0) {
            let usage = PoolUsage { device: props.location.id, limit: props.max_size, ..PoolUsage::default() };
            runtime.with_heap(|heap| heap.add_pool(pool, usage));
        } else if props.max_size != 0 {
            runtime.memory.limited_pools.lock().insert(pool);
        }
    });
    fn cuMemPoolDestroy(pool: Pool) = |runtime, call| {
        runtime.with_heap(|heap| heap.remove_pool(pool));
        runtime.memory.limited_pools.lock().remove(&pool);
        runtime.objects.write().forget_freed(&Source::StreamOrdered(pool));
        call.forward()
    };
    fn cuMemPoolTrimTo(pool: Pool, keep: u64) = |runtime, call| call.then(|| runtime.with_heap(|heap| {
        heap.poll();
        heap.trim(keep);
    }));
    fn cuMemPoolGetAttribute(pool: Pool, attribute: u32, value: Out<u64>) = |runtime, call| call.then(|| {
        let bytes = served(runtime, pool, |usage| match attribute {
            RESERVED | USED => Some(usage.used),
            RESERVED_HIGH => Some(usage.reserved_high),
            USED_HIGH => Some(usage.used_high),
            _ => None,
        });
        if let Some(bytes) = bytes.flatten() {
            value.set(value.get().unwrap_or(0) + bytes);
        }
    });
    fn cuMemPoolSetAttribute(pool: Pool, attribute: u32, value: Out<u64>) = |runtime, call| call.then(|| {
        served(runtime, pool, |usage| match attribute {
            RELEASE_THRESHOLD => usage.release_threshold = value.get().unwrap_or(0),
            RESERVED_HIGH => usage.reserved_high = usage.used,
            USED_HIGH => usage.used_high = usage.used,
            _ => {}
        });
    });
    fn cuMemPoolSetAccess(pool: Pool, access: *const AccessDesc, count: usize) = |runtime, call| call.then(|| {
        let Some(owner) = served(runtime, pool, |usage| usage.device) else {
            return;
        };
        // SAFETY: a pointer argument. Access is per device here, so it is never taken back.
        for access in unsafe { slice(access, count) }.iter().filter(|access| access.flags != 0 && access.location.kind == Location::DEVICE) {
            set_peer_access(runtime, owner, access.location.id);
        }
    });
}
