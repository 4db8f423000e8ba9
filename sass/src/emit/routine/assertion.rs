//! The routine that records a failed assertion, from the arguments of `__assertfail`, which it keeps.

use std::mem::offset_of;

use gpusafe_uapi::device::{ASSERTION_TEXT_BYTES, Assertion, Log};

use super::pairs::{number, pair, wide_param};
use super::{BAD, P, Q, V, W, X, Y, Z, record};
use crate::emit::Job;
use crate::emit::assembler::Assembler;
use crate::isa::encode::{self, Combine, Compare, imm, reg, special};
use crate::isa::{Predicate, RZ};
use crate::parameter::header;

/// Where `__assertfail` takes its arguments.
const MESSAGE: u8 = 4;
const FILE: u8 = 6;
const LINE: u8 = 8;

/// The thread that writes the record.
const FIRST: Predicate = BAD;

/// How often a warp asks whether the record is whole, before its own call ends every thread.
const MAX_POLLS: u32 = 1 << 14;

pub fn emit(job: &Job<'_>, asm: &mut Assembler) {
    let follows = P;
    asm.mov_pair(W, record::log(job));
    asm.add_pair(W, W, number(offset_of!(Log, assertion) as u64));
    asm.add_all([
        encode::vote(X, Predicate::TRUE, Predicate::TRUE),
        encode::read_special(Y, special::LOWER_LANES),
        encode::test(follows, X, reg(Y), Predicate::FALSE),
        encode::mov(X, imm(1)),
        encode::fetch_add(V, W, offset_of!(Assertion, claims), X).when(!follows),
        encode::compare(FIRST, V, Compare::Equal, reg(RZ), Combine::And(!follows)),
    ]);
    asm.if_any(FIRST, |asm| write(job, asm));
    asm.set(Q, Predicate::TRUE);
    repeat(MAX_POLLS, asm, |asm| {
        let is_written = encode::load_global(V, 4, W, offset_of!(Assertion, is_written));
        asm.add_all([
            encode::volatile(is_written),
            encode::compare(Q, V, Compare::Equal, reg(RZ), Combine::ALONE),
        ]);
    });
}

fn write(job: &Job<'_>, asm: &mut Assembler) {
    let texts = [
        (MESSAGE, offset_of!(Assertion, message)),
        (FILE, offset_of!(Assertion, file)),
    ];
    for (text, field) in texts {
        asm.mov_pair(X, pair(text));
        asm.mov_pair(Y, pair(W));
        asm.set(Q, FIRST);
        repeat(ASSERTION_TEXT_BYTES as u64, asm, |asm| {
            asm.add_all([
                encode::load_global(V, 1, X, 0).when(Q),
                encode::store_global(Y, field, V, 1).when(Q),
                encode::compare(Q, V, Compare::Unequal, reg(RZ), Combine::And(Q)),
            ]);
            asm.add_pair(X, X, number(1));
            asm.add_pair(Y, Y, number(1));
        });
    }
    asm.mov_pair(X, wide_param(job.parameter.field(header::LAUNCH)));
    asm.add_pair(X, X, number(1));
    asm.mov_pair(Y, number(job.options.tag));
    asm.when(FIRST, |asm| {
        asm.add_all([
            encode::store_global(W, offset_of!(Assertion, launch), X, 8),
            encode::store_global(W, offset_of!(Assertion, module), Y, 8),
            encode::store_global(W, offset_of!(Assertion, line), LINE, 4),
        ]);
        record::indices(
            offset_of!(Assertion, thread),
            offset_of!(Assertion, block),
            asm,
        );
        asm.add_all([
            encode::fence(),
            encode::mov(X, imm(1)),
            encode::store_global(W, offset_of!(Assertion, is_written), X, 4),
            encode::fence(),
        ]);
    });
}

/// Runs `body` until [`Q`] holds in no thread, but at most so many `times`, which [`Z`] counts.
fn repeat(times: impl Into<i128>, asm: &mut Assembler, body: impl FnOnce(&mut Assembler)) {
    asm.add(encode::mov(Z, imm(times)));
    let again = asm.here();
    body(asm);
    asm.add_all([
        encode::add(Z, Z, imm(-1)),
        encode::compare(Q, Z, Compare::Unequal, reg(RZ), Combine::And(Q)),
        encode::vote(RZ, P, Q),
    ]);
    asm.jump(encode::branch().when(P), again);
}
