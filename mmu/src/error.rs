//! What can go wrong in placing an object.

use gpusafe_uapi::nvidia::STATUS_NO_MEMORY;
use std::io;

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("CUDA error {0}")]
pub struct CudaError(pub u32);

impl CudaError {
    /// `CUDA_ERROR_OUT_OF_MEMORY`.
    pub const OUT_OF_MEMORY: Self = Self(2);
}

/// A failure in talking to NVIDIA's kernel driver.
#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    /// The driver is not in the table of supported versions.
    #[error("NVIDIA driver {0:?} is not one that gpusafe knows")]
    UnknownVersion(String),
    /// CUDA is not initialised, or another process owns the address space.
    #[error("this process has no GPU address space of its own, as under MPS")]
    NoAddressSpace,
    /// The driver lists no such GPU.
    #[error("the driver lists no whole GPU with this UUID, as under MIG")]
    UnknownGpu,
    /// The process shares a GPU context with others.
    #[error("this process is a client of MPS")]
    Mps,
    /// The driver's handling of protected memory is not known.
    #[error("this machine is set up for confidential computing")]
    Confidential,
    /// A descriptor is not of the device that it should be.
    #[error("a descriptor that was passed is not {0}")]
    WrongDevice(&'static str),
    /// Imported memory must be imported again: another process now edits the page tables.
    #[error("the memory was imported by another process")]
    Stale,
    /// The daemon's worker stopped answering. It may yet carry out the call.
    #[error("the daemon stopped answering")]
    Interrupted,
    /// The daemon's worker will not map another allocation.
    #[error("the quota is used up")]
    OverQuota,
    /// The kernel refused a call.
    #[error("{call} failed: {cause}")]
    Os {
        /// The ioctl, or the file that was to be opened.
        call: String,
        /// The kernel's error.
        cause: io::Error,
    },
    /// The driver took an ioctl and refused what it asked.
    #[error("{call} failed with driver status {status:#x}")]
    Status {
        /// The ioctl.
        call: &'static str,
        /// Its `NV_STATUS`.
        status: u32,
    },
}

/// A failure of the allocator. After any but the first two, CUDA may still serve the request.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The GPU has no room, even with the allocator's spare memory given back.
    #[error("the GPU is out of memory")]
    OutOfMemory,
    /// The daemon's policy allows this user no more.
    #[error("the quota is used up")]
    OverQuota,
    /// The request cannot be placed, for the reason given.
    #[error("{0}")]
    Unplaceable(&'static str),
    /// One of CUDA's mapping calls failed.
    #[error(transparent)]
    Cuda(CudaError),
    /// Page-table programming failed.
    #[error(transparent)]
    Driver(DriverError),
    /// No live object starts at the address.
    #[error("no placed object starts at this address")]
    UnknownObject,
}

impl From<CudaError> for Error {
    fn from(error: CudaError) -> Self {
        match error {
            CudaError::OUT_OF_MEMORY => Self::OutOfMemory,
            other => Self::Cuda(other),
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error {
            DriverError::Status {
                status: STATUS_NO_MEMORY,
                ..
            } => Self::OutOfMemory,
            DriverError::OverQuota => Self::OverQuota,
            other => Self::Driver(other),
        }
    }
}
