//! Expands the PTX templates, and holds the constants that they name.
//!
//! A template is PTX with `${NAME}` for a value, `#include FILE` for a shared fragment, and
//! `#if NAME` ... `#end` around lines that count only if that value is not empty.

use std::fmt::Write;
use std::mem::offset_of;

use gpusafe_uapi::address;
use gpusafe_uapi::device::shadow::{self, Stroke};
use gpusafe_uapi::device::unwritten;
use gpusafe_uapi::device::{
    self, Assertion, Cause, Entry, Env, ListHeader, Log, Record, Space, Tables,
};
use gpusafe_uapi::heap::{self, Block, Heap, Page};

use super::shared::List;
use super::unwritten::Match;
use super::{MAX_BIAS_BYTES, RESERVED_SHARED_BYTES, SPACE_BYTES};

/// What lies at an address. Templates rely on the order: placed memory first, the heap last.
enum Kind {
    /// Null, no valid address, or a class region outside every object's slot.
    Nothing,
    /// An entry in a window's list, which may cover more than one object.
    Tagged,
    Placed,
    Foreign,
    Untracked,
    /// Allocation nodes that share addresses, which only [`Source::Copy`] takes for one object.
    Overlapping,
    /// A live pooled object. Only [`Source::Copy`] tells it from its pool.
    Part,
    /// Likewise one that has been released.
    Released,
    Shared,
    Local,
    Heap,
    /// A live heap block whose header was overwritten.
    Corrupt,
}

/// Which tables to read.
enum Source {
    /// The copy in GPU memory.
    Copy,
    /// The host's, through the cache.
    Cached,
    /// The host's, as they are now.
    Host,
}

/// The fields of the word that describes a site to `verdict` and `record`.
pub(super) struct Flag;

impl Flag {
    /// A [`Space`]. Generic addresses count as global.
    const SPACE: u32 = 7;
    pub const EXACT: u32 = 8;
    pub const AMBIGUOUS: u32 = 16;
    pub const FATAL: u32 = 32;
    pub const GIVEN: u32 = 64;
    /// The pointer was looked up, or the host doubts it. So it may be meant for another.
    pub const BIASED: u32 = 128;
    /// The host has said that the pointer cannot be meant for anything else at this address.
    pub const IN_ZONE: u32 = 256;
    /// Above this lie the address bits that must be zero.
    pub const ALIGN_SHIFT: u32 = 9;
}

/// A pointer to a local array that may outlive its frame. The low word is the local address plus
/// `BIAS`. The high word holds, from the top: `MARK`, where the [`Descriptor`] is, and the epoch.
struct Tag;

impl Tag {
    /// No valid address has these top bits.
    const MARK: u32 = 0b101;
    const MARK_SHIFT: u32 = 29;
    const MARK_BITS: u32 = Self::MARK << Self::MARK_SHIFT;
    const EPOCH_BITS: u32 = 14;
    const EPOCH_MASK: u32 = (1 << Self::EPOCH_BITS) - 1;
    /// Keeps pointer arithmetic from carrying into the high word.
    const BIAS: u32 = 1 << 31;
    /// The largest stack that a thread can have.
    const STACK_BYTES: u32 = 1 << (Self::MARK_SHIFT - Self::EPOCH_BITS + Descriptor::ALIGN_BITS);
}

/// Four words in the frame of a tagged array: the complement of its tag (so that no stray copy of
/// the pointer passes for one) or zero after return, its local address, its size, and for
/// an `alloca` the descriptor before it.
pub(crate) struct Descriptor;

impl Descriptor {
    const ALIGN_BITS: u32 = 4;
    pub const BYTES: u32 = 1 << Self::ALIGN_BITS;
}

/// The arguments of a verdict that is deferred: address, length, base, size, then site and flags.
struct Note;

impl Note {
    /// The access was performed. Each kind is a bit, and one more than its note's index.
    const DOUBT: u32 = 1;
    /// The access was suppressed.
    const BAD: u32 = 2;
    const BYTES: u32 = 48;
    const ALL_BYTES: u32 = 2 * Self::BYTES;
}

const _: () = assert!(device::LOG_RECORDS.is_power_of_two());

macro_rules! constants {
    (
        offsets { $($type:ident $(. $field:ident)+,)* }
        sizes { $($sized:ident,)* }
        members { $($owner:ident :: $member:ident,)* }
        $($name:literal = $value:expr,)*
    ) => {
        fn constant(name: &str) -> Option<u64> {
            Some(match name {
                $(concat!(stringify!($type) $(, ".", stringify!($field))+) =>
                    offset_of!($type, $($field).+) as u64,)*
                $(concat!(stringify!($sized), "::BYTES") => size_of::<$sized>() as u64,)*
                $(concat!(stringify!($owner), "::", stringify!($member)) =>
                    $owner::$member as u64,)*
                $($name => $value,)*
                _ => return None,
            })
        }
    };
}

