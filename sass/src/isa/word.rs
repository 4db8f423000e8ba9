//! The 128 bits of an instruction, and the scheduling fields that all instructions share.

use super::Predicate;

/// One encoded instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Word(pub u128);

const NO_SCOREBOARD: u8 = 7;

impl Word {
    /// The wait mask of all six scoreboards.
    pub(crate) const ALL_SCOREBOARDS: u8 = 0x3f;
    /// The longest stall.
    pub(crate) const MAX_STALL: u8 = 15;

    /// The `width` bits from bit `at`; at most 64.
    #[expect(clippy::cast_possible_truncation, reason = "the mask keeps 64 bits")]
    pub fn get(self, at: u32, width: u32) -> u64 {
        (self.0 >> at & ((1 << width) - 1)) as u64
    }

    pub(crate) fn signed(self, at: u32, width: u32) -> i64 {
        (self.get(at, width) << (64 - width)).cast_signed() >> (64 - width)
    }

    /// A field of at most 8 bits.
    pub(crate) fn small(self, at: u32, width: u32) -> u8 {
        self.get(at, width).to_le_bytes()[0]
    }

    pub(crate) fn bit(self, at: u32) -> bool {
        self.get(at, 1) == 1
    }

    /// With the low `width` bits of `value` from bit `at`.
    #[must_use]
    pub fn with(self, at: u32, width: u32, value: impl Into<i128>) -> Self {
        let mask = ((1_u128 << width) - 1) << at;
        Self(self.0 & !mask | value.into().cast_unsigned() << at & mask)
    }

    /// The operation, without the bits that give the form of its operands.
    pub(crate) fn opcode(self) -> u16 {
        u16::from(self.small(0, 8)) | u16::from(self.bit(8)) << 8
    }

    pub(crate) fn form(self) -> u8 {
        self.small(9, 3)
    }

    #[expect(clippy::cast_possible_truncation, reason = "the field has 32 bits")]
    pub(crate) fn immediate(self) -> u32 {
        self.get(32, 32) as u32
    }

    /// The predicate operand at `at`, with the bit after it that negates it.
    pub(crate) fn predicate(self, at: u32) -> Predicate {
        Predicate::from_bits(self.small(at, 4))
    }

    pub(crate) fn guard(self) -> Predicate {
        self.predicate(12)
    }

    /// Executed only by the threads in which `guard` holds.
    pub(crate) fn when(self, guard: Predicate) -> Self {
        self.with(12, 4, guard.bits())
    }

    /// Cycles until the warp's next instruction. Zero drains the pipeline.
    pub(crate) fn stall(self) -> u8 {
        self.small(105, 4)
    }

    pub(crate) fn with_stall(self, cycles: u8) -> Self {
        // Bit 109 asks to stay with this warp, which is not valid with a long stall.
        self.with(105, 4, cycles).with(109, 1, cycles < 3)
    }

    /// The scoreboard that is released when its results are written.
    pub(crate) fn write_scoreboard(self) -> Option<u8> {
        Some(self.small(110, 3)).filter(|&board| board != NO_SCOREBOARD)
    }

    /// The scoreboard that is released when its operands have been read.
    pub(crate) fn read_scoreboard(self) -> Option<u8> {
        Some(self.small(113, 3)).filter(|&board| board != NO_SCOREBOARD)
    }

    pub(crate) fn with_scoreboards(self, write: Option<u8>, read: Option<u8>) -> Self {
        self.with(110, 3, write.unwrap_or(NO_SCOREBOARD)).with(
            113,
            3,
            read.unwrap_or(NO_SCOREBOARD),
        )
    }

    /// The scoreboards that it waits for, a bit each.
    pub(crate) fn waits(self) -> u8 {
        self.small(116, 6)
    }

    pub(crate) fn waiting_for(self, scoreboards: u8) -> Self {
        self.with(116, 6, self.waits() | scoreboards)
    }

    /// Without the hints that keep its operands in a cache for the next instruction.
    pub(crate) fn without_reuse(self) -> Self {
        self.with(122, 4, 0)
    }

    /// With a stall of one cycle, and no scoreboards or hints.
    #[must_use]
    pub fn unscheduled(self) -> Self {
        self.with(105, 23, 0)
            .with_scoreboards(None, None)
            .with_stall(1)
    }
}
