//! Encoders for the instructions that checks are made of. Each is unguarded and unscheduled.

use super::{Arch, Operand, Predicate, RZ, Register, Space, URZ, Word};

/// A general register as an operand.
pub fn reg(number: u8) -> Operand {
    Operand::Register(Register::General(number))
}

/// A uniform register as an operand.
pub fn ureg(number: u8) -> Operand {
    Operand::Register(Register::Uniform(number))
}

/// The low 32 bits of `value` as an operand.
#[expect(clippy::cast_possible_truncation, reason = "that is its purpose")]
pub fn imm(value: impl Into<i128>) -> Operand {
    Operand::Immediate(value.into() as u32)
}

/// A word of bank 0, which holds the parameters, as an operand.
pub fn param(offset: u32) -> Operand {
    Operand::Constant { bank: 0, offset }
}

fn word(opcode: u16, high: u32, result: u8, a: u8) -> Word {
    let word = Word(u128::from(high) << 64 | u128::from(opcode));
    word.with(16, 8, result)
        .with(24, 8, a)
        .when(Predicate::TRUE)
        .unscheduled()
}

/// An arithmetic instruction whose second source is `b`. `high` is bits 64 and up.
fn alu(opcode: u16, high: u32, result: u8, a: u8, b: Operand) -> Word {
    let word = word(opcode, high, result, a);
    match b {
        Operand::Register(Register::Uniform(number)) => {
            word.with(9, 3, 6).with(32, 8, number).with(91, 1, 1)
        }
        Operand::Register(
            Register::General(number)
            | Register::Predicate(number)
            | Register::UniformPredicate(number),
        ) => word.with(9, 3, 1).with(32, 8, number),
        Operand::Immediate(value) => word.with(9, 3, 4).with(32, 32, value),
        Operand::Constant { bank, offset } => {
            word.with(9, 3, 5).with(38, 16, offset).with(54, 5, bank)
        }
    }
}

fn with_input(word: Word, input: Predicate) -> Word {
    word.with(87, 4, input.bits())
}

fn with_output(word: Word, output: Predicate) -> Word {
    word.with(81, 3, output.number())
}

pub fn nop() -> Word {
    word(0x918, 0, 0, 0)
}

pub fn mov(result: u8, source: Operand) -> Word {
    alu(0x002, 0xf00, result, 0, source)
}

/// `result = a + b`, with the carry out in `carry`.
pub fn add_carry(result: u8, carry: Predicate, a: u8, b: Operand) -> Word {
    with_output(alu(0x010, 0x7ff_e0ff, result, a, b), carry)
}

pub fn add(result: u8, a: u8, b: Operand) -> Word {
    add_carry(result, Predicate::TRUE, a, b)
}

/// `result = a + b + carry`.
pub fn add_extended(result: u8, a: u8, b: Operand, carry: Predicate) -> Word {
    with_input(add(result, a, b).with(74, 1, 1), carry)
}

/// An addition with its first source negated, or for an extended one, inverted.
pub fn negating_first(addition: Word) -> Word {
    addition.with(72, 1, 1)
}

/// `result = a * b + c`.
pub fn multiply_add(result: u8, a: u8, b: Operand, c: u8) -> Word {
    alu(0x024, 0x78e_0200 | u32::from(c), result, a, b)
}

/// `result = a * b + c`, where `result` and `c` are pairs.
pub fn multiply_add_wide(result: u8, a: u8, b: Operand, c: u8, signed: bool) -> Word {
    alu(0x025, 0x78e_0000 | u32::from(c), result, a, b).with(73, 1, signed)
}

fn logic(table: u8, result: u8, a: u8, b: Operand) -> Word {
    alu(0x012, 0x78e_00ff, result, a, b).with(72, 8, table)
}

pub fn and(result: u8, a: u8, b: Operand) -> Word {
    logic(0xc0, result, a, b)
}

pub fn or(result: u8, a: u8, b: Operand) -> Word {
    logic(0xfc, result, a, b)
}

pub fn xor(result: u8, a: u8, b: Operand) -> Word {
    logic(0x3c, result, a, b)
}

/// `output = a & mask != 0 || input`.
pub fn test(output: Predicate, a: u8, mask: Operand, input: Predicate) -> Word {
    with_input(with_output(and(RZ, a, mask), output), input)
}

pub fn shift_left(result: u8, a: u8, count: Operand) -> Word {
    alu(0x019, 0x6ff, result, a, count)
}

/// The high word of `pair << count`.
pub fn shift_left_high(result: u8, pair: u8, count: Operand) -> Word {
    alu(0x019, 0x1_0200 | u32::from(pair + 1), result, pair, count)
}

