//! The routine that looks for unwritten memory under a legal read.
//!
//! It takes [`ADDRESS`] and [`LENGTH`] as the verdict left them, and the site in [`FLAGS`].

use std::mem::offset_of;

use gpusafe_uapi::device::unwritten::{PATTERN, STORED_MARKS, STORED_SHIFT};
use gpusafe_uapi::device::{Cause, Log};

use super::pairs::{number, pair, single};
use super::{ADDRESS, BAD, LENGTH, OPEN, Q, ROOT, ROOT_END, V, W, X, Y, flag, record};
use crate::emit::Job;
use crate::emit::assembler::Assembler;
use crate::isa::encode::{self, Combine, Compare, imm, reg};
use crate::isa::{Predicate, RZ};

/// As many as the widest load has. Of a bulk copy, these are the first.
const WORDS: usize = 4;

pub fn emit(job: &Job<'_>, asm: &mut Assembler) {
    let (reach, first) = (W, W + 1);
    let load = |bytes, pair, offset| encode::volatile(encode::load_global(V, bytes, pair, offset));
    let is = |output, register, compare, value, also| {
        encode::compare(output, register, compare, value, Combine::And(also))
    };
    // The verdict has made offsets of the addresses in shared and local memory.
    asm.add_all([
        is(OPEN, LENGTH, Compare::Unequal, reg(RZ), Predicate::TRUE),
        is(OPEN, ADDRESS + 1, Compare::Unequal, reg(RZ), OPEN),
        encode::and(reach, ADDRESS, imm(3)),
        encode::xor(X, ADDRESS, reg(reach)),
        encode::mov(X + 1, reg(ADDRESS + 1)),
        encode::add(reach, reach, reg(LENGTH)),
    ]);
    asm.set(BAD, Predicate::FALSE);
    for offset in (0..WORDS).rev().map(|word| 4 * word) {
        asm.add_all([
            is(Q, reach, Compare::Greater, imm(offset as u64), OPEN),
            load(4, X, offset).when(Q),
            is(Q, V, Compare::Equal, imm(PATTERN), Q),
            encode::mov(first, imm(offset as u64)).when(Q),
            encode::set_predicate(BAD, Predicate::TRUE).when(Q),
        ]);
    }
    asm.if_any(BAD, |asm| {
        asm.add_pair(X, X, single(first));
        locate_mark(job, X, V, Y, asm);
        asm.add_all([
            load(1, Y, offset_of!(Log, stored)).when(BAD),
            is(BAD, V, Compare::Equal, reg(RZ), BAD),
            encode::xor(Y, X, imm(4)),
            encode::mov(Y + 1, reg(X + 1)),
            load(4, Y, 0).when(BAD),
            is(Q, V, Compare::Unequal, imm(PATTERN), BAD),
        ]);
        asm.flag_if(flag::LONE_WORD, Q);
        asm.add(is(Q, first, Compare::Unequal, reg(RZ), BAD));
        asm.when(Q, |asm| asm.mov_pair(ADDRESS, pair(X)));
        asm.mov_pair(ROOT, number(0));
        asm.mov_pair(ROOT_END, number(0));
    });
    let causes = [(flag::LONE_WORD, Cause::UnwrittenWord)];
    record::emit(job, Cause::Unwritten, &causes, asm);
}

/// Makes the pair `log` such that [`Log::stored`] begins with the mark of `address`.
fn locate_mark(job: &Job<'_>, address: u8, scratch: u8, log: u8, asm: &mut Assembler) {
    asm.mov_pair(log, record::log(job));
    asm.add_all([
        encode::shift_right(scratch, address, imm(STORED_SHIFT), false),
        encode::and(scratch, scratch, imm(STORED_MARKS as u64 - 1)),
        encode::multiply_add_wide(log, scratch, imm(1), log, false),
    ]);
}

/// Marks [`ADDRESS`] where `stores_pattern` holds. Changes only [`ROOT`]'s two pairs.
pub fn mark(job: &Job<'_>, stores_pattern: Predicate, asm: &mut Assembler) {
    locate_mark(job, ADDRESS, ROOT_END, ROOT, asm);
    asm.add_all([
        encode::mov(ROOT_END, imm(1)),
        encode::store_global(ROOT, offset_of!(Log, stored), ROOT_END, 1).when(stores_pattern),
    ]);
}
