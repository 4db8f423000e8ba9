//! Tells a bug from an access that only failed its fast check.

use std::mem::offset_of;

use gpusafe_uapi::device::{ADDRESS_LIMIT, Log, NEAR_BYTES, Space, TablesHeader, WRAPPING_BYTES};

use super::lookup::{self, Tables};
use super::pairs::{number, pair, single};
use super::{
    ADDRESS, BAD, CARRY, DEAD, FLAGS, LENGTH, OPEN, P, Q, ROOT, ROOT_END, TARGET, TARGET_END,
    UNTRACKED, V, W, X, Y, Z, flag, frame, parts, record,
};
use crate::emit::Job;
use crate::emit::assembler::Assembler;
use crate::isa::encode::{self, Combine, Compare, imm, param, reg};
use crate::isa::{Predicate, RZ, STACK_POINTER, STACK_TOP, Word, halves};
use crate::parameter::{NOTHING, RANK_SHIFT, header};

/// The bits of a generic address that are an offset in shared or local memory.
const WINDOW_MASK: u32 = (1 << RANK_SHIFT) - 1;

/// So far from an object, the host is asked whether untracked memory is padding.
const PADDING_BYTES: u64 = 256;

/// Leaves [`BAD`] set for a bug, and then [`ROOT`] is the object to name. Else [`TARGET`] is the
/// object that holds the access.
pub fn emit(job: &Job<'_>, asm: &mut Assembler) {
    asm.add(encode::store_local(STACK_POINTER, frame::SHADOW, RZ, 4));
    nearest_root(job, asm);
    asm.has_flag(P, flag::EXACT);
    asm.set(OPEN, BAD);
    asm.clear_if(OPEN, P);
    asm.if_any(OPEN, |asm| {
        asm.add(encode::store_local(STACK_POINTER, frame::EXCUSABLE, RZ, 4));
        weigh_root(job, asm);
        windows(job, asm);
        lookup::heap(job, asm);
        // What the first round sees may be old, so it may only acquit.
        for tables in [Tables::Cached, Tables::Current] {
            asm.if_any(OPEN, |asm| {
                lookup::object(job, tables, asm);
                judge_target(asm);
                ask_about_padding(tables, asm);
            });
        }
        // Without a root to trust, name the object that the address is freed in, or just outside.
        asm.has_flag(P, flag::DOUBTFUL);
        asm.clear_if(P, !OPEN);
        asm.clear_if(P, Q);
        asm.when(P, name_target);
        asm.clear_if(P, !DEAD);
        asm.when(P, |asm| asm.mov_pair(ROOT_END, pair(ROOT)));
        if job.sites.look_up() {
            parts::narrow(job, asm);
        }
        tell_excused(job, asm);
    });
    asm.add(encode::and(FLAGS, FLAGS, imm(!flag::MISALIGNED)).when(BAD));
    asm.has_flag(P, flag::MISALIGNED);
    asm.add(encode::compare(
        P,
        LENGTH,
        Compare::Unequal,
        reg(RZ),
        Combine::And(P),
    ));
    asm.add(encode::set_predicate(BAD, Predicate::TRUE).when(P));
    asm.has_flag(Q, flag::space(Space::Shared) | flag::space(Space::Local));
    asm.clear_if(P, Q);
    asm.when(P, name_target);
}

/// Sets [`frame::EXCUSABLE`].
pub fn excusable() -> Word {
    encode::store_local(STACK_POINTER, frame::EXCUSABLE, ADDRESS + 1, 4)
}

/// Writes [`Log::excused`]. The cached load keeps all but the first few warps off the bus.
fn tell_excused(job: &Job<'_>, asm: &mut Assembler) {
    let offset = offset_of!(Log, excused);
    asm.add_all([
        encode::load_local(V, 4, STACK_POINTER, frame::EXCUSABLE),
        encode::compare(P, V, Compare::Unequal, reg(RZ), Combine::And(!BAD)),
    ]);
    asm.if_any(P, |asm| {
        asm.mov_pair(W, record::log(job));
        asm.add_all([
            encode::load_global(X, 4, W, offset),
            encode::compare(P, X, Compare::Equal, reg(RZ), Combine::And(P)),
            encode::store_global(W, offset, V, 4).when(P),
        ]);
    });
}

