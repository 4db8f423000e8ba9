//! Arithmetic on 64 bits, and other steps that the routine is written in.

use super::{ADDRESS, CARRY, FLAGS, LENGTH};
use crate::emit::assembler::{Assembler, Label};
use crate::isa::encode::{self, Combine, Compare, imm, param, reg};
use crate::isa::{Operand, Predicate, RZ, halves};

/// The two words of a 64-bit operand.
pub type Wide = [Operand; 2];

pub fn pair(first: u8) -> Wide {
    [reg(first), reg(first + 1)]
}

/// A single register, without sign.
pub fn single(register: u8) -> Wide {
    [reg(register), reg(RZ)]
}

pub fn number(value: u64) -> Wide {
    halves(value).map(imm)
}

pub fn wide_param(offset: u32) -> Wide {
    [param(offset), param(offset + 4)]
}

impl Assembler {
    pub(super) fn mov_pair(&mut self, result: u8, [low, high]: Wide) {
        self.add_all([encode::mov(result, low), encode::mov(result + 1, high)]);
    }

    pub(super) fn add_pair(&mut self, result: u8, a: u8, [low, high]: Wide) {
        self.add_all([
            encode::add_carry(result, CARRY, a, low),
            encode::add_extended(result + 1, a + 1, high, CARRY),
        ]);
    }

    /// `result = a - b`.
    pub(super) fn subtract_pair(&mut self, result: u8, a: u8, b: u8) {
        let words = [
            encode::add_carry(result, CARRY, b, reg(a)),
            encode::add_extended(result + 1, b + 1, reg(a + 1), CARRY),
        ];
        self.add_all(words.map(encode::negating_first));
    }

    /// Compares with sign, which makes an address with its top bit set lie below every object.
    pub(super) fn compare_pair(
        &mut self,
        output: Predicate,
        a: u8,
        compare: Compare,
        [low, high]: Wide,
        combine: Combine,
    ) {
        self.add(encode::compare(CARRY, a, compare, low, Combine::ALONE));
        self.add(encode::extending(
            encode::signed(encode::compare(output, a + 1, compare, high, combine)),
            CARRY,
        ));
    }

    /// Whether the access leaves the range in the two pairs from `start`. Changes the pair `scratch`.
    pub(super) fn is_outside(&mut self, output: Predicate, start: u8, scratch: u8) {
        self.add_pair(scratch, ADDRESS, single(LENGTH));
        self.compare_pair(output, ADDRESS, Compare::Less, pair(start), Combine::ALONE);
        self.compare_pair(
            output,
            scratch,
            Compare::Greater,
            pair(start + 2),
            Combine::Or(output),
        );
    }

    pub(super) fn set(&mut self, output: Predicate, value: Predicate) {
        self.add(encode::set_predicate(output, value));
    }

    /// Makes `output` false in the threads where `condition` holds.
    pub(super) fn clear_if(&mut self, output: Predicate, condition: Predicate) {
        self.add(encode::set_predicate(output, Predicate::FALSE).when(condition));
    }

    /// Whether any of the flags in `mask` is set.
    pub(super) fn has_flag(&mut self, output: Predicate, mask: u32) {
        self.add(encode::test(output, FLAGS, imm(mask), Predicate::FALSE));
    }

    pub(super) fn flag_if(&mut self, mask: u32, condition: Predicate) {
        self.add(encode::or(FLAGS, FLAGS, imm(mask)).when(condition));
    }

    pub(super) fn jump_unless_any(&mut self, condition: Predicate, label: Label) {
        self.add(encode::vote(RZ, CARRY, condition));
        self.jump(encode::branch().when(!CARRY), label);
    }

    /// All threads run `body` if `condition` holds in any.
    pub(super) fn if_any(&mut self, condition: Predicate, body: impl FnOnce(&mut Self)) {
        let after = self.label();
        self.jump_unless_any(condition, after);
        body(self);
        self.settle();
        self.bind(after);
    }
}
