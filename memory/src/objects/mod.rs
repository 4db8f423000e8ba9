//! The objects in global memory that the host knows, live and freed. Makes no CUDA call.

mod carved;
mod extents;
mod graphed;
mod lists;
mod registry;
mod shadows;
mod snapshots;
mod tables;
#[cfg(test)]
mod tests;
mod windows;

use std::ops::Range;
use std::sync::Arc;

use gpusafe_plan::Resolved;
use gpusafe_stacks::StackId;

pub use extents::Extents;
pub use lists::TablesFull;
pub use registry::Registry;
pub use tables::TableWriter;

use crate::driver::{ContextHandle, Pool};

/// Kernels can read so much of the tables from the start.
pub const INITIAL_TABLE_BYTES: u64 = 8 << 20;

/// As far as a 32-bit index of 16-byte elements reaches.
const INDEX_REACH: u64 = 1 << 36;

/// Where an object came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// `cudaMalloc`.
    Device,
    /// `cudaMallocPitch`.
    Pitched,
    /// `cudaMallocAsync`, from this pool.
    StreamOrdered(Pool),
    /// An allocation node of a graph. Kernels find it by [`Registry::add_node`], whether it is live or not.
    Graph,
    /// `cudaMallocManaged`.
    Managed,
    /// `cudaMallocHost`.
    Pinned,
    /// `cudaHostRegister`.
    Registered,
    /// A range that the program mapped itself.
    Mapped {
        /// The end of its reservation, up to which it can grow.
        limit: u64,
    },
    /// Another process's allocation.
    Imported,
    /// A part of another object, which the program's own pool handed out.
    Pooled,
    /// A framework's tensor, at another address for a block of one of its segments.
    Tensor(Framework),
    /// A variable of a module, by mangled name.
    Variable(Arc<str>),
}

/// Whose cache a tensor is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    /// Its graphs have pools of their own.
    PyTorch,
    /// Its graphs use the pools that other arrays do.
    CuPy,
}

impl Source {
    /// Whether a framework has cut such objects from its cache.
    #[inline]
    pub fn is_tensor(&self) -> bool {
        matches!(self, Self::Tensor(_))
    }

    /// The call that makes such objects, as most programs spell it.
    pub fn allocator(&self) -> Option<&'static str> {
        Some(match self {
            Self::Device => "cudaMalloc",
            Self::Pitched => "cudaMallocPitch",
            Self::StreamOrdered(_) => "cudaMallocAsync",
            Self::Graph => "a graph's allocation node",
            Self::Managed => "cudaMallocManaged",
            Self::Pinned => "cudaMallocHost",
            Self::Registered => "cudaHostRegister",
            Self::Mapped { .. } => "cuMemMap",
            Self::Imported => "cudaIpcOpenMemHandle",
            Self::Pooled => "a pool",
            Self::Tensor(Framework::PyTorch) => "PyTorch",
            Self::Tensor(Framework::CuPy) => "CuPy",
            Self::Variable(_) => return None,
        })
    }

    /// Whether the program asked for this memory and is expected to free it.
    pub fn is_allocation(&self) -> bool {
        matches!(
            self,
            Self::Device | Self::Pitched | Self::StreamOrdered(_) | Self::Managed | Self::Pinned
        )
    }
}

/// Whether an object may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It may.
    Live,
    /// Not by later calls. Work that was queued before may, until the timeline has passed that.
    Freed(StackId),
    /// Freed with its context. Programs often free such memory again, from destructors.
    Destroyed(StackId),
}

/// An allocation, a mapped range or a variable.
#[derive(Clone, Debug)]
pub struct Object {
    /// Its first byte.
    pub base: u64,
    /// Its bytes, as the program asked for them.
    pub size: u64,
    /// The addresses that no other object can have: the object and its slack or padding.
    pub extent: Range<u64>,
    /// What made it.
    pub source: Source,
    /// Whether it has been freed, and where.
    pub state: State,
    /// gpusafe chose its address, and gave it guard pages or a tag.
    pub placed: bool,
    /// Graphs may use it after its free, so it lasts as long as its memory.
    pub permanent: bool,
    /// The context that it dies with, if any.
    pub context: Option<ContextHandle>,
    /// The ordinal of its GPU.
    pub device: i32,
    /// Where it was made.
    pub allocated: StackId,
    /// Its generation: greater than that of every earlier object. The registry sets it.
    pub id: u64,
    /// The timeline's position when it was made. The registry sets it.
    pub born: u64,
    /// Likewise when it was freed, or zero.
    pub died: u64,
}

impl Object {
    /// A live object at an address that gpusafe did not choose.
    pub fn new(base: u64, size: u64, source: Source, allocated: StackId) -> Self {
        Self {
            base,
            size,
            extent: base..base.saturating_add(size),
            source,
            state: State::Live,
            placed: false,
            permanent: false,
            context: None,
            device: 0,
            allocated,
            id: 0,
            born: 0,
            died: 0,
        }
    }

    /// The address after its last byte.
    pub fn end(&self) -> u64 {
        self.base.saturating_add(self.size)
    }

    /// Whether calls may use it.
    pub fn is_live(&self) -> bool {
        self.state == State::Live
    }

    /// Whether its addresses go to other objects in an order that the host cannot follow, so that
    /// kernels know it by [`Registry::add_node`].
    pub fn is_node(&self) -> bool {
        !self.placed && matches!(self.source, Source::Graph | Source::StreamOrdered(_))
    }

    /// What a launch is told about a pointer into it.
    pub fn resolved(&self) -> Resolved {
        if self.is_live() {
            Resolved::live(self.base, self.size)
        } else {
            Resolved::dead(self.base)
        }
    }

    /// Whether `length` bytes at `address` are all inside it.
    pub fn holds(&self, address: u64, length: u64) -> bool {
        address
            .checked_sub(self.base)
            .and_then(|offset| offset.checked_add(length))
            .is_some_and(|end| end <= self.size)
    }

    /// Bytes between it and `address`; zero inside it and at its end.
    pub fn distance(&self, address: u64) -> u64 {
        self.base
            .saturating_sub(address)
            .max(address.saturating_sub(self.end()))
    }
}
