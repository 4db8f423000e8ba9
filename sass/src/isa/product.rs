//! A warpgroup's matrix product (`wgmma`), and the shared memory that its descriptors name.
//!
//! The low word of a descriptor holds an address and the leading stride, and the high word the other
//! stride and the swizzle mode. The first three count units of 16 bytes.

use super::{Instruction, RZ, op};

/// The bits of a descriptor's field.
pub const FIELD: u32 = (1 << 14) - 1;
/// A field counts so many bytes, as a power of two.
pub const UNIT_SHIFT: u8 = 4;
/// Where the leading stride is in the low word.
pub const LEADING_SHIFT: u32 = 16;
/// The bytes that a descriptor can name. Addresses wrap there.
pub const REACH: u32 = (FIELD + 1) << UNIT_SHIFT;
/// Eight lines of 16 bytes, of which every layout is made.
const CORE_BYTES: u32 = 128;

/// One factor of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Its size along M or N.
    pub lines: u16,
    /// Its bytes along K.
    pub line_bytes: u8,
    /// Neighbours in memory lie along M or N, and have 16 bits.
    pub is_transposed: bool,
}

/// The bytes from a tile's first to its last: `bytes`, and `leadings` times the leading stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub bytes: u32,
    pub leadings: u32,
}

impl Tile {
    /// Its extent by the high word of its descriptor, or without that, the least of any tile.
    pub(crate) fn extent(self, high: Option<u32>) -> Extent {
        let exact = high.map(|high| {
            let stride = (high & FIELD) << UNIT_SHIFT;
            let width = [16, 128, 64, 32][high as usize >> 30];
            let (lines, line_bytes) = (u32::from(self.lines), u32::from(self.line_bytes));
            let (groups, chunks) = (lines / 8, line_bytes / 16);
            let (strides, leadings, last) = match (width, self.is_transposed) {
                (16, _) => (groups - 1, chunks - 1, width),
                (_, false) => (groups - 1, 0, line_bytes.min(width)),
                (_, true) => {
                    let whole = (2 * lines - 1) / width;
                    (chunks - 1, whole, 2 * lines - whole * width)
                }
            };
            Extent {
                bytes: strides * stride + 7 * width + last,
                leadings,
            }
        });
        exact.filter(|exact| exact.bytes < REACH).unwrap_or(Extent {
            bytes: CORE_BYTES,
            leadings: 0,
        })
    }
}

impl Instruction {
    /// Whether it is `HGMMA` or one of its kin.
    pub(crate) fn is_product(&self) -> bool {
        (op::HGMMA..=op::QGMMA).contains(&self.opcode())
    }

    /// Whether a product's first factor is sparse. A register then tells which elements are there.
    pub(super) fn is_sparse(&self) -> bool {
        self.word.bit(73)
    }

    /// A product's N.
    pub(super) fn columns(&self) -> u16 {
        let field = |width| u16::from(self.word.small(53, width));
        // Products of integers have only every other size beyond 32.
        let integer = |index: u16| (8 * (index + 1)).max(16 * index.saturating_sub(1)).min(256);
        match self.opcode() {
            op::IGMMA => integer(field(6) / 3),
            op::BGMMA => integer(field(5)),
            _ => 8 * (field(5) + 1),
        }
    }

    /// A product's factors in shared memory, each with the first register of its descriptor. One
    /// without a result only ends a group of products.
    pub(super) fn tiles(&self) -> impl Iterator<Item = (u8, Tile)> {
        let word = self.word;
        let is_first_in_registers = word.form() == 6;
        let descriptors = word.small(if is_first_in_registers { 32 } else { 24 }, 6);
        let tile = |lines, line_bytes, transposed| Tile {
            lines,
            line_bytes,
            is_transposed: self.opcode() == op::HGMMA && word.bit(transposed),
        };
        let first = (descriptors, tile(64, 32, 61));
        let second = (
            descriptors + 2,
            tile(self.columns(), if self.is_sparse() { 64 } else { 32 }, 62),
        );
        (!is_first_in_registers)
            .then_some(first)
            .into_iter()
            .chain([second])
            .filter(move |_| word.small(16, 8) != RZ)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layouts and sizes of `tests/bugs/shared/wgmma.cu`, whose last lines the hardware reads.
    #[test]
    fn a_tile_ends_in_the_last_line_that_the_hardware_reads() {
        for (mode, leading, stride, is_transposed, bytes) in [
            (0, 4096, 256, false, 6016),
            (3, 16, 512, false, 3840),
            (2, 16, 512, false, 4096 - 32),
            (1, 16, 1024, false, 8192 - 96),
            (0, 4096, 256, true, 6016),
            (3, 1024, 256, true, 3584),
            (2, 4096, 512, true, 5120),
            (1, 4096, 1024, true, 2048),
        ] {
            let tile = Tile {
                lines: 64,
                line_bytes: 32,
                is_transposed,
            };
            let extent = tile.extent(Some((mode << 30) | (stride / 16)));
            assert_eq!(extent.bytes + extent.leadings * leading, bytes);
            // An unknown stride, and one that steps back.
            for high in [None, Some(FIELD)] {
                assert_eq!(tile.extent(high).bytes, CORE_BYTES);
            }
        }
    }
}
