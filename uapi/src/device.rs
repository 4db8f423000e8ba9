//! The memory that instrumented kernels share with the runtime.
//!
//! The runtime maps one [`Metadata`] block of host memory into every context, at an address that
//! is compiled into the checks. Its [`Tables`] are read-only to kernels and always current, but
//! each read crosses the PCIe bus, so only the cold path uses them. The hot path reads a copy in
//! GPU memory ([`Env::tables`]). That copy may lag, so it may pass an access but never condemn one.

pub mod canvas;
pub mod shadow;
pub mod unwritten;

use crate::address::{CLASS_SHIFT, SLOT_INDEX_BITS};

/// Where [`Metadata`] lives, unless the program already uses that address.
pub const DEFAULT_METADATA_ADDRESS: u64 = 37 << CLASS_SHIFT;

/// All that kernels and the runtime share through host memory.
#[repr(C)]
pub struct Metadata {
    /// Written by the runtime, read by kernels.
    pub tables: Tables,
    /// Written by kernels, read by the runtime.
    pub log: Log,
}

/// The bounds of one object. All zero in an unused entry.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// Address of the first byte.
    pub base: u64,
    /// Size in bytes, with [`Entry::DEAD`] set if no access is legal.
    pub size: u64,
}

impl Entry {
    /// Marks a freed object or a redzone. Read as signed, such a size is negative.
    pub const DEAD: u64 = 1 << 63;
    /// Set in the base of an object that has parts, so that no inline lookup matches it.
    pub const PARTS: u64 = 1 << 63;
    /// With [`Entry::PARTS`], the size holds from this bit up where the object's shadow starts, in
    /// [`shadow::UNIT_BYTES`]. Zero there means that only the host knows the parts.
    pub const SHADOW_SHIFT: u32 = 40;

    /// Set with [`Entry::PARTS`] in the entry of a window, whose objects are in a [`ListHeader`]'s
    /// list. The size then holds where that list is, from the start of the tables.
    pub const LIST: u64 = 1 << 62;

    /// In a list, the size of a freed object may have a stamp from this bit up, which is never zero.
    /// The entry counts until [`TablesHeader::passed`] has reached its size, going round.
    pub const STAMP_SHIFT: u32 = 40;
    /// The bits of a size below its stamp.
    pub const UNSTAMPED: u64 = (1 << Self::STAMP_SHIFT) - 1;

    /// The entry of a window, with its list at `offset`.
    pub const fn with_list(self, offset: u64) -> Self {
        let Self { base, size } = self.with_parts(offset);
        Self {
            base: base | Self::LIST,
            size,
        }
    }

    /// The entry of an object that has parts, with its shadow at `offset`.
    pub const fn with_parts(self, offset: u64) -> Self {
        Self {
            base: self.base | Self::PARTS,
            size: self.size | (offset / shadow::UNIT_BYTES) << Self::SHADOW_SHIFT,
        }
    }
}

impl From<std::ops::Range<u64>> for Entry {
    fn from(bytes: std::ops::Range<u64>) -> Self {
        Self {
            base: bytes.start,
            size: bytes.end - bytes.start,
        }
    }
}

/// The start of a window's list. [`Entry`]s follow, sorted and disjoint. They cover the window's
/// live objects, and the freed ones that queued kernels may still use.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default)]
pub struct ListHeader {
    /// Odd while the runtime changes the list. A miss counts if this was even and unchanged.
    pub version: u32,
    /// Entries in use.
    pub count: u32,
    /// Non-zero if all of the window is mapped, and not only the pieces that its objects have needed.
    pub is_whole: u32,
}

/// Where the lists may lie, from the start of the tables or of their copy. Kernels can read as much
/// of that as is in use.
pub const LISTS: std::ops::Range<u64> = 7 << 20..256 << 20;

const _: () = assert!(size_of::<Metadata>() as u64 <= LISTS.start);

/// Live objects of one window are at least twice this far apart. So whatever is this near to one
/// of them is meant for it.
pub const TAG_REACH_BYTES: u32 = 256;

/// Only in an object this large can a 32-bit offset wrap.
pub const WRAPPING_BYTES: u64 = 1 << 31;

/// Entries in [`Tables::arrivals`]. A power of two.
pub const ARRIVALS: usize = 256;

/// Entries in [`Tables::foreign`]: with what comes before, they fill 2 MiB.
pub const FOREIGN_ENTRIES: usize =
    ((2 << 20) - size_of::<TablesHeader>()) / size_of::<Entry>() - ARRIVALS;