constants! {
    offsets {
        Env.tables, Env.heap, ListHeader.count, ListHeader.is_whole,
        Tables.slots, Tables.foreign, Tables.header.owned_classes, Tables.header.strict,
        Tables.header.pools, Tables.header.pool_gap, Tables.header.shadow,
        Tables.header.shadow_paused, Tables.header.arrivals, Tables.header.arrivals_settled,
        Tables.arrivals, Stroke.start, Stroke.last, Stroke.fill, Stroke.tail,
        Tables.header.foreign_version, Tables.header.foreign_count, Tables.header.passed,
        Log.tickets, Log.traps, Log.native_malloc, Log.excused, Log.records, Log.hits, Log.stored, Log.assertion,
        Assertion.claims, Assertion.is_written, Assertion.module, Assertion.launch,
        Assertion.thread, Assertion.block, Assertion.line, Assertion.message, Assertion.file,
        Record.sequence, Record.site, Record.module, Record.address, Record.length,
        Record.object_base, Record.object_size, Record.thread, Record.block, Record.cause,
        Record.space, Record.launch,
        Heap.arena, Heap.limit, Heap.key, Heap.granules, Heap.cursor, Heap.asked, Heap.granted,
        Heap.reciprocal,
        Page.used, Page.starts, Page.held, Page.owner,
        Block.size,
    }
    sizes { Stroke, Entry, Record, Page, Block, }
    members {
        Cause::Bounds, Cause::Misaligned, Cause::UseAfterReturn, Cause::UseAfterFree,
        Cause::DoubleFree, Cause::InvalidFree, Cause::CorruptHeader, Cause::Unwritten,
        Cause::UnwrittenWord,
        Space::Global, Space::Shared, Space::Local, Space::Constant, Space::Heap,
        Kind::Nothing, Kind::Tagged, Kind::Placed, Kind::Foreign, Kind::Untracked, Kind::Shared, Kind::Local,
        Kind::Heap, Kind::Corrupt, Kind::Part, Kind::Released, Kind::Overlapping,
        Source::Copy, Source::Cached, Source::Host,
        Flag::SPACE, Flag::EXACT, Flag::AMBIGUOUS, Flag::FATAL, Flag::GIVEN, Flag::BIASED,
        Flag::IN_ZONE, Flag::ALIGN_SHIFT,
        Tag::MARK, Tag::MARK_SHIFT, Tag::EPOCH_BITS, Tag::BIAS, Tag::STACK_BYTES,
        Tag::MARK_BITS, Tag::EPOCH_MASK,
        Note::DOUBT, Note::BAD, Note::BYTES, Note::ALL_BYTES,
        Match::BYTES, Match::WRITE, Match::FIELD_BITS, Match::SHARED, Match::SIZE_SHIFT,
        Descriptor::BYTES, Descriptor::ALIGN_BITS,
        List::HEADER_BYTES, List::ENTRY_BYTES, List::LOOSE, List::HINTS,
    }
    "Entry::DEAD" = Entry::DEAD,
    "Entry::SIZE" = !Entry::DEAD,
    "Entry::BASE" = !(Entry::PARTS | Entry::LIST),
    "Entry::LIST" = Entry::LIST,
    "Entry::UNSTAMPED" = Entry::UNSTAMPED,
    "TAG_REACH_BYTES" = device::TAG_REACH_BYTES.into(),
    "WRAPPING_BYTES" = device::WRAPPING_BYTES,
    "Entry::PLAIN_SIZE" = Entry::DEAD | ((1 << Entry::SHADOW_SHIFT) - 1),
    "Entry::SHADOW_SHIFT" = Entry::SHADOW_SHIFT.into(),
    "Shadow::GRANULE_BYTES" = shadow::GRANULE_BYTES,
    "Shadow::UNIT_BYTES" = shadow::UNIT_BYTES,
    "Shadow::BIAS_BYTES" = shadow::BIAS_BYTES,
    "Shadow::VACANT" = shadow::VACANT.into(),
    "Shadow::MORE" = shadow::MORE.into(),
    "Shadow::OPEN" = shadow::OPEN.into(),
    "Shadow::RELEASED" = shadow::RELEASED.into(),
    "Shadow::JUMP" = shadow::JUMP.into(),
    "Shadow::JUMP_BITS" = shadow::JUMP_BITS.into(),
    "JUMP_MASK" = (1 << shadow::JUMP_BITS) - 1,
    "SHADOW_SHIFT" = shadow::GRANULE_BYTES.ilog2().into(),
    "STROKES_BYTES" = size_of::<[Stroke; shadow::STROKES]>() as u64,
    "ARRIVALS" = device::ARRIVALS as u64,
    "CLASS_SHIFT" = address::CLASS_SHIFT.into(),
    "CLASS_SPREAD" = address::CLASS_SPREAD,
    "SLOT_SHIFT_BIAS" = address::SLOT_SHIFT_BIAS,
    "SLOT_MASK" = address::SLOT_ENTRIES - 1,
    "REGION_BYTES" = address::REGION_BYTES,
    "REGION_MASK" = !(address::REGION_BYTES - 1),
    "WINDOW_BYTES" = address::WINDOW_BYTES,
    "FOREIGN_ENTRIES" = device::FOREIGN_ENTRIES as u64,
    "HIT_COUNTERS" = device::HIT_COUNTERS as u64,
    "PATTERN" = unwritten::PATTERN.into(),
    "STORED_MARKS" = unwritten::STORED_MARKS as u64,
    "STORED_SHIFT" = unwritten::STORED_SHIFT.into(),
    "LOG_RECORDS" = device::LOG_RECORDS as u64,
    "SPACE_BYTES" = SPACE_BYTES,
    "SPACE_MASK" = !(SPACE_BYTES - 1),
    "CONSTANT_BANK_BYTES" = 64 << 10,
    "VECTOR_BYTES" = device::VECTOR_BYTES,
    "NULL_BYTES" = device::NULL_BYTES,
    "ADDRESS_LIMIT" = device::ADDRESS_LIMIT,
    "NEAR_BYTES" = device::NEAR_BYTES,
    "MAX_BIAS_BYTES" = MAX_BIAS_BYTES,
    "RESERVED_SHARED_BYTES" = RESERVED_SHARED_BYTES,
    // About 10 ms.
    "LINGER_CYCLES" = 1 << 24,
    // About 0.6 s. Only a writer that has died makes the others wait so long.
    "ASSERTION_CYCLES" = 1 << 30,
    // Keeps the threads that wait from crowding the writer off the bus.
    "POLL_NANOSECONDS" = 500_000,
    "ASSERTION_TEXT_BYTES" = device::ASSERTION_TEXT_BYTES as u64,
    "Heap.pages" = size_of::<Heap>() as u64,
    "GRANULE_BYTES" = heap::GRANULE_BYTES,
    "GRANULE_SHIFT" = heap::GRANULE_BYTES.ilog2().into(),
    "PAGE_GRANULES_SHIFT" = heap::PAGE_GRANULES.ilog2().into(),
    "PAGE_GRANULES_MASK" = heap::PAGE_GRANULES - 1,
    "MIN_CHARGE" = heap::MIN_CHARGE,
    // A block freed within a quarter of the ring ahead of the cursor waits for the next lap.
    "HOLD_SHIFT" = 2,
    // After this many failures `malloc` takes held pages too.
    "PATIENT_ATTEMPTS" = 32,
    // It gives up after a lap of the ring, within these limits.
    "MIN_ATTEMPTS" = 64,
    "MAX_ATTEMPTS" = 4096,
    // An odd multiplier that spreads every bit upwards: 2^64 over the golden ratio.
    "MIX" = 0x9e37_79b9_7f4a_7c15,
}

