//! The address layout: how an address names its size class, its slot and its table entry.
//!
//! Bits 46:41 hold the size class, so each class owns a 2 TiB region. A region is cut into equal
//! slots, and a placed object lies wholly inside one slot.

use std::ops::RangeInclusive;

/// Position of the size class in an address.
pub const CLASS_SHIFT: u32 = 41;
/// Bytes in the region of one class.
pub const REGION_BYTES: u64 = 1 << CLASS_SHIFT;
/// The classes that hold placed objects. The last one has a single slot.
pub const CLASSES: RangeInclusive<u64> = 1..=29;
/// A slot of class `c` has `1 << (c + SLOT_SHIFT_BIAS)` bytes.
pub const SLOT_SHIFT_BIAS: u64 = 12;
/// Bits in an index of the slot table.
pub const SLOT_INDEX_BITS: u32 = 18;
/// Entries in the slot table, and so the most placed objects that can be live at once.
pub const SLOT_ENTRIES: u64 = 1 << SLOT_INDEX_BITS;
/// Spreads the classes over the slot table, so that those with few slots do not compete.
pub const CLASS_SPREAD: u64 = 8191;
/// The smallest page of the GPU's MMU.
pub const PAGE_BYTES: u64 = 4 << 10;
/// The step of CUDA's own mapping calls. Objects inside one window are neighbours.
pub const WINDOW_BYTES: u64 = 2 << 20;

/// The size class whose region holds `address`, if any.
pub const fn class_of(address: u64) -> Option<u64> {
    let class = address >> CLASS_SHIFT;
    if class >= *CLASSES.start() && class <= *CLASSES.end() {
        Some(class)
    } else {
        None
    }
}

/// Bytes in a slot of `class`.
pub const fn slot_bytes(class: u64) -> u64 {
    1 << (class + SLOT_SHIFT_BIAS)
}

/// The slot table entry for `address`, if it lies in a class region.
///
/// Many slots share an entry. Placement picks only slots whose entry is free, and a reader
/// compares the entry's base with the slot of the address.
pub const fn table_index(address: u64) -> Option<u64> {
    match class_of(address) {
        Some(class) => {
            let slot = address >> (class + SLOT_SHIFT_BIAS);
            Some((slot + class * CLASS_SPREAD) & (SLOT_ENTRIES - 1))
        }
        None => None,
    }
}