/// The bounds of every object in global memory that the host knows.
#[repr(C)]
pub struct Tables {
    /// Settings, and the state of `foreign`.
    pub header: TablesHeader,
    /// A ring of the last ranges that pools handed out while kernels were reading the shadow. Those
    /// kernels may come to use them, though their shadow knows nothing of it.
    pub arrivals: [Entry; ARRIVALS],
    /// Objects that gpusafe did not place (managed, pinned, symbols, ranges that the program maps),
    /// sorted by base and disjoint.
    pub foreign: [Entry; FOREIGN_ENTRIES],
    /// Placed objects, by [`crate::address::table_index`].
    pub slots: [Entry; 1 << SLOT_INDEX_BITS],
}

/// The first bytes of [`Tables`].
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug, Default)]
pub struct TablesHeader {
    /// Bit `c` is set if gpusafe owns the region of class `c`. There, an address in no live
    /// object is a finding. Other regions hold foreign or untracked memory.
    pub owned_classes: u64,
    /// Non-zero if leaving the root's object for any other live object is a finding.
    pub strict: u32,
    /// Odd while the runtime changes `foreign`. A search counts if this was even and unchanged.
    pub foreign_version: u32,
    /// Entries of `foreign` in use.
    pub foreign_count: u32,
    /// Non-zero once the host may give a launch the bounds of a part of an object, which a pool
    /// handed out.
    pub pools: u32,
    /// No other live part has ever come closer to a part than so many bytes. At most [`TAG_REACH_BYTES`].
    pub pool_gap: u32,
    /// Non-zero while kernels of different streams would need different shadows.
    pub shadow_paused: u32,
    /// Where kernels read the [`shadow`].
    pub shadow: u64,
    /// The [`Env::tables`] of the kernels that may read it, or zero.
    pub shadow_reader: u64,
    /// Entries ever put into [`Tables::arrivals`].
    pub arrivals: u32,
    /// How many of those came before all launches that may still read the shadow.
    pub arrivals_settled: u32,
    /// Non-zero once there is a pool whose bytes between its parts the program may use.
    pub gaps_in_use: u32,
    /// The last [stamp](Entry::STAMP_SHIFT) that a stream has come to, with all bits set below it.
    /// No kernel from there on may use an object that has this stamp, or an earlier one.
    pub passed: u64,
}

const _: () = assert!(std::mem::offset_of!(TablesHeader, shadow) % 16 == 0);

/// What differs between contexts: a constant variable of each module that needs it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Env {
    /// The [`Tables`] for hot lookups. Starts as the host's; the runtime points it at the GPU's copy.
    pub tables: u64,
    /// The context's device heap, or zero.
    pub heap: u64,
}

/// Records in [`Log::records`].
pub const LOG_RECORDS: usize = 1024;

/// Counters in [`Log::hits`]. A power of two.
pub const HIT_COUNTERS: usize = 1 << 16;

/// The counter in [`Log::hits`] of a site in the machine code that has this tag.
pub const fn hit_counter(tag: u64, site: u32) -> usize {
    let [low, high, ..] = tag.wrapping_add(site as u64).to_le_bytes();
    u16::from_le_bytes([low, high]) as usize % HIT_COUNTERS
}

/// Addresses below this are a null pointer with an offset.
pub const NULL_BYTES: u64 = 64 << 10;
/// No address is as high as this.
pub const ADDRESS_LIMIT: u64 = 1 << 57;
/// Every object is mapped up to a multiple of this, so an aligned vector that starts in it cannot fault.
pub const VECTOR_BYTES: u64 = 16;
/// Untracked memory this close to a pointer's object is an overflow, whatever the offset was made of.
pub const NEAR_BYTES: u64 = 1 << 20;

/// A ring of findings. A site writes one record, at its first failure since the runtime last
/// set its count back.
#[repr(C, align(4096))]
pub struct Log {
    /// Tickets handed out. Ticket `t` owns `records[t % LOG_RECORDS]`.
    pub tickets: u32,
    /// Non-zero if a thread traps once it has written a record that is sure to be a finding. As with
    /// a fault, no later kernel then runs.
    pub traps: u32,
    /// Non-zero if in-kernel `malloc` is left to CUDA, since its blocks might come to CUDA's own `free`.
    pub native_malloc: u32,
    /// Non-zero if an access was let through for what only the host's tables said, of an object that the
    /// launch's copy lacks or of another in its pointer's window. They also tell of other launches' objects.
    pub excused: u32,
    /// The ring.
    pub records: [Record; LOG_RECORDS],
    /// Failures at the sites in machine code, by [`hit_counter`].
    pub hits: [u32; HIT_COUNTERS],
    /// Non-zero where a kernel has stored [`unwritten::PATTERN`].
    pub stored: [u8; unwritten::STORED_MARKS],
    /// A ring of numbers that streams write as they come by.
    pub progress: [u64; PROGRESS_MARKS],
    /// The first assertion that failed.
    pub assertion: Assertion,
}