pub fn name_target(asm: &mut Assembler) {
    asm.mov_pair(ROOT, pair(TARGET));
    asm.mov_pair(ROOT_END, pair(TARGET_END));
}

/// Finds the object that the access is least far outside of. Leaves that distance in [`Z`], and in
/// [`V`] the object's place in the bank, plus four.
fn nearest_root(job: &Job<'_>, asm: &mut Assembler) {
    let (cursor, limit) = (W, W + 1);
    asm.mov_pair(W, pair(ROOT));
    for result in [ROOT, ROOT_END, Z] {
        asm.mov_pair(result, number(NOTHING));
    }
    let (next, done) = (asm.here(), asm.label());
    asm.add(encode::compare(
        P,
        cursor,
        Compare::AtLeast,
        reg(limit),
        Combine::ALONE,
    ));
    asm.jump(encode::branch().when(P), done);
    asm.add_all([
        encode::load_param(TARGET, 8, cursor, 0),
        encode::load_param(TARGET_END, 8, cursor, job.parameter.ends()),
    ]);
    asm.add(encode::add(cursor, cursor, imm(8)));
    asm.add_pair(Y, ADDRESS, single(LENGTH));
    asm.subtract_pair(X, TARGET, ADDRESS);
    asm.subtract_pair(Y, Y, TARGET_END);
    asm.compare_pair(P, Y, Compare::Greater, pair(X), Combine::ALONE);
    asm.when(P, |asm| asm.mov_pair(X, pair(Y)));
    asm.compare_pair(P, X, Compare::Less, pair(Z), Combine::ALONE);
    asm.when(P, |asm| {
        asm.mov_pair(Z, pair(X));
        asm.add(encode::add(V, cursor, imm(-4)));
        name_target(asm);
    });
    asm.jump(encode::branch(), next);
    asm.bind(done);
    asm.mov_pair(TARGET, pair(ROOT));
    asm.mov_pair(TARGET_END, pair(ROOT_END));
    asm.add(encode::compare(
        BAD,
        LENGTH,
        Compare::Unequal,
        reg(RZ),
        Combine::ALONE,
    ));
    asm.compare_pair(BAD, Z, Compare::Greater, number(0), Combine::And(BAD));
}

/// Sets the flags that say where an address must not be, given its root and its distance from that.
fn weigh_root(job: &Job<'_>, asm: &mut Assembler) {
    let (known, sure, narrow) = (DEAD, UNTRACKED, Q);
    let (strict, pools, gap) = (Y, Y + 1, V);
    asm.add(encode::compare(
        known,
        ROOT_END + 1,
        Compare::Less,
        imm(halves(ADDRESS_LIMIT)[1]),
        Combine::And(OPEN),
    ));
    asm.flag_if(flag::DOUBTFUL, !known);
    asm.if_any(known, |asm| {
        asm.has_flag(sure, flag::DOUBTFUL);
        asm.set(sure, !sure);
        asm.has_flag(narrow, flag::NARROW);
        asm.compare_pair(
            P,
            Z,
            Compare::AtMost,
            number(NEAR_BYTES),
            Combine::Or(narrow),
        );
        asm.clear_if(P, !sure);
        asm.flag_if(flag::NOT_UNTRACKED, P);

        weigh_gaps(job, known, sure, asm);
        asm.has_flag(narrow, flag::NARROW);
        asm.mov_pair(X, number(job.options.metadata_address));
        let fields = [
            (strict, offset_of!(TablesHeader, strict)),
            (pools, offset_of!(TablesHeader, pools)),
            (gap, offset_of!(TablesHeader, pool_gap)),
        ];
        asm.add_all(fields.map(|(result, field)| encode::load_global(result, 4, X, field)));
        asm.add(encode::compare(
            P,
            strict,
            Compare::Unequal,
            reg(RZ),
            Combine::And(sure),
        ));
        asm.flag_if(flag::NOT_OTHER, P);

        // A wide offset can be meant for another part of a pool, but none lies in the gap of a live one.
        asm.compare_pair(CARRY, ROOT, Compare::Equal, pair(ROOT_END), Combine::ALONE);
        asm.add(encode::mov(gap, imm(0)).when(CARRY));
        asm.compare_pair(P, Z, Compare::AtMost, single(gap), Combine::Or(P));
        weigh_wrap(asm);
        asm.add(encode::set_predicate(P, Predicate::TRUE).when(narrow));
        // A window's list may tell of other times than this launch's, so there the root alone decides.
        asm.set(CARRY, P);
        asm.clear_if(CARRY, !sure);
        asm.flag_if(flag::NOT_IN_WINDOW, CARRY);
        asm.add(encode::compare(
            P,
            pools,
            Compare::Unequal,
            reg(RZ),
            Combine::And(P),
        ));
        asm.clear_if(P, !known);
        asm.flag_if(flag::NOT_AROUND, P);
    });
}

