//! What one instruction makes of the values in registers.

use smallvec::{SmallVec, smallvec};

use super::{Array, Known, Source, Value};
use crate::isa::encode::special;
use crate::isa::{Instruction, Operand, STACK_TOP, op};
use crate::parameter::RANK_SHIFT;

/// The truth table of `a ^ b`.
pub const XOR: u8 = 0x3c;

/// What an instruction can read.
pub trait Inputs {
    fn operand(&self, operand: Operand) -> Value;
    /// The word at this distance from a thread's first stack pointer.
    fn stack_slot(&self, offset: i32) -> Option<Value>;
}

/// The value of a word of a constant bank that is no root.
pub fn constant_word(bank: u8, offset: u32) -> Value {
    match (bank, offset) {
        (0, STACK_TOP) => Value {
            known: Known::Stack(0),
            zeros: 4,
            ..Value::UNKNOWN
        },
        // The sizes of the block and the grid.
        (0, ..0x18) => Value::NATURAL,
        _ => Value::UNKNOWN,
    }
}

/// The values of the first registers of its result. Nothing is known of the others.
pub fn evaluate(
    instruction: &Instruction,
    index: u32,
    inputs: &impl Inputs,
) -> SmallVec<[Value; 4]> {
    let (word, sources) = (instruction.word, instruction.sources());
    let value = |slot: usize| inputs.operand(sources[slot]);
    let is_high = word.bit(74);
    // The bit that negates a source belongs to its field, and an immediate has none.
    let signed = |slot: usize, operand: Operand, is_high: bool| {
        let in_last_field = (slot == 2) != matches!(word.form(), 2 | 3 | 7);
        let bit = if slot == 0 {
            72
        } else if in_last_field {
            75
        } else {
            63
        };
        match word.bit(bit) && !matches!(sources[slot], Operand::Immediate(_)) {
            true => inputs.operand(operand).negated(is_high),
            false => inputs.operand(operand),
        }
    };
    let term = |slot: usize| signed(slot, sources[slot], is_high);
    let high_term = |slot: usize| signed(slot, sources[slot].high_half(), true);
    let carried = |sum: Value| {
        if is_high {
            sum.plus(Value::NARROW)
        } else {
            sum
        }
    };
    let loaded = Value::from(Source::Loaded(index));
    let words = || 0..instruction.result().map_or(0, |result| result.1);

    smallvec![match instruction.opcode() {
        op::MOV | op::UMOV => value(1),
        op::R2UR | op::R2UR_ASYNC | op::SHFL => value(0),
        op::SEL | op::USEL | op::FSEL => value(0).or(value(1)),
        op::VIADD => term(0).plus(term(1)),
        op::IADD3 | op::UIADD3 => carried(term(0).plus(term(1)).plus(term(2))),
        op::IMAD | op::UIMAD => carried(value(0).times(value(1)).plus(term(2))),
        op::UIADD3_64 => {
            let high = high_term(0).plus(high_term(1)).plus(high_term(2));
            return smallvec![
                term(0).plus(term(1)).plus(term(2)),
                high.plus(Value::NARROW)
            ];
        }
        op::IMAD_WIDE | op::UIMAD_WIDE => {
            let low = value(0).times(value(1)).plus(signed(2, sources[2], false));
            return smallvec![low, high_term(2).plus(Value::NARROW)];
        }
        op::LEA | op::ULEA if word.bit(80) => {
            let is_narrow = word.bit(73)
                || inputs
                    .operand(Operand::Register(third_register(instruction)))
                    .scalar()
                    .narrow;
            term(1).plus(if is_narrow {
                Value::NARROW
            } else {
                Value::UNKNOWN
            })
        }
        op::LEA | op::ULEA => match (value(0).array, word.small(75, 5).into(), term(1)) {
            (Array::Rank, RANK_SHIFT, offset) if offset.array == Array::None =>
                offset.within(offset.as_constant().map_or(Array::Unclear, Array::At)),
            (_, shift, added) => carried(term(0).shifted_left(shift).plus(added)),
        },
        op::LOP3 | op::ULOP3 => {
            let [a, b, c] = [0, 1, 2].map(value);
            logic(word.small(72, 8), [a, b, c])
                .within(a.array.plus(b.array).plus(c.array).obscured())
        }
        op::SHF | op::USHF => match (word.bit(76), word.bit(80), value(1).as_constant()) {
            (false, false, Some(count)) => value(0).shifted_left(count),
            (false, true, _) if value(2).scalar().narrow => Value::NARROW,
            // The sign of a 32-bit number.
            (true, true, Some(31)) => Value::NARROW,
            (true, true, Some(1..)) if word.bit(73) || value(2).least.is_some() => Value::NATURAL,
            _ => Value::UNKNOWN,
        },
        // The way to load a constant on the floating-point pipe.
        op::HFMA2_MMA => match (value(0).as_constant(), sources[2]) {
            (Some(0), Operand::Immediate(constant)) => Value::constant(constant),
            _ => Value::UNKNOWN,
        },
        op::CS2R if word.small(72, 8) == u8::MAX => return smallvec![Value::constant(0); 2],
        // Shared addresses hold the block's rank in their top byte, which checks leave out.
        op::S2R | op::S2UR if word.small(72, 8) == special::CLUSTER_RANK =>
            Value::constant(0).within(Array::Rank),
        op::S2R | op::S2UR
            if matches!(
                word.small(72, 8),
                special::LANE | special::THREAD..=special::LAST_INDEX
            ) =>
            Value::NATURAL,
        op::UPRMT
            if sources[1] == Operand::Immediate(0x654) && value(0).as_constant() == Some(0) =>
            value(2),
        op::LDC | op::ULDC | op::ULDC_INDEXED => {
            let Some((bank, offset, register)) =
                instruction.constant().filter(|_| word.small(73, 3) >= 4)
            else {
                return smallvec![];
            };
            let added = register.map_or(Some(0), |register| {
                inputs.operand(Operand::Register(register)).as_constant()
            });
            let Some(offset) = added.map(|added| added.wrapping_add_signed(offset)) else {
                let is_pointer = bank == 0 && words().len() == 2 && offset % 8 == 0;
                return smallvec![if is_pointer { Value::from(Source::Indexed(index)) } else { loaded }; 2];
            };
            let word_at = |step| Operand::Constant {
                bank,
                offset: offset.wrapping_add(4 * u32::from(step)),
            };
            return words().map(|step| inputs.operand(word_at(step))).collect();
        }
        op::LDL => {
            let start = stack_offset(instruction, inputs).filter(|_| word.small(73, 3) >= 4);
            let slot = |step| inputs.stack_slot(start?.wrapping_add(4 * i32::from(step)));
            return words().map(|step| slot(step).unwrap_or(loaded)).collect();
        }
        op::LD | op::LDG | op::LDS | op::ATOM | op::ATOMG | op::ATOM_CAS | op::ATOMG_CAS =>
            return smallvec![loaded; 4],
        _ => Value::UNKNOWN,
    }]
}