/// Entries in [`Log::progress`].
pub const PROGRESS_MARKS: usize = 2048;

/// The most that is kept of an assertion's text, and of its file's name.
pub const ASSERTION_TEXT_BYTES: usize = 512;

/// A call of `__assertfail`, which ends the context. The thread that finds `claims` zero fills in the
/// rest. The others wait a while for `is_written`, before they make their own calls.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug)]
pub struct Assertion {
    /// Each failing thread or warp adds one.
    pub claims: u32,
    /// Set last, after a system-wide fence.
    pub is_written: u32,
    /// As [`Record::module`].
    pub module: u64,
    /// One more than [`Record::launch`], or zero if that is not known.
    pub launch: u64,
    /// `threadIdx`.
    pub thread: [u32; 3],
    /// `blockIdx`.
    pub block: [u32; 3],
    /// The line in `file`.
    pub line: u32,
    /// What was asserted, up to a zero byte if there is room for one.
    pub message: [u8; ASSERTION_TEXT_BYTES],
    /// Likewise, the source file.
    pub file: [u8; ASSERTION_TEXT_BYTES],
}

/// One failed check.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The ticket plus one, stored last and after a system-wide fence.
    pub sequence: u32,
    /// Index of the site in its module's plan.
    pub site: u32,
    /// The tag that the module was instrumented with.
    pub module: u64,
    /// First byte of the access, in the address space that `space` names.
    pub address: u64,
    /// Bytes accessed.
    pub length: u64,
    /// First byte of the object that the pointer came from, in the same space; zero with
    /// `object_size` if unknown.
    pub object_base: u64,
    /// Size of that object. Zero for a freed global object, which the host knows by its base.
    pub object_size: u64,
    /// `threadIdx`.
    pub thread: [u32; 3],
    /// `blockIdx`.
    pub block: [u32; 3],
    /// A [`Cause`].
    pub cause: u32,
    /// A [`Space`].
    pub space: u32,
    /// The number that the host gave the launch with its bounds. Checks in PTX know it only for reads
    /// of unwritten memory in a kernel's own code, and else write [`Record::UNKNOWN_LAUNCH`].
    pub launch: u64,
}

impl Record {
    /// The function that made the record was given no number.
    pub const UNKNOWN_LAUNCH: u64 = u64::MAX;
}

/// Defines an enum that crosses the bus as a `u32`, and its checked way back.
macro_rules! wire_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$vdoc:meta])* $variant:ident = $value:literal,)* }) => {
        $(#[$doc])*
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($(#[$vdoc])* $variant = $value,)* }

        impl $name {
            /// The variant with this value.
            pub const fn from_wire(value: u32) -> Option<Self> {
                match value { $($value => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

wire_enum! {
    /// Why a check failed.
    Cause {
        /// Not inside a live object. In global memory the host tells overflow from use after free.
        Bounds = 0,
        /// The address is not a multiple of the access size.
        Misaligned = 1,
        /// The pointer's stack frame has returned.
        UseAfterReturn = 2,
        /// The device-heap object was freed.
        UseAfterFree = 3,
        /// In-kernel `free` of a freed object.
        DoubleFree = 4,
        /// In-kernel `free` of something that `malloc` did not return.
        InvalidFree = 5,
        /// A device-heap header no longer matches its key.
        CorruptHeader = 6,
        /// In untracked memory just beside an object. It is a finding only if that is padding.
        Beside = 7,
        /// The bytes read lie in a word that holds [`unwritten::PATTERN`], as does the other half of
        /// its aligned eight bytes. The record has the first of them, and needs no object in global memory.
        Unwritten = 8,
        /// Likewise, but the other half does not.
        UnwrittenWord = 9,
    }
}

wire_enum! {
    /// The memory that an access went to.
    Space {
        /// Memory that the host allocated, and `__device__` variables.
        Global = 0,
        /// A block's shared memory.
        Shared = 1,
        /// A thread's stack.
        Local = 2,
        /// `__constant__` variables.
        Constant = 3,
        /// Memory from in-kernel `malloc`.
        Heap = 4,
    }
}