/// Beyond the gaps around the root, the pointer may be a biased one: its offset then counts as wide.
/// Within them a freed root is believed, since a free reaches the tables later than the launch's bounds.
fn weigh_gaps(job: &Job<'_>, known: Predicate, sure: Predicate, asm: &mut Assembler) {
    let (freed, beyond) = (Q, P);
    asm.compare_pair(P, ADDRESS, Compare::Less, pair(ROOT), Combine::ALONE);
    asm.add_all([
        encode::add(V, V, imm(-4)).when(P),
        encode::load_param(X, 4, V, 2 * job.parameter.ends()).when(known),
        encode::compare(beyond, X, Compare::Unequal, reg(RZ), Combine::And(known)),
    ]);
    asm.compare_pair(beyond, Z, Compare::AtLeast, single(X), Combine::And(beyond));
    asm.add(encode::and(FLAGS, FLAGS, imm(!flag::NARROW)).when(beyond));
    asm.compare_pair(
        freed,
        ROOT,
        Compare::Equal,
        pair(ROOT_END),
        Combine::And(sure),
    );
    asm.clear_if(freed, beyond);
    asm.flag_if(flag::NOT_AROUND | flag::NOT_IN_WINDOW, freed);

    // Whichever pointer is meant, it finds no object in a window's gap, unless the host knows too few.
    let (vacant, meets_unknown) = (Q, param(job.parameter.field(header::MEETS_UNKNOWN)));
    asm.add(encode::compare(
        vacant,
        RZ,
        Compare::Equal,
        meets_unknown,
        Combine::And(known),
    ));
    asm.clear_if(vacant, beyond);
    asm.flag_if(flag::NOT_IN_WINDOW, vacant);
}

/// Sets [`P`] where the address lies as far below the root as an offset that wrapped may.
fn weigh_wrap(asm: &mut Assembler) {
    asm.subtract_pair(X, ROOT_END, ROOT);
    asm.compare_pair(
        CARRY,
        X,
        Compare::AtLeast,
        number(WRAPPING_BYTES),
        Combine::ALONE,
    );
    asm.when(!CARRY, |asm| asm.mov_pair(X, number(0)));
    asm.compare_pair(CARRY, ADDRESS, Compare::Less, pair(ROOT), Combine::ALONE);
    asm.when(!CARRY, |asm| asm.mov_pair(X, number(0)));
    asm.compare_pair(P, Z, Compare::AtMost, pair(X), Combine::Or(P));
}

