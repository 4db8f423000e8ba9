//! Shadow memory: one byte for each 128 of a pool, which tells the objects in it apart.
//!
//! A byte from 1 to 128 says that a live object ends after so many bytes of its granule.
//! The other values are named here.

/// Bytes of a pool that one byte describes.
pub const GRANULE_BYTES: u64 = 128;
/// The most shadow memory that a process has.
pub const MAX_BYTES: u64 = 1 << 30;
/// A pool's shadow starts at a multiple of this, and not at zero. There lies a `u32`: how many
/// [`super::TablesHeader::arrivals`] the shadow reflects.
pub const UNIT_BYTES: u64 = 128;
/// The largest element that a 1-based pointer to a pooled object may be short by.
pub const BIAS_BYTES: u64 = 16;

/// No object has the granule's first byte.
pub const VACANT: u8 = 0;
/// A live object has all of the granule, and goes on.
pub const MORE: u8 = 129;
/// A live object is there whose bounds the shadow cannot tell.
pub const OPEN: u8 = 130;
/// Plus `n`: the granule's first `2 * n` bytes are of a released object.
pub const RELEASED: u8 = 131;
/// The low byte of an aligned word that stands for eight [`MORE`]. Above it lie two distances from
/// the word, in granules: back to the object's first, then on to its last. A search ends in a few
/// steps, whatever the object's size.
pub const JUMP: u8 = 255;
/// Bits in each distance of a [`JUMP`].
pub const JUMP_BITS: u32 = 28;

/// A run of shadow bytes to write.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stroke {
    /// Offset of the first.
    pub start: u32,
    /// Offset of the last.
    pub last: u32,
    /// The value of all but the last.
    pub fill: u32,
    /// The value of the last.
    pub tail: u32,
}

/// Strokes that fit in the parameters of one launch.
pub const STROKES: usize = 250;
