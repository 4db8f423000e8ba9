//! Narrows a pool to the part of it at an address, by [`shadow`] memory.
//!
//! The pointer that the address came from is not known. So the only bugs are an access to a released
//! part, and one just behind a live part where the pool promises that nothing else lies.

use std::mem::offset_of;

use gpusafe_uapi::device::{ARRIVALS, Entry, Tables, TablesHeader, shadow};

use super::pairs::{number, pair, single, wide_param};
use super::{
    ADDRESS, BAD, DEAD, LENGTH, OPEN, P, Q, ROOT, ROOT_END, TARGET, TARGET_END, UNTRACKED, V, W, X,
    Y, Z, frame, verdict,
};
use crate::emit::Job;
use crate::emit::assembler::Assembler;
use crate::isa::encode::{self, Combine, Compare, imm, reg};
use crate::isa::{Predicate, RZ, STACK_POINTER};
use crate::parameter::header;

/// Granules of the pool: the one that is read, the address's, the first known of its part, and how many
/// there are. All but the first are written only where [`OPEN`] holds.
const INDEX: u8 = V;
const OWN: u8 = ROOT;
const FIRST: u8 = ROOT + 1;
const COUNT: u8 = ROOT_END;
/// What [`read`] gives, besides the word in [`W`].
const GROUP: u8 = X;
const CODE: u8 = Y;
const JUMPS: Predicate = P;
/// The access is a bug if the shadow tells the truth.
const SUSPECT: Predicate = UNTRACKED;

const GRANULE_SHIFT: u32 = shadow::GRANULE_BYTES.ilog2();
const WORD_GRANULES: i32 = 8;

/// Where an access is legal so far and [`TARGET`] is a pool, makes that the part, or sets [`BAD`].
pub fn narrow(job: &Job<'_>, asm: &mut Assembler) {
    asm.add(encode::load_local(V, 4, STACK_POINTER, frame::SHADOW));
    asm.add(encode::compare(
        OPEN,
        V,
        Compare::Unequal,
        reg(RZ),
        Combine::And(!BAD),
    ));
    asm.if_any(OPEN, |asm| {
        asm.mov_pair(W, wide_param(job.parameter.field(header::TABLES)));
        asm.add(encode::load_global(
            X,
            16,
            W,
            offset_of!(TablesHeader, shadow),
        ));
        asm.compare_pair(OPEN, Y, Compare::Equal, pair(W), Combine::And(OPEN));
        asm.add(encode::multiply_add_wide(
            Z,
            V,
            imm(shadow::UNIT_BYTES),
            X,
            false,
        ));
        search(asm);
        bounds(asm);
        asm.add(verdict::excusable().when(SUSPECT));
        asm.if_any(SUSPECT, |asm| excuse(job, asm));
        asm.add(encode::set_predicate(BAD, Predicate::TRUE).when(SUSPECT));
    });
}

/// Reads granule [`INDEX`] of the shadow at [`Z`]. Outside the pool it is vacant.
fn read(asm: &mut Assembler) {
    asm.add_all([
        encode::compare(Q, INDEX, Compare::Less, reg(COUNT), Combine::And(OPEN)),
        encode::and(GROUP, INDEX, imm(-WORD_GRANULES)),
        encode::multiply_add_wide(Y, GROUP, imm(1), Z, false),
    ]);
    asm.mov_pair(W, number(0));
    asm.add_all([
        encode::load_global(W, 8, Y, 0).when(Q),
        encode::and(CODE, W, imm(u8::MAX)),
        encode::compare(
            JUMPS,
            CODE,
            Compare::Equal,
            imm(shadow::JUMP),
            Combine::ALONE,
        ),
        encode::and(CODE, INDEX, imm(WORD_GRANULES - 1)),
        encode::shift_left(CODE, CODE, imm(u8::BITS.ilog2())),
        encode::shift_right_low(CODE, W, reg(CODE)),
        encode::and(CODE, CODE, imm(u8::MAX)),
        encode::mov(CODE, imm(shadow::MORE)).when(JUMPS),
    ]);
}

