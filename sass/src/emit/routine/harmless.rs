//! Finds the bad accesses that cannot fault, for [`Options::permissive`](crate::Options::permissive).

use gpusafe_uapi::device::{Space, VECTOR_BYTES};

use super::pairs::{number, pair};
use super::{
    ADDRESS, BAD, DEAD, FLAGS, OPEN, P, Q, TARGET, TARGET_END, UNTRACKED, V, X, flag, frame, lookup,
};
use crate::emit::Job;
use crate::emit::assembler::Assembler;
use crate::isa::encode::{self, Combine, Compare, imm, param};
use crate::isa::{Predicate, STACK_POINTER};
use crate::parameter::header;

/// The result. The record leaves it as it is.
pub const HARMLESS: Predicate = OPEN;

/// To come before the verdict, which forgets that an access out of bounds is also misaligned.
pub fn keep_flags(asm: &mut Assembler) {
    asm.add(encode::store_local(STACK_POINTER, frame::FLAGS, FLAGS, 4));
}

/// Sets [`HARMLESS`] after the verdict. Changes [`TARGET`] only where the access is a bug.
pub fn emit(job: &Job<'_>, asm: &mut Assembler) {
    asm.set(HARMLESS, Predicate::FALSE);
    asm.if_any(BAD, |asm| {
        mapped_range(job, asm);
        // A bad local access has left the stack.
        bad_without(flag::space(Space::Local) | flag::BESIDE, asm);
        asm.add_all([
            encode::load_local(V, 4, STACK_POINTER, frame::FLAGS),
            encode::test(P, V, imm(flag::MISALIGNED), Predicate::FALSE),
        ]);
        asm.clear_if(OPEN, P);

        // It must start in the range. A vector may end in its padding.
        asm.compare_pair(
            OPEN,
            ADDRESS,
            Compare::Less,
            pair(TARGET_END),
            Combine::And(OPEN),
        );
        asm.when(OPEN, |asm| {
            asm.add_pair(TARGET_END, TARGET_END, number(VECTOR_BYTES - 1));
            asm.add(encode::and(
                TARGET_END,
                TARGET_END,
                imm(!(VECTOR_BYTES - 1)),
            ));
        });
        asm.is_outside(Q, TARGET, X);
        asm.clear_if(HARMLESS, Q);
        asm.add(encode::and(FLAGS, FLAGS, imm(!flag::FATAL)).when(HARMLESS));
    });
}

/// Sets [`OPEN`] where the access is bad, and has none of `flags`.
fn bad_without(flags: u32, asm: &mut Assembler) {
    asm.has_flag(P, flags);
    asm.set(OPEN, BAD);
    asm.clear_if(OPEN, P);
}

/// Makes [`TARGET`] the mapped memory at a bad access, or zeros. In the heap it is the block already.
fn mapped_range(job: &Job<'_>, asm: &mut Assembler) {
    bad_without(flag::SPACE | flag::BESIDE, asm);
    asm.if_any(OPEN, |asm| {
        lookup::mapping(job, asm);
        asm.add(encode::set_predicate(DEAD, Predicate::TRUE).when(UNTRACKED));
        asm.clear_if(DEAD, !OPEN);
        asm.when(DEAD, |asm| lookup::set_target(asm, number(0), number(0)));
    });
    asm.has_flag(P, flag::space(Space::Shared));
    asm.clear_if(P, !BAD);
    asm.when(P, |asm| {
        let end = param(job.parameter.field(header::SHARED_END));
        lookup::set_target(asm, [imm(job.kernel.shared_start()), imm(0)], [end, imm(0)]);
    });
}