pub fn shift_right(result: u8, a: u8, count: Operand, signed: bool) -> Word {
    alu(0x019, 0x1_1400 | u32::from(a), result, RZ, count).with(73, 1, !signed)
}

/// The low word of `pair >> count`.
pub fn shift_right_low(result: u8, pair: u8, count: Operand) -> Word {
    alu(0x019, 0x1200 | u32::from(pair + 1), result, pair, count)
}

/// The number of the highest bit that is set, or all ones.
pub fn highest_bit(result: u8, source: u8) -> Word {
    alu(0x100, 0xe_0000, result, 0, reg(source))
}

pub fn count_bits(result: u8, source: u8) -> Word {
    alu(0x109, 0, result, 0, reg(source))
}

/// A comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compare {
    Less = 1,
    Equal = 2,
    AtMost = 3,
    Greater = 4,
    Unequal = 5,
    AtLeast = 6,
}

/// How a comparison's outcome is combined with a predicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    And(Predicate),
    Or(Predicate),
}

impl Combine {
    /// The outcome alone.
    pub const ALONE: Self = Self::And(Predicate::TRUE);
}

fn comparison(word: Word, output: Predicate, compare: Compare, combine: Combine) -> Word {
    let (Combine::And(input) | Combine::Or(input)) = combine;
    let word = word
        .with(76, 3, compare as u8)
        .with(74, 1, matches!(combine, Combine::Or(_)));
    with_input(with_output(word, output), input)
}

/// Compares without sign.
pub fn compare(output: Predicate, a: u8, compare: Compare, b: Operand, combine: Combine) -> Word {
    comparison(alu(0x00c, 0x70_0070, 0, a, b), output, compare, combine)
}

/// A comparison of integers, with sign.
pub fn signed(comparison: Word) -> Word {
    comparison.with(73, 1, 1)
}

/// A comparison of the high words of two integers, whose low words compared as `low`.
pub fn extending(comparison: Word, low: Predicate) -> Word {
    comparison.with(72, 1, 1).with(68, 4, low.bits())
}

/// Compares a pair of registers with another pair as doubles, and is true if either
/// is not a number. Addresses are small positive doubles, in the same order as they are as integers.
pub fn compare_doubles(
    output: Predicate,
    pair: u8,
    compare: Compare,
    b: Operand,
    combine: Combine,
) -> Word {
    let word = alu(0x02a, 0x70_8000, 0, pair, b);
    // It has the second source in the place of a third.
    let form = match word.form() {
        5 => 3,
        6 => 7,
        form => form,
    };
    comparison(word.with(9, 3, form), output, compare, combine)
}

/// `output = value`.
pub fn set_predicate(output: Predicate, value: Predicate) -> Word {
    compare(output, RZ, Compare::Equal, reg(RZ), Combine::And(value))
}

/// Packs the predicates in `mask` into a register.
pub fn save_predicates(result: u8, mask: u8) -> Word {
    alu(0x003, 0, result, RZ, imm(mask))
}

pub fn restore_predicates(source: u8, mask: u8) -> Word {
    alu(0x004, 0, 0, source, imm(mask))
}

/// `lanes` gets a bit for each thread in which `input` holds, and `any` whether there is one.
pub fn vote(lanes: u8, any: Predicate, input: Predicate) -> Word {
    with_input(with_output(word(0x806, 0x100, lanes, 0), any), input)
}

/// `result = source` of the thread whose number is in `lane`.
pub fn shuffle(result: u8, source: u8, lane: u8) -> Word {
    word(0x589, 0xe_0000, result, source)
        .with(32, 8, lane)
        .with(40, 13, 0x1f)
}

/// The special registers that checks read.
pub mod special {
    pub const LANE: u8 = 0;
    /// The first of `threadIdx`'s three.
    pub const THREAD: u8 = 33;
    /// The first of `blockIdx`'s three.
    pub const BLOCK: u8 = 37;
    pub const LAST_INDEX: u8 = BLOCK + 2;
    /// A bit for each lane below this one.
    pub const LOWER_LANES: u8 = 57;
    /// The block's rank in its cluster.
    pub const CLUSTER_RANK: u8 = 136;
}

pub fn read_special(result: u8, special: u8) -> Word {
    word(0x919, 0, result, 0).with(72, 8, special)
}

/// For 1, 4, 8 or 16 bytes.
fn sized(word: Word, bytes: u8) -> Word {
    word.with(73, 3, if bytes == 1 { 0 } else { bytes.ilog2() + 2 })
}

/// Loads 4 or 8 bytes of bank 0, from `index + offset`.
pub fn load_param(result: u8, bytes: u8, index: u8, offset: u32) -> Word {
    sized(word(0xb82, 0, result, index), bytes).with(38, 16, offset)
}

