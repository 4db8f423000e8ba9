//! What this crate needs of CUDA, besides the mapping calls of [`gpusafe_mmu::Vmm`].

use std::ops::Range;

use gpusafe_mmu::Gpu;

/// A `CUcontext`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ContextHandle(pub usize);

/// A `CUstream`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    /// What stream zero means to the `_ptsz` and `_ptds` entry points.
    pub const PER_THREAD: Self = Self(2);

    /// Whether it is the one that CUDA orders with all streams that are not made non-blocking.
    pub fn is_legacy(self) -> bool {
        self.0 <= 1
    }
}

/// A `CUevent`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Event(pub usize);

/// A `CUmemoryPool`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pool(pub usize);

/// Names a stream for the life of the process, which its handle does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub u64);

/// A stream that is being given work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamInfo {
    /// Which it is.
    pub id: StreamId,
    /// What calls name it by.
    pub handle: Stream,
    /// The context that it was made in.
    pub context: ContextHandle,
    /// That context, or the one that it is a share of.
    pub parent: ContextHandle,
}

/// None of these calls waits for the program's work, or disturbs a capture.
pub trait Driver: Send + Sync {
    /// Whether `stream` is known to have done all its work, and the findings of that are reported.
    fn is_idle(&self, stream: StreamInfo) -> bool;
    /// Records `event`, or else a new one, in `stream`.
    fn record(&self, stream: StreamInfo, event: Option<Event>) -> Option<Event>;
    /// As [`Driver::is_idle`], for the work before an event.
    fn has_fired(&self, event: Event) -> bool;
    /// Holds the later work of `stream` back until `event` has fired.
    fn order_after(&self, stream: StreamInfo, event: Event) -> bool;
    /// Has `stream` store `value` at `offset` in the kernels' tables.
    fn store_in_tables(&self, stream: StreamInfo, offset: u64, value: u64);
    /// Lets kernels read the first `bytes` of the tables, and of each copy of them.
    fn grow_tables(&self, bytes: u64) -> bool;
    /// A stream on `device` that is not the program's.
    fn own_stream(&self, device: i32) -> Option<StreamInfo>;
    /// Copies `bytes` from `address` on `device`, through yet another stream. Unlike the other calls, it may wait for the
    /// program's work, once streams share the hardware's queues.
    fn read(&self, device: i32, address: u64, bytes: &mut [u8]) -> bool;
    /// Has `stream` copy each run of bytes to its address.
    fn write_in(&self, stream: StreamInfo, runs: &[(u64, Vec<u8>)]) -> bool;
    /// Has it copy the bytes at `from` to the address `to`.
    fn copy_in(&self, stream: StreamInfo, to: u64, from: Range<u64>) -> bool;
    /// Has it call `function`, and wait for that. `function` must not call CUDA.
    fn call_in(&self, stream: StreamInfo, function: Box<dyn FnOnce() + Send>) -> bool;
    /// Unmaps what [`gpusafe_mmu::Allocator::pages_of`] gave, with no lock and no call to CUDA.
    fn unmap(&self, gpu: Gpu, pages: Range<u64>);
}
