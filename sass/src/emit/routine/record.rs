//! Counts the bad accesses of a warp. Only the first at each site is written to the log.

use std::mem::offset_of;

use gpusafe_uapi::device::{Cause, HIT_COUNTERS, LOG_RECORDS, Log, Metadata, Record, hit_counter};

use super::pairs::{Wide, number, single, wide_param};
use super::{ADDRESS, BAD, FLAGS, LENGTH, P, Q, ROOT, ROOT_END, V, W, X, Y, Z, flag};
use crate::emit::Job;
use crate::emit::assembler::Assembler;
use crate::isa::encode::{self, Combine, Compare, imm, reg, special};
use crate::isa::{Predicate, RZ};
use crate::parameter::header;

/// A kernel that has failed so often at one site may be in a loop that waits for the access.
const ENDLESS_HITS: u32 = 1 << 16;

pub fn log(job: &Job<'_>) -> Wide {
    number(job.options.metadata_address + offset_of!(Metadata, log) as u64)
}

/// A record's cause is the last of `flagged` whose flag is set, or else the `usual` one.
pub fn emit(job: &Job<'_>, usual: Cause, flagged: &[(u32, Cause)], asm: &mut Assembler) {
    let (leader, hits) = (P, V);
    asm.if_any(BAD, |asm| {
        asm.add_all([
            encode::vote(X, Predicate::TRUE, BAD),
            encode::read_special(Y, special::LOWER_LANES),
        ]);
        asm.add_all([
            encode::test(leader, X, reg(Y), !BAD),
            encode::count_bits(X, X),
        ]);
        asm.set(leader, !leader);
        asm.add_all([
            encode::add(Y, FLAGS, imm(hit_counter(job.options.tag, 0) as u64)),
            encode::and(Y, Y, imm(HIT_COUNTERS as u64 - 1)),
        ]);
        asm.mov_pair(W, log(job));
        asm.add(encode::multiply_add_wide(
            Z,
            Y,
            imm(size_of::<u32>() as u64),
            W,
            false,
        ));
        asm.add(encode::fetch_add(hits, Z, offset_of!(Log, hits), X).when(leader));
        linger(leader, hits, asm);
        asm.add(encode::compare(
            Q,
            hits,
            Compare::Equal,
            reg(RZ),
            Combine::And(leader),
        ));
        asm.if_any(Q, |asm| {
            write(job, usual, flagged, asm);
            if job.options.halts && usual == Cause::Bounds {
                trap_if_wanted(job, asm);
            }
        });
        asm.has_flag(Q, flag::FATAL);
        asm.clear_if(Q, !leader);
        asm.has_flag(super::CARRY, flag::BESIDE);
        asm.clear_if(Q, super::CARRY);
        asm.add(encode::compare(
            Q,
            hits,
            Compare::AtLeast,
            imm(ENDLESS_HITS),
            Combine::And(Q),
        ));
        asm.if_any(Q, |asm| asm.add(encode::trap()));
    });
}

/// Ends the context where [`Q`] holds, unless the host may yet acquit the access.
fn trap_if_wanted(job: &Job<'_>, asm: &mut Assembler) {
    asm.has_flag(super::CARRY, flag::BESIDE);
    asm.clear_if(Q, super::CARRY);
    asm.mov_pair(W, log(job));
    asm.add_all([
        encode::volatile(encode::load_global(X, 4, W, offset_of!(Log, traps))),
        encode::compare(Q, X, Compare::Unequal, reg(RZ), Combine::And(Q)),
    ]);
    asm.if_any(Q, |asm| asm.add(encode::trap()));
}

/// Gives the warp that writes the record time to finish. Some bad accesses happen all the same, and
/// one that faults ends every thread.
fn linger(leader: Predicate, hits: u8, asm: &mut Assembler) {
    const ROUND_TRIPS: usize = 8;
    /// The threads of a few blocks. Any later ones come long after the record.
    const EARLY_HITS: u32 = 1 << 12;
    asm.add_all([
        encode::compare(Q, hits, Compare::Unequal, reg(RZ), Combine::And(leader)),
        encode::compare(Q, hits, Compare::Less, imm(EARLY_HITS), Combine::And(Q)),
    ]);
    asm.if_any(Q, |asm| {
        for _ in 0..ROUND_TRIPS {
            asm.add(encode::volatile(encode::load_global(
                X,
                4,
                W,
                offset_of!(Log, tickets),
            )));
            asm.settle();
        }
    });
}

/// Writes a record where [`Q`] holds, into the log at [`W`].
fn write(job: &Job<'_>, usual: Cause, flagged: &[(u32, Cause)], asm: &mut Assembler) {
    let ticket = Z;
    let store = |field: usize, source: u8, bytes: u8| {
        encode::store_global(W, offset_of!(Log, records) + field, source, bytes)
    };
    asm.add(encode::mov(Z + 1, imm(usual as u32)));
    for &(flag, cause) in flagged {
        asm.has_flag(super::CARRY, flag);
        asm.add(encode::mov(Z + 1, imm(cause as u32)).when(super::CARRY));
    }
    asm.when(Q, |asm| {
        asm.add_all([
            encode::mov(X, imm(1)),
            encode::fetch_add(ticket, W, offset_of!(Log, tickets), X),
        ]);
        asm.add_all([
            encode::and(X, ticket, imm(LOG_RECORDS as u64 - 1)),
            encode::multiply_add_wide(W, X, imm(size_of::<Record>() as u64), W, false),
        ]);
        asm.add(store(offset_of!(Record, cause), Z + 1, 4));
        asm.add_all([
            encode::and(X, FLAGS, imm(flag::SITE)),
            store(offset_of!(Record, site), X, 4),
        ]);
        asm.add_all([
            encode::and(X, FLAGS, imm(flag::SPACE)),
            encode::shift_right(X, X, imm(flag::SPACE_SHIFT), false),
        ]);
        asm.add_all([
            store(offset_of!(Record, space), X, 4),
            store(offset_of!(Record, address), ADDRESS, 8),
            store(offset_of!(Record, object_base), ROOT, 8),
        ]);
        asm.subtract_pair(X, ROOT_END, ROOT);
        asm.add(store(offset_of!(Record, object_size), X, 8));
        for (field, value) in [
            (offset_of!(Record, length), single(LENGTH)),
            (offset_of!(Record, module), number(job.options.tag)),
            (
                offset_of!(Record, launch),
                wide_param(job.parameter.field(header::LAUNCH)),
            ),
        ] {
            asm.mov_pair(X, value);
            asm.add(store(field, X, 8));
        }
        let records = offset_of!(Log, records);
        indices(
            records + offset_of!(Record, thread),
            records + offset_of!(Record, block),
            asm,
        );
        asm.add_all([
            encode::fence(),
            encode::add(ticket, ticket, imm(1)),
            store(offset_of!(Record, sequence), ticket, 4),
            encode::fence(),
        ]);
    });
}

/// Stores `threadIdx` and `blockIdx` at these offsets from [`W`]. Changes [`X`].
pub fn indices(thread: usize, block: usize, asm: &mut Assembler) {
    for (field, first) in [(thread, special::THREAD), (block, special::BLOCK)] {
        for axis in 0..3 {
            asm.add_all([
                encode::read_special(X, first + axis),
                encode::store_global(W, field + 4 * usize::from(axis), X, 4),
            ]);
        }
    }
}
