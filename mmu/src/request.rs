//! What callers ask of the allocator, and what they get back.

use crate::{Error, Gpu, Handle};
use gpusafe_uapi::address::{REGION_BYTES, WINDOW_BYTES};
use std::ops::Range;

/// The MMU's middle page size.
pub(crate) const BIG_PAGE_BYTES: u64 = 64 << 10;
/// The MMU's large page size, and the step of CUDA's mapping calls.
pub(crate) const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// Small objects share physical memory in pieces of this size.
pub(crate) const SLAB_BYTES: u64 = WINDOW_BYTES;

/// The side of an object that touches unmapped memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Guard {
    /// The object ends as near to it as its alignment allows.
    #[default]
    End,
    /// The object starts right after it.
    Start,
}

/// An object to place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Its bytes.
    pub size: u64,
    /// A power of two, at most 2 MiB.
    pub alignment: u64,
    /// The side to guard closely.
    pub guard: Guard,
    /// Whether it must share its physical memory with no other object.
    pub exclusive: bool,
}

impl Request {
    /// A request guarded at its end, and aligned as linear textures need.
    pub fn new(size: u64) -> Self {
        Self {
            size,
            alignment: 512,
            guard: Guard::End,
            exclusive: false,
        }
    }

    /// The size rounded up to the alignment, if the request is one that can be placed.
    pub(crate) fn extent(&self) -> Result<u64, Error> {
        if !self.alignment.is_power_of_two() || self.alignment > HUGE_PAGE_BYTES {
            return Err(Error::Unplaceable(
                "the alignment is not a power of two up to 2 MiB",
            ));
        }
        match self.size {
            0 => Err(Error::Unplaceable("the object is empty")),
            REGION_BYTES.. => Err(Error::Unplaceable("the object is larger than any slot")),
            size => Ok(size.next_multiple_of(self.alignment)),
        }
    }

    /// The first or last `bytes` of `room`, whichever lies on the guarded side.
    pub(crate) fn guarded_part(&self, room: &Range<u64>, bytes: u64) -> Range<u64> {
        match self.guard {
            Guard::End => room.end - bytes..room.end,
            Guard::Start => room.start..room.start + bytes,
        }
    }
}

/// Where an object lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Its first byte.
    pub base: u64,
    /// Its bytes, as requested.
    pub size: u64,
    /// The pages that are its alone. The page before and the page after lie in the same slot.
    pub mapped: Range<u64>,
}

/// Physical memory that CUDA maps as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Where it lies.
    pub gpu: Gpu,
    /// CUDA's name for it.
    pub handle: Handle,
    /// Its size.
    pub bytes: u64,
}

/// The physical memory behind an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backing {
    /// It stays the allocator's.
    pub piece: Piece,
    /// Where CUDA believes that the whole piece is mapped.
    pub start: u64,
    /// Whether the piece holds this object alone.
    pub exclusive: bool,
}

/// How the pages of an object in a slab are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PagePolicy {
    /// One mapping, so 4 KiB pages unless the size is a multiple of 64 KiB. Quickest to allocate.
    Single,
    /// 64 KiB pages where they fit, and 4 KiB pages at the edges.
    Split,
}

/// The trade between memory, the time to allocate and the speed of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// How objects in slabs are paged.
    pub pages: PagePolicy,
    /// Larger objects get memory of their own, in 2 MiB pages. At most 1 MiB counts.
    pub largest_shared: u64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            pages: PagePolicy::Split,
            largest_shared: SLAB_BYTES / 2,
        }
    }
}

/// How closely unmapped memory surrounds objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Granularity {
    /// In steps of 4 KiB.
    Page,
    /// In steps of 2 MiB, so not between small objects, for the reason given.
    Coarse(String),
}

/// What the allocator holds, over all devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Live objects.
    pub objects: u64,
    /// The sum of their sizes.
    pub requested_bytes: u64,
    /// GPU memory taken from CUDA, without page tables.
    pub physical_bytes: u64,
    /// Mappings made through CUDA.
    pub windows: u64,
}