/// The register in the last field, which `LEA` has there in every form but one.
fn third_register(instruction: &Instruction) -> crate::isa::Register {
    match instruction.sources()[2] {
        Operand::Register(register) => register,
        _ => crate::isa::Register::General(crate::isa::STACK_POINTER),
    }
}

/// A bitwise function of three values, by its truth table.
fn logic(table: u8, [a, b, c]: [Value; 3]) -> Value {
    const AND: u8 = 0xc0;
    const OR: u8 = 0xfc;
    const MASK_THEN_OR: u8 = 0xf8;
    match (table, a.as_constant(), b.as_constant()) {
        (AND, _, Some(mask)) => a.masked(mask),
        (AND, Some(mask), _) => b.masked(mask),
        // Compilers add with it where they know that the bits do not overlap.
        (OR, ..) if a.known == Known::Nothing || b.known == Known::Nothing => Value {
            least: a.least.and(b.least).and(a.least.max(b.least)),
            ..a.plus(b)
        },
        (XOR, ..) => Value {
            zeros: a.scalar().zeros.min(b.scalar().zeros),
            least: a.least.and(b.least).map(|_| 0),
            ..Value::UNKNOWN
        },
        (MASK_THEN_OR, _, Some(mask)) => Value {
            zeros: a.scalar().zeros.min(c.scalar().masked(mask).zeros),
            ..Value::UNKNOWN
        },
        _ if table & 1 == 0 => Value {
            zeros: [a, b, c]
                .map(|one| one.scalar().zeros)
                .into_iter()
                .min()
                .unwrap_or(0),
            ..Value::UNKNOWN
        },
        _ => Value::UNKNOWN,
    }
}

/// Where a local access is, from a thread's first stack pointer, if that is fixed.
pub fn stack_offset(instruction: &Instruction, inputs: &impl Inputs) -> Option<i32> {
    let access = *instruction.accesses()?.first()?;
    let [base, uniform] = [
        crate::isa::encode::reg(access.base),
        crate::isa::encode::ureg(access.uniform),
    ];
    match inputs.operand(base).plus(inputs.operand(uniform)).known {
        Known::Stack(offset) => Some(offset.wrapping_add(access.offset)),
        _ => None,
    }
}