/// Goes to the last granule of the part at the address, or of one that ends just before it.
fn search(asm: &mut Assembler) {
    asm.add_all([
        encode::and(X, TARGET, imm(!(shadow::GRANULE_BYTES - 1))),
        encode::mov(X + 1, reg(TARGET + 1)),
    ]);
    asm.subtract_pair(Y, ADDRESS, X);
    asm.subtract_pair(X, TARGET_END, X);
    asm.add_pair(X, X, number(shadow::GRANULE_BYTES - 1));
    asm.add(encode::shift_right_low(INDEX, Y, imm(GRANULE_SHIFT)));
    asm.when(OPEN, |asm| {
        asm.add_all([
            encode::mov(OWN, reg(INDEX)),
            encode::shift_right_low(COUNT, X, imm(GRANULE_SHIFT)),
        ])
    });
    read(asm);
    asm.add_all([
        encode::compare(Q, CODE, Compare::Equal, imm(shadow::VACANT), Combine::ALONE),
        encode::add(INDEX, INDEX, imm(-1)).when(Q),
        encode::mov(FIRST, reg(INDEX)).when(OPEN),
    ]);

    let step = asm.here();
    read(asm);
    asm.when(JUMPS, |asm| {
        asm.add_all([
            encode::shift_right_low(W, W, imm(u8::BITS)),
            encode::and(W, W, imm((1 << shadow::JUMP_BITS) - 1)),
            encode::negating_first(encode::add(FIRST, W, reg(GROUP))),
            encode::shift_right(
                W,
                W + 1,
                imm(u8::BITS + shadow::JUMP_BITS - u32::BITS),
                false,
            ),
            encode::add(GROUP, GROUP, reg(W)),
        ]);
    });
    // Each step goes forward, also through a word that is half painted.
    asm.add_all([
        encode::compare(Q, CODE, Compare::Equal, imm(shadow::MORE), Combine::ALONE),
        encode::add(INDEX, INDEX, imm(1)).when(Q),
        encode::compare(
            JUMPS,
            GROUP,
            Compare::Greater,
            reg(INDEX),
            Combine::And(JUMPS),
        ),
        encode::mov(INDEX, reg(GROUP)).when(JUMPS),
    ]);
    asm.if_any(Q, |asm| asm.jump(encode::branch(), step));
}

/// Makes the part the [`ROOT`] of a [`SUSPECT`], without a size if it is released, and else the [`TARGET`].
fn bounds(asm: &mut Assembler) {
    for unknown in [shadow::VACANT, shadow::OPEN] {
        asm.add(encode::compare(
            OPEN,
            CODE,
            Compare::Unequal,
            imm(unknown),
            Combine::And(OPEN),
        ));
    }
    asm.add(encode::compare(
        DEAD,
        CODE,
        Compare::AtLeast,
        imm(shadow::RELEASED),
        Combine::And(OPEN),
    ));
    asm.when(DEAD, |asm| {
        asm.add_all([
            encode::add(CODE, CODE, imm(-i32::from(shadow::RELEASED))),
            encode::add(CODE, CODE, reg(CODE)),
        ]);
    });
    asm.add_all([
        encode::and(W, ADDRESS, imm(!(shadow::GRANULE_BYTES - 1))),
        encode::mov(W + 1, reg(ADDRESS + 1)),
    ]);
    for (bound, granule) in [(X, INDEX), (W, FIRST)] {
        asm.add_all([
            encode::negating_first(encode::add(V, OWN, reg(granule))),
            encode::multiply_add_wide(bound, V, imm(shadow::GRANULE_BYTES), W, true),
        ]);
    }
    asm.add_pair(X, X, single(CODE));

    let assign = |asm: &mut Assembler, guard, first, [start, end]: [u8; 2]| {
        asm.when(guard, |asm| {
            asm.mov_pair(first, pair(start));
            asm.mov_pair(first + 2, pair(end));
        });
    };
    assign(asm, OPEN, ROOT, [W, X]);
    asm.compare_pair(SUSPECT, ADDRESS, Compare::Less, pair(X), Combine::And(DEAD));
    assign(asm, SUSPECT, ROOT, [ADDRESS; 2]);
    asm.clear_if(OPEN, DEAD);
    asm.add_pair(Y, ADDRESS, single(LENGTH));
    asm.compare_pair(P, Y, Compare::Greater, pair(X), Combine::And(OPEN));
    asm.add(encode::set_predicate(SUSPECT, Predicate::TRUE).when(P));
    asm.clear_if(OPEN, P);
    assign(asm, OPEN, TARGET, [W, X]);
}

