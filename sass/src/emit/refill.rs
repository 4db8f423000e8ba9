//! The short way out of a miss: each thread looks its address up among the objects that gpusafe placed.

use std::mem::offset_of;

use gpusafe_uapi::address::{CLASS_SHIFT, CLASS_SPREAD, SLOT_ENTRIES, SLOT_SHIFT_BIAS};
use gpusafe_uapi::device::{Entry, Tables};

use super::Job;
use super::assembler::Assembler;
use super::routine::frame;
use crate::checks::Test;
use crate::isa::encode::{self, Combine, Compare, imm, param, reg};
use crate::isa::{Predicate, RZ, STACK_POINTER};
use crate::parameter::header;
use crate::resources::UniformRange;

/// Sets `failed` where `test` does not lie in a live placed object, and puts one thread's object into
/// `cache`. For GPUs that compare addresses as doubles. Unless the kernel has registers for this,
/// nothing of the program's may be in flight.
pub fn emit(
    job: &Job<'_>,
    test: &Test,
    class: usize,
    cache: UniformRange,
    failed: Predicate,
    asm: &mut Assembler,
) {
    let (address, guard) = (test.subject.base, test.subject.guard);
    let start = job
        .resources
        .lookup
        .unwrap_or(if address / 4 == 1 { 8 } else { 4 });
    let roots = job.sites.classes[class]
        .group
        .map_or(0..0, |group| job.parameter.objects(group));
    let (end, tables) = (start + 2, job.parameter.field(header::TABLES));
    let saved = [(start, frame::ARGUMENTS), (end, frame::ARGUMENTS + 8)]
        .into_iter()
        .filter(|_| job.resources.lookup.is_none());
    asm.add_all(
        saved
            .clone()
            .map(|(pair, slot)| encode::store_local(STACK_POINTER, slot, pair, 8)),
    );
    let (class, index) = (start, start + 1);
    asm.add_all([
        encode::shift_right(
            class,
            address.saturating_add(1),
            imm(CLASS_SHIFT - 32),
            false,
        ),
        encode::mov(end, param(tables)),
        encode::mov(end + 1, param(tables + 4)),
        encode::add(index, class, imm(SLOT_SHIFT_BIAS)),
        encode::shift_right_low(index, address.min(RZ - 1), reg(index)),
        encode::multiply_add(index, class, imm(CLASS_SPREAD), index),
        encode::and(index, index, imm(SLOT_ENTRIES - 1)),
        encode::multiply_add_wide(end, index, imm(size_of::<Entry>() as u64), end, false),
        encode::load_global(start, 16, end, offset_of!(Tables, slots)),
        // A freed object's size and a pool's base have their top bit set, and no address is below that end.
        encode::add_carry(end, failed, end, reg(start)),
        encode::add_extended(end + 1, end + 1, reg(start + 1), failed),
        encode::signed(encode::compare(
            failed,
            start + 1,
            Compare::Less,
            reg(RZ),
            Combine::ALONE,
        )),
        encode::mov(end + 1, imm(-1)).when(failed),
    ]);
    // Only a verdict knows what may be reached from a part of a pool.
    for root in roots.step_by(size_of::<u64>()) {
        for (at_start, at_end) in [
            (Compare::AtMost, Compare::Greater),
            (Compare::Less, Compare::AtLeast),
        ] {
            asm.add_all([
                encode::compare_doubles(failed, start, at_start, param(root), Combine::ALONE),
                encode::compare_doubles(
                    failed,
                    end,
                    at_end,
                    param(root + job.parameter.ends()),
                    Combine::And(failed),
                ),
                encode::mov(end + 1, imm(-1)).when(failed),
            ]);
        }
    }
    let arch = asm.arch;
    asm.add_all(
        cache
            .registers()
            .into_iter()
            .zip(start..)
            .map(|(uniform, source)| encode::to_uniform(arch, uniform, source)),
    );
    for (bound, bytes) in [(start, test.bytes.start), (end, test.bytes.end)]
        .into_iter()
        .filter(|bound| bound.1 != 0)
    {
        let addend = bytes.wrapping_neg();
        asm.add_all([
            encode::add_carry(bound, failed, bound, imm(addend)),
            encode::add_extended(bound + 1, bound + 1, imm(addend >> 31), failed),
        ]);
    }
    asm.add(encode::compare_doubles(
        failed,
        address,
        Compare::Less,
        reg(start),
        Combine::And(guard),
    ));
    asm.add(
        encode::compare_doubles(
            failed,
            address,
            Compare::Greater,
            reg(end),
            Combine::Or(failed),
        )
        .when(guard),
    );
    asm.add_all(
        (test.mask != 0).then(|| encode::test(failed, address, imm(test.mask), failed).when(guard)),
    );
    // A double's operands are read later than a load may write them.
    asm.settle();
    asm.add_all(saved.map(|(pair, slot)| encode::load_local(pair, 8, STACK_POINTER, slot)));
}
