//! Placement of GPU allocations behind guard pages.
//!
//! The [`Allocator`] puts each object at a random address with unmapped pages on both sides. It
//! gets memory from CUDA through [`Vmm`], and takes pages away through [`PageTables`]. The
//! [`FaultListener`] hears the accesses that then miss.
//!
//! With a [`Link`] to a daemon, a [`Placer`] there picks the addresses and edits the page tables.

mod allocator;
mod driver;
mod error;
mod interface;
mod mapper;
mod pool;
mod request;
mod service;
mod shuffle;
mod slab;
mod space;

pub use allocator::Allocator;
pub use driver::{Access, AddressSpace, Bar, Driver, Fault, FaultKind, FaultListener};
pub use error::{CudaError, DriverError, Error};
pub use interface::{APERTURE_BYTES, Aperture, Gpu, Handle, Mapping, MemoryId, PageTables, Vmm};
pub use request::{
    Backing, Granularity, Guard, PagePolicy, Piece, Placement, Policy, Request, Statistics,
};
pub use service::{Link, Pending, Placer};