/// Clears [`SUSPECT`] unless the host's tables show that the shadow is true for the address.
fn excuse(job: &Job<'_>, asm: &mut Assembler) {
    let (cursor, known) = (Z, Z + 1);
    let host =
        |result, bytes, field| encode::volatile(encode::load_global(result, bytes, W, field));
    let start = |asm: &mut Assembler| asm.mov_pair(W, number(job.options.metadata_address));
    let require = |asm: &mut Assembler, value, compare, operand| {
        asm.add(encode::compare(
            SUSPECT,
            value,
            compare,
            operand,
            Combine::And(SUSPECT),
        ));
    };
    start(asm);
    asm.add_all([
        host(V, 4, offset_of!(TablesHeader, shadow_paused)),
        host(Z, 4, offset_of!(TablesHeader, gaps_in_use)),
        host(X, 16, offset_of!(TablesHeader, shadow)),
        encode::or(V, V, reg(Z)).when(!DEAD),
    ]);
    require(asm, V, Compare::Equal, reg(RZ));
    asm.compare_pair(
        SUSPECT,
        Y,
        Compare::Equal,
        wide_param(job.parameter.field(header::TABLES)),
        Combine::And(SUSPECT),
    );

    // Parts that have come since the shadow was painted, or since all earlier launches ended.
    asm.add_all([
        encode::volatile(encode::load_global(V, 4, X, 0)).when(SUSPECT),
        host(known, 4, offset_of!(TablesHeader, arrivals_settled)),
        encode::negating_first(encode::add(X, known, reg(V))),
        encode::signed(encode::compare(
            Q,
            X,
            Compare::Greater,
            reg(RZ),
            Combine::ALONE,
        )),
        encode::mov(known, reg(V)).when(Q),
        encode::mov(cursor, reg(known)),
    ]);
    let next = asm.here();
    start(asm);
    asm.add_all([
        host(V, 4, offset_of!(TablesHeader, arrivals)),
        encode::negating_first(encode::add(X, known, reg(V))),
    ]);
    require(asm, X, Compare::Less, imm(ARRIVALS as u64));
    asm.add(encode::compare(
        P,
        cursor,
        Compare::Unequal,
        reg(V),
        Combine::And(SUSPECT),
    ));
    asm.if_any(P, |asm| {
        asm.add_all([
            encode::and(V, cursor, imm(ARRIVALS as u64 - 1)),
            encode::multiply_add_wide(W, V, imm(size_of::<Entry>() as u64), W, false),
            host(X, 16, offset_of!(Tables, arrivals)),
            encode::add(cursor, cursor, imm(1)).when(P),
        ]);
        asm.add_pair(Y, Y, pair(X));
        asm.compare_pair(P, ADDRESS, Compare::Less, pair(Y), Combine::And(P));
        asm.add_pair(Y, ADDRESS, single(LENGTH));
        asm.compare_pair(P, Y, Compare::Greater, pair(X), Combine::And(P));
        asm.clear_if(SUSPECT, P);
        asm.jump(encode::branch(), next);
    });
}
