//! The device heap, which serves in-kernel `malloc` with exact bounds.
//!
//! A heap is one zeroed allocation: a [`Heap`], a [`Page`] for every 64 granules, then the arena.
//! Each block of the arena is a whole number of granules and starts with a [`Block`].

/// Blocks start and end at multiples of this.
pub const GRANULE_BYTES: u64 = 32;
/// Granules that one [`Page`] describes, a bit each.
pub const PAGE_GRANULES: u64 = u64::BITS as u64;
/// The least that a block counts against the limit. It keeps the arena from filling up with
/// headers, and is less than the smallest block of CUDA's own heap takes.
pub const MIN_CHARGE: u64 = 48;

/// Granule numbers, and sums of two, fit in 32 bits.
const MAX_PAGES: u64 = (1 << 31) / PAGE_GRANULES - 1;
/// Bytes of arena in a page.
const PAGE_BYTES: u64 = PAGE_GRANULES * GRANULE_BYTES;
/// Small heaps get at least this much room beyond the limit, to delay reuse.
const MIN_SPARE_BYTES: u64 = 6 << 20;

/// The first bytes of a heap.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heap {
    /// Address of the arena.
    pub arena: u64,
    /// Size of the arena.
    pub arena_bytes: u64,
    /// The most that live blocks may be charged together.
    pub limit: u64,
    /// The secret in every [`Block::seal`].
    pub key: u64,
    /// Size of the arena in granules.
    pub granules: u64,
    /// Granules dealt out so far. Modulo `granules`, where the next block is tried.
    pub cursor: u64,
    /// `granted`, plus requests that may yet be refused.
    pub asked: u64,
    /// The charge of all live blocks.
    pub granted: u64,
    /// `u64::MAX / granules`, to divide by.
    pub reciprocal: u64,
}

/// The state of [`PAGE_GRANULES`] granules.
#[repr(C, align(32))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Page {
    /// Granules that belong to a live block.
    pub used: u64,
    /// Granules that start a block, live or freed.
    pub starts: u64,
    /// The page is passed over while [`Heap::cursor`] is below this.
    pub held: u64,
    /// One more than the first granule of the block that reaches in from an earlier page.
    pub owner: u32,
}

/// What precedes the bytes that `malloc` returns.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    /// The size asked for, with [`crate::device::Entry::DEAD`] set once freed.
    pub size: u64,
    /// A keyed hash of address and size.
    pub seal: u64,
}

impl Heap {
    /// Bytes to allocate for a `cudaLimitMallocHeapSize` of `limit`. Fewer also work: what does
    /// not fit then comes from CUDA's own heap, without bounds.
    pub fn bytes_for(limit: u64) -> u64 {
        let arena = limit.saturating_add((limit / 4 * 3).max(MIN_SPARE_BYTES));
        let pages = arena.div_ceil(PAGE_BYTES).min(MAX_PAGES);
        size_of::<Self>() as u64 + pages * (PAGE_BYTES + size_of::<Page>() as u64)
    }

    /// The header of a heap in the `bytes` zeroed bytes at `address`, a multiple of 64.
    pub fn new(address: u64, bytes: u64, limit: u64, key: u64) -> Self {
        let (header, page) = (size_of::<Self>() as u64, size_of::<Page>() as u64);
        let pages = (bytes.saturating_sub(header) / (PAGE_BYTES + page)).min(MAX_PAGES);
        Self {
            arena: address + header + pages * page,
            arena_bytes: pages * PAGE_BYTES,
            limit: limit.min(MAX_PAGES * PAGE_BYTES),
            key,
            granules: pages * PAGE_GRANULES,
            reciprocal: u64::MAX / (pages * PAGE_GRANULES).max(1),
            ..Self::default()
        }
    }

    /// The bytes to copy to the start of the heap.
    pub fn to_bytes(&self) -> Vec<u8> {
        let fields = [
            self.arena,
            self.arena_bytes,
            self.limit,
            self.key,
            self.granules,
            self.cursor,
            self.asked,
            self.granted,
            self.reciprocal,
        ];
        fields.into_iter().flat_map(u64::to_le_bytes).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_arena_exceeds_the_limit_and_ends_with_the_allocation() {
        for limit in [0, 1, 8 << 20, 3 << 30] {
            let bytes = Heap::bytes_for(limit);
            let heap = Heap::new(1 << 40, bytes, limit, 0);
            assert!(heap.arena_bytes >= limit / 2 * 3);
            assert_eq!(heap.arena + heap.arena_bytes, (1 << 40) + bytes);
            assert_eq!(heap.arena % GRANULE_BYTES, 0);
        }
        assert!(Heap::new(0, Heap::bytes_for(u64::MAX), u64::MAX, 0).granules < 1 << 31);
    }

    #[test]
    fn the_bytes_follow_the_layout() {
        let heap = Heap::new(0, 1 << 20, 5, 7);
        let bytes = heap.to_bytes();
        assert_eq!(bytes[offset_of!(Heap, key)], 7);
        assert_eq!(
            bytes[offset_of!(Heap, reciprocal)..],
            heap.reciprocal.to_le_bytes()
        );
    }
}