macro_rules! fragments {
    ($($file:literal),*) => { &[$(($file, include_str!($file))),*] };
}

const FRAGMENTS: &[(&str, &str)] = fragments![
    "frame_find.ptx",
    "shared/find.ptx",
    "shared/key.ptx",
    "shared/name.ptx",
    "shared/open.ptx",
    "arrivals.ptx",
    "copy_text.ptx",
    "excuse.ptx",
    "harmless.ptx",
    "list_find.ptx",
    "near.ptx",
    "permit.ptx",
    "publish.ptx",
    "unwritten/fill_block.ptx",
    "shadow_byte.ptx",
    "shadow_find.ptx",
    "slot_index.ptx",
    "unmark.ptx",
    "untag.ptx",
    "heap_charge.ptx",
    "heap_context.ptx",
    "heap_find.ptx",
    "heap_seal.ptx",
    "heap_step.ptx",
    "heap_wrap.ptx",
    "inside.ptx"
];

/// A value for `#if`.
pub(super) fn flag(holds: bool) -> &'static str {
    if holds { "yes" } else { "" }
}

/// Appends `template` without its comments. A name is sought in `values`, then the constants.
///
/// # Panics
///
/// If the template names something unknown, which no input can cause.
pub(crate) fn expand(out: &mut String, template: &str, values: &[&[(&str, &str)]]) {
    let given = |name: &str| {
        let mut all = values.iter().copied().flatten();
        all.find(|(own, _)| *own == name).map(|(_, value)| *value)
    };
    let mut lines = template.lines().map(str::trim);
    while let Some(line) = lines.next() {
        if let Some(name) = line.strip_prefix("#if ") {
            if given(name).is_none_or(str::is_empty) {
                lines.find(|line| *line == "#end");
            }
            continue;
        }
        if line.is_empty() || line.starts_with("//") || line == "#end" {
            continue;
        }
        if let Some(file) = line.strip_prefix("#include ") {
            let fragment = FRAGMENTS.iter().find(|(name, _)| *name == file);
            expand(out, fragment.expect("a listed fragment").1, values);
            continue;
        }
        out.push('\t');
        let mut rest = line;
        while let Some((before, after)) = rest.split_once("${") {
            let (name, after) = after.split_once('}').expect("a closed placeholder");
            out.push_str(before);
            match given(name) {
                Some(value) => out.push_str(value),
                None => {
                    let value = constant(name).unwrap_or_else(|| panic!("no constant {name}"));
                    let _ = write!(out, "{value:#x}");
                }
            }
            rest = after;
        }
        out.push_str(rest);
        out.push('\n');
    }
}