/// Likewise into uniform registers, with a uniform `index`.
pub fn load_param_uniform(result: u8, bytes: u8, index: u8, offset: i32) -> Word {
    let word = match index {
        URZ => word(0xab9, 0, result, 0),
        _ => word(0xabb, 0x800_0000, result, index),
    };
    sized(word, bytes).with(38, 16, offset)
}

pub fn mov_uniform(result: u8, value: u32) -> Word {
    alu(0x082, 0, result, 0, imm(value))
}

/// Gives a uniform register the value of `source` in the first active thread.
pub fn to_uniform(arch: Arch, result: u8, source: u8) -> Word {
    let opcode = match arch {
        Arch::Ampere => 0x3c2,
        Arch::Hopper => 0x2ca,
    };
    word(opcode, 0xe_0000, result, source)
}

/// `result = a + value + c`, with the carry out in the uniform predicate `carry`.
pub fn add_uniform(result: u8, carry: Predicate, a: u8, value: i32, c: u8) -> Word {
    with_output(
        alu(0x090, 0xfff_e000 | u32::from(c), result, a, imm(value)),
        carry,
    )
}

/// `result = a * value + c`.
pub fn multiply_add_uniform(result: u8, a: u8, value: i32, c: u8) -> Word {
    alu(0x0a4, 0xf8e_0200 | u32::from(c), result, a, imm(value))
}

/// `result = a + value + carry`.
pub fn add_uniform_extended(result: u8, a: u8, value: i32, carry: Predicate) -> Word {
    with_input(
        add_uniform(result, Predicate::TRUE, a, value, URZ).with(74, 1, 1),
        carry,
    )
}

pub fn load_local(result: u8, bytes: u8, base: u8, offset: i32) -> Word {
    sized(word(0x983, 0x10_0000, result, base), bytes).with(40, 24, offset)
}

pub fn store_local(base: u8, offset: i32, source: u8, bytes: u8) -> Word {
    sized(word(0x387, 0x10_0000, 0, base), bytes)
        .with(32, 8, source)
        .with(40, 24, offset)
}

/// A global access that goes past all caches.
pub fn volatile(access: Word) -> Word {
    access.with(77, 4, 10)
}

pub fn load_global(result: u8, bytes: u8, pair: u8, offset: usize) -> Word {
    sized(word(0x381, 0x1e_0100, result, pair), bytes).with(40, 24, offset as u64)
}

/// Loads from global or generic `space`.
pub fn load(space: Space, result: u8, bytes: u8, pair: u8, offset: i32) -> Word {
    match space {
        Space::Generic => sized(word(0x980, 0x10_0100, result, pair), bytes).with(32, 32, offset),
        _ => load_global(result, bytes, pair, 0).with(40, 24, offset),
    }
}

pub fn store_global(pair: u8, offset: usize, source: u8, bytes: u8) -> Word {
    volatile(
        sized(word(0x386, 0x10_0100, 0, pair), bytes)
            .with(32, 8, source)
            .with(40, 24, offset as u64),
    )
}

/// Adds `source` to a word that the host shares, and gives what it held.
pub fn fetch_add(result: u8, pair: u8, offset: usize, source: u8) -> Word {
    volatile(
        word(0x3a8, 0x1e_0100, result, pair)
            .with(32, 8, source)
            .with(40, 24, offset as u64),
    )
}

/// Whether the generic address in `pair` is of local memory.
pub fn is_local(output: Predicate, pair: u8) -> Word {
    with_output(word(0x3aa, 0x300, RZ, pair), output)
}

/// Whether the generic address in `pair` is of the shared memory of any block in the cluster.
pub fn is_shared(arch: Arch, output: Predicate, pair: u8) -> Word {
    let high = match arch {
        Arch::Ampere => 0x500,
        Arch::Hopper => 0x700,
    };
    with_output(word(0x3aa, high, RZ, pair), output)
}

/// Orders a thread's writes before its later ones, as the host sees them.
pub fn fence() -> Word {
    word(0x992, 0x3000, 0, 0)
}

pub fn trap() -> Word {
    word(0x95c, 0x30_0000, 0, 0).with(32, 32, 4)
}

pub fn branch() -> Word {
    word(0x947, 0x380_0000, 0, 0)
}

/// Taken by the whole warp if its guard holds in any thread. Hopper only.
pub fn branch_if_any() -> Word {
    branch().with(32, 1, 1).with(84, 1, 1)
}

pub fn call() -> Word {
    word(0x944, 0x3c0_0000, 0, 0)
}

/// Calls the address in `pair`.
pub fn call_absolute(pair: u8) -> Word {
    word(0x343, 0x3c0_0000, 0, pair)
}

/// Goes to its own address field plus the offset in `pair`.
pub fn ret(pair: u8) -> Word {
    word(0x950, 0x3c0_0000, 0, pair)
}
