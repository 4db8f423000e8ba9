//! The C++ types that cross the allocator's methods, as libstdc++ lays them out on x86-64.

use std::ffi::c_void;
use std::ptr::{from_ref, null};

/// The allocator object.
pub type This = *mut c_void;
/// `c10::DeleterFnPtr`.
pub type Deleter = unsafe extern "C-unwind" fn(u64);

/// `c10::DataPtr`, but without its destructor.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DataPtr {
    pub data: u64,
    pub deleter: usize,
    /// What the deleter is given.
    pub context: u64,
    device_type: i8,
    pub device: i8,
}

impl DataPtr {
    pub fn new(address: u64, device: i8, deleter: Deleter) -> Self {
        const CUDA: i8 = 1;
        Self {
            data: address,
            deleter: deleter as usize,
            context: address,
            device_type: CUDA,
            device,
        }
    }
}

/// `c10::cuda::CUDAStream`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct TorchStream {
    device_type: i8,
    pub device: i8,
    id: i64,
}

/// `c10::MempoolId_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolId(u64, u64);

/// The start of a `std::shared_ptr`.
#[repr(C)]
pub struct SharedPtr {
    pub object: usize,
}

/// The start of a `ShareableHandle`.
#[repr(C)]
pub struct ShareableHandle {
    /// Of the tensor in the segment that the handle names.
    pub offset: u64,
}

/// `std::vector`.
#[repr(C)]
pub struct Vector<T> {
    start: *mut T,
    end: *mut T,
    capacity_end: *mut T,
}

impl<T> Vector<T> {
    pub fn items(&mut self) -> &mut [T] {
        if self.start.is_null() {
            return &mut [];
        }
        // SAFETY: only C++ makes these, and its elements lie between the two pointers.
        unsafe {
            std::slice::from_raw_parts_mut(self.start, self.end.offset_from_unsigned(self.start))
        }
    }
}

/// `CheckpointDelta`.
#[repr(C)]
pub struct CheckpointDelta {
    pub freed: Vector<u64>,
    pub taken: Vector<DataPtr>,
}

#[repr(C)]
struct Node {
    next: *const Node,
    value: u64,
}

/// `std::unordered_set<void*>`: one list, and for each bucket the link that leads to its part.
#[repr(C)]
pub struct PointerSet {
    buckets: *const *const *const Node,
    bucket_count: usize,
    first: *const Node,
    len: usize,
    rehash_policy: [u64; 2],
    only_bucket: usize,
}

impl PointerSet {
    pub fn values(&self) -> impl Iterator<Item = u64> {
        // SAFETY: each link is null or a node of this set.
        let follow = |link: *const Node| unsafe { link.as_ref() };
        std::iter::successors(follow(self.first), move |node| follow(node.next))
            .map(|node| node.value)
    }

    /// Lends a set of `values`, which C++ may search but not change.
    pub fn with<T>(values: impl Iterator<Item = u64>, search: impl FnOnce(&Self) -> T) -> T {
        let mut nodes: Vec<Node> = values
            .map(|value| Node {
                next: null(),
                value,
            })
            .collect();
        let mut first = null();
        for node in &mut nodes {
            node.next = first;
            first = from_ref(node);
        }
        let bucket = if first.is_null() {
            null()
        } else {
            &raw const first
        };
        search(&Self {
            buckets: &raw const bucket,
            bucket_count: 1,
            first,
            len: nodes.len(),
            rehash_policy: [0; 2],
            only_bucket: 0,
        })
    }
}

/// `c10::CachingAllocator::Stat`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub current: i64,
    pub peak: i64,
    pub allocated: i64,
    pub freed: i64,
}

/// One for all blocks, one for the small and one for the large.
pub type Stats = [Stat; 3];

/// The start of `DeviceStats`.
#[repr(C)]
#[derive(Default)]
pub struct DeviceStats {
    pub allocation: Stats,
    pub segment: Stats,
    pub active: Stats,
    pub inactive_split: Stats,
    pub allocated_bytes: Stats,
    pub reserved_bytes: Stats,
    /// The active, the inactive and the requested bytes. From version 2.13, a hash map as large as
    /// one [`Stat`] comes before them.
    pub rest: [Stat; 10],
}

/// The active and the requested bytes in [`DeviceStats::rest`], if they are where they are known to be.
pub fn active_and_requested(rest: &mut [Stat; 10]) -> Option<[&mut Stats; 2]> {
    let adds_up =
        |[all, small, large]: &Stats| all.current == small.current.wrapping_add(large.current);
    let start = (0..2).find(|&start| rest[start..].as_chunks().0.iter().all(adds_up))?;
    let [active, _, requested] = rest[start..].as_chunks_mut().0 else {
        return None;
    };
    Some([active, requested])
}