/// Judges the addresses of shared and local memory, and makes them offsets in those.
fn windows(job: &Job<'_>, asm: &mut Assembler) {
    let (shared, local) = (DEAD, UNTRACKED);
    asm.add_all([
        encode::is_shared(asm.arch, shared, ADDRESS),
        encode::is_local(local, ADDRESS),
    ]);
    asm.mov_pair(W, number(0));
    for (is_in, space) in [(shared, Space::Shared), (local, Space::Local)] {
        asm.clear_if(is_in, !OPEN);
        asm.flag_if(flag::space(space), is_in);
        asm.when(is_in, |asm| {
            asm.add_all([
                encode::and(W, ADDRESS, imm(!WINDOW_MASK)),
                encode::mov(W + 1, reg(ADDRESS + 1)),
            ]);
            asm.add_all([
                encode::and(ADDRESS, ADDRESS, imm(WINDOW_MASK)),
                encode::mov(ADDRESS + 1, imm(0)),
            ]);
        });
    }
    asm.add(encode::and(V, FLAGS, imm(flag::SPACE)));
    asm.add(encode::compare(
        shared,
        V,
        Compare::Equal,
        imm(flag::space(Space::Shared)),
        Combine::And(OPEN),
    ));
    asm.add(encode::compare(
        local,
        V,
        Compare::Equal,
        imm(flag::space(Space::Local)),
        Combine::And(OPEN),
    ));
    asm.add(encode::shift_right(V, ADDRESS, imm(RANK_SHIFT), false));
    asm.add(encode::compare(
        P,
        V,
        Compare::Less,
        param(job.parameter.field(header::CLUSTER_BLOCKS)),
        Combine::And(shared),
    ));
    asm.add(encode::and(ADDRESS, ADDRESS, imm(WINDOW_MASK)).when(P));
    let shared_range = [
        imm(job.kernel.shared_start()),
        param(job.parameter.field(header::SHARED_END)),
    ];
    for (is_in, [start, end]) in [
        (shared, shared_range),
        (local, [reg(STACK_POINTER), param(STACK_TOP)]),
    ] {
        asm.when(is_in, |asm| {
            asm.mov_pair(ROOT, [start, imm(0)]);
            asm.mov_pair(ROOT_END, [end, imm(0)]);
        });
    }
    asm.add(encode::set_predicate(shared, Predicate::TRUE).when(local));
    asm.when(shared, |asm| {
        asm.is_outside(BAD, ROOT, X);
        asm.add_pair(TARGET, ROOT, pair(W));
        asm.add_pair(TARGET_END, ROOT_END, pair(W));
        asm.set(OPEN, Predicate::FALSE);
    });
}

/// Acquits by what [`lookup::object`] found. Leaves in [`Q`] whether the access is inside a live object.
fn judge_target(asm: &mut Assembler) {
    asm.is_outside(Q, TARGET, X);
    asm.set(Q, !Q);
    asm.clear_if(Q, DEAD);
    asm.compare_pair(P, ROOT, Compare::AtLeast, pair(TARGET), Combine::ALONE);
    asm.compare_pair(P, ROOT, Compare::Less, pair(TARGET_END), Combine::And(P));
    asm.add(encode::mov(V, imm(flag::NOT_OTHER)));
    asm.add(encode::mov(V, imm(flag::NOT_AROUND)).when(P));
    asm.add(encode::mov(V, imm(flag::NOT_UNTRACKED)).when(UNTRACKED));
    asm.add(encode::set_predicate(Q, Predicate::TRUE).when(UNTRACKED));
    asm.add(encode::test(BAD, FLAGS, reg(V), !Q).when(OPEN));
    asm.clear_if(OPEN, !BAD);
}

/// Untracked memory just beside an object may be padding, which only the host knows. A warp
/// remembers a gap without those margins. An old copy may have a gap where an object is, so there
/// the question stays open.
fn ask_about_padding(tables: Tables, asm: &mut Assembler) {
    asm.set(P, UNTRACKED);
    asm.clear_if(P, OPEN);
    asm.when(P, |asm| {
        asm.add_pair(TARGET, TARGET, number(PADDING_BYTES));
        asm.add_pair(TARGET_END, TARGET_END, number(PADDING_BYTES.wrapping_neg()));
    });
    asm.when(P, |asm| asm.is_outside(Q, TARGET, X));
    asm.clear_if(P, !Q);
    match tables {
        Tables::Cached => asm.add(encode::set_predicate(OPEN, Predicate::TRUE).when(P)),
        Tables::Current => asm.flag_if(flag::BESIDE, P),
    }
    asm.add(encode::set_predicate(BAD, Predicate::TRUE).when(P));
}

/// Gives every thread, in [`ROOT`], the target of one whose access is legal.
pub fn share_bounds(asm: &mut Assembler) {
    asm.add(encode::compare(
        P,
        LENGTH,
        Compare::Unequal,
        reg(RZ),
        Combine::And(!BAD),
    ));
    asm.add_all([encode::vote(V, P, P), encode::highest_bit(V, V)]);
    asm.add_all((0..4).map(|step| encode::shuffle(ROOT + step, TARGET + step, V)));
    asm.add(encode::mov(ROOT + 1, imm(halves(NOTHING)[1])).when(!P));
}
