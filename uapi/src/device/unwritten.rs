//! How checks tell memory that nothing has written.
//!
//! The runtime fills new memory with [`PATTERN`]. A read that touches an aligned word which still
//! holds it is recorded, and happens all the same. A program may come to write that value itself. So a
//! checked store of it marks its place in [`super::Log::stored`], where reads are then not recorded.
//! What copies and unchecked kernels have written, the host knows.

/// No number as a float, as either half in `f16` and `bf16`, or twice as a double.
pub const PATTERN: u32 = 0x7ff6_7fb9;

/// Bytes in [`super::Log::stored`]. A power of two.
pub const STORED_MARKS: usize = 1 << 16;

/// A global address has the mark `(address >> STORED_SHIFT) % STORED_MARKS`.
pub const STORED_SHIFT: u32 = 7;
