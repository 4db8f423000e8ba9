//! What the host knows of a checked kernel, whether its checks went into PTX or machine code.

mod names;

use serde::{Deserialize, Serialize};

pub use names::{is_name_in_module, name_in_module};

/// A place in a packed parameter buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Param {
    /// Bytes from the start of the buffer.
    pub offset: u32,
    /// Size in bytes.
    pub size: u32,
}

/// Memory instructions by how they are checked. Each counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// In bounds for every launch, so without a check.
    pub safe: u32,
    /// Checked where they stand.
    pub checked: u32,
    /// Covered by one test before their loop.
    pub hoisted: u32,
    /// Not understood, or checked only in part.
    pub unchecked: u32,
    /// Those of `checked` and `hoisted` that a proof at launch can remove.
    pub provable: u32,
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            safe: sum.safe + part.safe,
            checked: sum.checked + part.checked,
            hoisted: sum.hoisted + part.hoisted,
            unchecked: sum.unchecked + part.unchecked,
            provable: sum.provable + part.provable,
        })
    }
}

/// A checked instruction.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Site {
    /// Mangled name of the kernel or device function that holds it.
    pub function: String,
    /// The kernels that can reach it, by their index in its module's plan.
    pub kernels: Vec<u32>,
    /// What it does to memory.
    pub operation: Operation,
    /// Its source line, then the lines it was inlined at. Empty without line information.
    pub lines: Vec<SourceLine>,
    /// Mangled name of the variable that its pointer comes from, if that is known statically.
    pub object: Option<String>,
    /// Where it lies in the original machine code of `function`, if that is what was checked.
    pub offset: Option<u32>,
}

/// What an instruction does to memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// Loads.
    #[default]
    Read,
    /// Stores.
    Write,
    /// Loads and stores in one step.
    Atomic,
    /// Calls in-kernel `free`.
    Free,
}

/// A line of the program's source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceLine {
    /// Path as the compiler recorded it.
    pub file: String,
    /// Line number, from 1.
    pub line: u32,
}

/// One launch, as the program asked for it.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub dynamic_shared: u32,
    /// The original parameters, each at its [`Param::offset`].
    pub params: &'a [u8],
    /// It may find objects in the gaps of a window: those of a pool there, or later ones, whose
    /// distance it loads from memory.
    pub meets_unknown: bool,
}

/// The object that a pointer argument belongs to. The pointer may lie outside it, as a 1-based
/// or end pointer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolved {
    /// A live object.
    Live {
        /// Its first byte.
        base: u64,
        /// Its size.
        size: u64,
        /// Those that the pointer may be meant for, if it is a biased one.
        neighbours: Neighbours,
    },
    /// A freed object, or (with base zero) no object at all: null, or gpusafe's unmapped space.
    Dead {
        /// Its first byte.
        base: u64,
        /// As for a live one.
        neighbours: Neighbours,
    },
    /// Memory that the host does not know, perhaps the device heap; or not a pointer.
    Unknown,
}

/// What lies around the object of a pointer. Where others lie at distances that are not random, as an
/// array's chunks may, even the object's base may be `chunk - first` for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbours {
    /// Anything. Only its base is sure to mean itself.
    Any,
    /// Nothing that a 32-bit index reaches. This is told only of a pointer into its middle.
    OutOfReach,
    /// Objects that kernels can look up, though the tables may tell of other times than the launch's.
    /// The gaps are endless only for a pointer to the start of an object that has no live one beside it in its window.
    Chunks(Gaps),
    /// Objects that kernels cannot tell from the space between them: a pool's, or a graph's allocations that overlap.
    Pooled(Gaps),
}

impl Neighbours {
    /// How far they are, if the host has measured that.
    #[inline]
    pub fn gaps(self) -> Option<Gaps> {
        match self {
            Self::Chunks(gaps) | Self::Pooled(gaps) => Some(gaps),
            Self::Any | Self::OutOfReach => None,
        }
    }
}

/// The bytes on each side of an object that no live one has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gaps {
    /// Before its first byte.
    pub below: u32,
    /// After its last byte; for a freed object, from its first on.
    pub above: u32,
}

impl Gaps {
    /// No live object lies within reach.
    pub const ENDLESS: Self = Self::both(u32::MAX);

    /// The same on both sides.
    pub const fn both(bytes: u32) -> Self {
        Self {
            below: bytes,
            above: bytes,
        }
    }

    /// What a side that ends after so many `bytes` is given as.
    #[inline]
    pub fn side(bytes: u64) -> u32 {
        u32::try_from(bytes).unwrap_or(u32::MAX).min(u32::MAX - 1)
    }

    /// The narrower on each side.
    #[must_use]
    #[inline]
    pub fn min(self, other: Self) -> Self {
        Self {
            below: self.below.min(other.below),
            above: self.above.min(other.above),
        }
    }
}

impl Resolved {
    /// A live object whose base is sure to mean itself.
    pub const fn live(base: u64, size: u64) -> Self {
        Self::Live {
            base,
            size,
            neighbours: Neighbours::Any,
        }
    }

    /// Likewise a freed one.
    pub const fn dead(base: u64) -> Self {
        Self::Dead {
            base,
            neighbours: Neighbours::Any,
        }
    }

    /// What lies around it.
    #[inline]
    pub fn neighbours(self) -> Neighbours {
        match self {
            Self::Live { neighbours, .. } | Self::Dead { neighbours, .. } => neighbours,
            Self::Unknown => Neighbours::Any,
        }
    }

    /// The same object, among `others`.
    #[must_use]
    #[inline]
    pub fn among(mut self, others: Neighbours) -> Self {
        if let Self::Live { neighbours, .. } | Self::Dead { neighbours, .. } = &mut self {
            *neighbours = others;
        }
        self
    }
}
