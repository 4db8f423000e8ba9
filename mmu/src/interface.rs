//! The ways in which the allocator acts on a GPU: CUDA's mapping calls, page tables, and the host's aperture.

use crate::{CudaError, DriverError};
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

/// A device, as CUDA and the kernel driver each name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// CUDA's device number.
    pub ordinal: i32,
    /// From `cuDeviceGetUuid_v2`.
    pub uuid: [u8; 16],
}

/// A `CUmemGenericAllocationHandle`: physical memory that CUDA can map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

/// Physical memory that [`PageTables`] or an [`Aperture`] has taken in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryId(pub u32);

/// Pages to map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Their addresses.
    pub pages: Range<u64>,
    /// The memory behind them.
    pub memory: MemoryId,
    /// Where the first page lies in that memory.
    pub offset: u64,
    /// Whether kernels may write to them.
    pub writable: bool,
}

/// CUDA's virtual memory management calls, which work in steps of 2 MiB.
pub trait Vmm {
    /// Reserves exactly this range. False, with nothing reserved, if it is taken.
    fn reserve(&self, address: u64, bytes: u64) -> Result<bool, CudaError>;
    /// `cuMemCreate`, of memory that can be exported to a file descriptor.
    fn create(&self, ordinal: i32, bytes: u64) -> Result<Handle, CudaError>;
    /// `cuMemRelease`.
    fn release(&self, handle: Handle) -> Result<(), CudaError>;
    /// `cuMemMap`, of the whole handle.
    fn map(&self, address: u64, bytes: u64, handle: Handle) -> Result<(), CudaError>;
    /// `cuMemSetAccess`: read and write, or none.
    fn set_access(
        &self,
        address: u64,
        bytes: u64,
        ordinal: i32,
        allow: bool,
    ) -> Result<(), CudaError>;
    /// `cuMemUnmap`.
    fn unmap(&self, address: u64, bytes: u64) -> Result<(), CudaError>;
    /// `cuMemExportToShareableHandle`.
    fn export(&self, handle: Handle) -> Result<OwnedFd, CudaError>;
}

/// Edits one process's GPU page tables in steps of 4 KiB, inside ranges that CUDA has mapped.
///
/// Only plain numbers and file descriptors cross it, so another process can serve it.
pub trait PageTables: Send {
    /// Takes in memory that [`Vmm::export`] gave.
    fn import(&mut self, gpu: Gpu, exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError>;
    /// Lets go of imported memory.
    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError>;
    /// Maps pages, of the largest size that their range and offset allow.
    fn map(&mut self, gpu: Gpu, mapping: Mapping) -> Result<(), DriverError>;
    /// Makes the mappings in order, up to the first that fails.
    fn map_all(&mut self, gpu: Gpu, mappings: &[Mapping]) -> Result<(), DriverError> {
        (mappings.iter()).try_for_each(|mapping| self.map(gpu, mapping.clone()))
    }
    /// Unmaps `pages`, which must not cut through a page in use.
    fn unmap(&mut self, gpu: Gpu, pages: Range<u64>) -> Result<(), DriverError>;
}

/// No read or write of an [`Aperture`] crosses a multiple of this.
pub const APERTURE_BYTES: u64 = 2 << 20;

/// Lets the host reach GPU memory by itself. A copy of CUDA's would need one of the hardware's queues, where it
/// may stand behind the program's work.
pub trait Aperture: Send {
    /// Takes in memory that [`Vmm::export`] gave.
    fn import(&mut self, gpu: Gpu, exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError>;
    /// Lets go of imported memory.
    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError>;
    /// Fills `bytes` with those of `memory` from `offset` on.
    fn read(
        &mut self,
        memory: (Gpu, MemoryId),
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<(), DriverError>;
    /// Puts `bytes` there. They have arrived when it returns.
    fn write(
        &mut self,
        memory: (Gpu, MemoryId),
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DriverError>;
}
