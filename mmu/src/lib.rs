//! Placement of GPU allocations behind guard pages.
//!
//! The [`Allocator`] puts each object at a random address with unmapped pages on both sides. It
//! gets memory from CUDA through [`Vmm`], and takes pages away through [`PageTables`]. The
//! [`FaultListener`] hears the accesses that then miss.

mod allocator;
mod driver;
mod error;
mod interface;
mod mapper;
mod pool;
mod request;
mod shuffle;
mod slab;
mod space;

pub use allocator::Allocator;
pub use driver::{Access, Driver, Fault, FaultKind, FaultListener};
pub use error::{CudaError, DriverError, Error};
pub use interface::{Gpu, Handle, Mapping, MemoryId, PageTables, Vmm};
pub use request::{
    Backing, Granularity, Guard, PagePolicy, Placement, Policy, Request, Statistics,
};
