//! The books of the stream-ordered pools that gpusafe serves. All of a GPU's share its arenas.

use gpusafe_mmu::{Error, Gpu, Vmm};

use super::Heap;
use super::arena::LARGE_PIECE_BYTES;
use crate::driver::Pool;
use crate::objects::Source;

/// A pool of ordinary memory on one device, which cannot be exported.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolUsage {
    /// The ordinal of its GPU.
    pub device: i32,
    /// Its `maxSize`, or zero.
    pub limit: u64,
    /// It keeps so many bytes when the program waits.
    pub release_threshold: u64,
    /// The bytes of its live objects.
    pub used: u64,
    /// The most that those have been, since each was last reset.
    pub used_high: u64,
    /// Likewise.
    pub reserved_high: u64,
}

impl<V: Vmm> Heap<V> {
    /// Starts to serve `pool`.
    pub fn add_pool(&mut self, pool: Pool, usage: PoolUsage) {
        self.pools.insert(pool, usage);
    }

    /// Its objects live on.
    pub fn remove_pool(&mut self, pool: Pool) {
        self.pools.remove(&pool);
    }

    /// The books of `pool`, if the heap serves it.
    pub fn pool(&mut self, pool: Pool) -> Option<&mut PoolUsage> {
        self.pools.get_mut(&pool)
    }

    fn pool_of(&mut self, source: &Source) -> Option<&mut PoolUsage> {
        let Source::StreamOrdered(pool) = source else {
            return None;
        };
        self.pools.get_mut(pool)
    }

    /// Whether the pool of `source` has a limit that `size` more bytes would pass.
    pub(super) fn is_pool_full(&mut self, source: &Source, size: u64) -> bool {
        self.pool_of(source).is_some_and(|pool| {
            // CUDA rounds the limit up to its steps.
            let limit = pool.limit.checked_next_multiple_of(LARGE_PIECE_BYTES);
            limit.is_some_and(|limit| limit != 0 && pool.used.saturating_add(size) > limit)
        })
    }

    /// Runs `allocate` if the pool of `source`, if any, has room for `size` bytes, and counts them.
    pub(super) fn charge(
        &mut self,
        source: &Source,
        size: u64,
        allocate: impl FnOnce(&mut Self) -> Result<u64, Error>,
    ) -> Result<u64, Error> {
        if self.is_pool_full(source, size) {
            return Err(Error::OverQuota);
        }
        let base = allocate(self)?;
        if let Some(pool) = self.pool_of(source) {
            pool.used += size;
            pool.used_high = pool.used_high.max(pool.used);
            pool.reserved_high = pool.reserved_high.max(pool.used);
        }
        Ok(base)
    }

    pub(super) fn credit(&mut self, source: &Source, size: u64) {
        if let Some(pool) = self.pool_of(source) {
            pool.used = pool.used.saturating_sub(size);
        }
    }

    /// The bytes that the pools of `gpu` keep when the program waits.
    pub(super) fn release_threshold(&self, gpu: Gpu) -> u64 {
        let pools = self
            .pools
            .values()
            .filter(|pool| pool.device == gpu.ordinal);
        pools
            .map(|pool| pool.release_threshold)
            .fold(0, u64::saturating_add)
    }
}
