//! Finds the object at an address, in the tables of [`gpusafe_uapi::device`] or in the device heap.

use std::mem::offset_of;

use gpusafe_uapi::address::{CLASS_SHIFT, CLASS_SPREAD, SLOT_ENTRIES, SLOT_SHIFT_BIAS};
use gpusafe_uapi::device::{
    self, ADDRESS_LIMIT, Entry, FOREIGN_ENTRIES, ListHeader, NULL_BYTES, Space, TablesHeader,
    shadow,
};
use gpusafe_uapi::heap::{Block, GRANULE_BYTES, Heap, PAGE_GRANULES, Page};

use super::pairs::{number, pair, wide_param};
use super::{
    ADDRESS, BAD, CARRY, DEAD, FLAGS, OPEN, P, Q, ROOT, TARGET, TARGET_END, UNTRACKED, V, W, X, Y,
    Z, flag, frame, verdict,
};
use crate::emit::Job;
use crate::emit::assembler::Assembler;
use crate::isa::encode::{self, Combine, Compare, imm, reg};
use crate::isa::{Predicate, RZ, STACK_POINTER, Word, halves};
use crate::parameter::header;

/// The bits of an address's high word that are within a region.
const REGION_MASK: u32 = (1 << (CLASS_SHIFT - 32)) - 1;
const WITHOUT_TOP_BIT: i32 = i32::MAX;
/// The slot is a window's, and this is where its list lies.
const LISTED: Predicate = UNTRACKED;
const PLACE: u8 = Z + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tables {
    /// Those that the launch names, through the GPU's caches.
    Cached,
    /// The host's, across the bus.
    Current,
}

struct Reader<'a>(&'a Job<'a>, Tables);

impl Reader<'_> {
    /// Puts the address of the tables into [`W`].
    fn start(&self, asm: &mut Assembler) {
        match self.1 {
            Tables::Cached => asm.mov_pair(W, wide_param(self.0.parameter.field(header::TABLES))),
            Tables::Current => asm.mov_pair(W, number(self.0.options.metadata_address)),
        }
    }

    fn load(&self, result: u8, bytes: u8, offset: usize) -> Word {
        let load = encode::load_global(result, bytes, W, offset);
        if self.1 == Tables::Current {
            encode::volatile(load)
        } else {
            load
        }
    }

    /// Loads entry [`X`] of an array into `X` and `Y`, as it is.
    fn load_entry(&self, array: usize, asm: &mut Assembler) {
        let bytes = imm(size_of::<Entry>() as u64);
        self.start(asm);
        asm.add(encode::multiply_add_wide(W, X, bytes, W, false));
        asm.add(self.load(X, 16, array));
    }

    /// Takes the stamp off the size in [`Y`], and clears `guard` if the stream has passed it.
    fn unstamp(&self, guard: Predicate, asm: &mut Assembler) {
        let unstamped = imm(halves(Entry::UNSTAMPED)[1]);
        let also = |compare, a, b, and| encode::compare(CARRY, a, compare, b, Combine::And(and));
        asm.add(also(Compare::Greater, Y + 1, unstamped, guard));
        asm.when(CARRY, |asm| {
            self.start(asm);
            asm.add(self.load(W, 4, offset_of!(TablesHeader, passed) + 4));
            asm.add(encode::negating_first(encode::add(W, Y + 1, reg(W))));
            asm.add(encode::and(Y + 1, Y + 1, unstamped));
        });
        asm.add(encode::signed(also(Compare::AtLeast, W, reg(RZ), CARRY)));
        asm.clear_if(guard, CARRY);
    }

    /// Where `guard` holds, loads the start and end of entry [`X`] of an array into `X` and `Y`, and
    /// the place of its shadow or list into [`W`].
    fn entry(&self, array: usize, guard: Predicate, asm: &mut Assembler) {
        asm.when(guard, |asm| {
            self.load_entry(array, asm);
            asm.add(encode::signed(encode::compare(
                DEAD,
                Y + 1,
                Compare::Less,
                reg(RZ),
                Combine::ALONE,
            )));
        });
        asm.add(encode::signed(encode::compare(
            CARRY,
            X + 1,
            Compare::Less,
            reg(RZ),
            Combine::And(guard),
        )));
        asm.add_all([
            encode::shift_right(W, Y + 1, imm(Entry::SHADOW_SHIFT - 32), false),
            encode::mov(W, imm(0)).when(!CARRY),
        ]);
        if self.1 == Tables::Cached {
            asm.add(encode::store_local(STACK_POINTER, frame::SHADOW, W, 4).when(guard));
        }
        asm.add(encode::and(Y + 1, Y + 1, imm((1 << (Entry::SHADOW_SHIFT - 32)) - 1)).when(CARRY));
        asm.add_all([X + 1, Y + 1].map(|high| encode::and(high, high, imm(WITHOUT_TOP_BIT))));
        asm.add_pair(Y, Y, pair(X));
    }
}

pub fn set_target(asm: &mut Assembler, start: super::pairs::Wide, end: super::pairs::Wide) {
    asm.mov_pair(TARGET, start);
    asm.mov_pair(TARGET_END, end);
}

/// Where [`OPEN`] holds, sets [`TARGET`], [`DEAD`] and [`UNTRACKED`]. Unmapped space gives zeros.
pub fn object(job: &Job<'_>, tables: Tables, asm: &mut Assembler) {
    find(&Reader(job, tables), |_| {}, asm);
}

/// As [`object`], but a window that is mapped whole counts as one object.
pub fn mapping(job: &Job<'_>, asm: &mut Assembler) {
    let reader = Reader(job, Tables::Current);
    let skip_if_whole = |asm: &mut Assembler| {
        reader.start(asm);
        asm.add_all([
            encode::multiply_add_wide(W, PLACE, imm(shadow::UNIT_BYTES), W, false),
            (reader.load(X, 4, offset_of!(ListHeader, is_whole))).when(LISTED),
            encode::compare(LISTED, X, Compare::Equal, reg(RZ), Combine::And(LISTED)),
        ]);
    };
    find(&reader, skip_if_whole, asm);
}

/// `before_list` may clear [`LISTED`], which leaves the window as the target.
fn find(reader: &Reader<'_>, before_list: impl FnOnce(&mut Assembler), asm: &mut Assembler) {
    let forget_shadow = encode::store_local(STACK_POINTER, frame::SHADOW, RZ, 4);
    asm.add(forget_shadow.when(OPEN));
    asm.when(OPEN, |asm| set_target(asm, number(0), number(0)));
    asm.set(DEAD, Predicate::FALSE);
    asm.set(UNTRACKED, Predicate::FALSE);
    asm.compare_pair(
        P,
        ADDRESS,
        Compare::AtLeast,
        number(NULL_BYTES),
        Combine::And(OPEN),
    );
    asm.compare_pair(
        P,
        ADDRESS,
        Compare::Less,
        number(ADDRESS_LIMIT),
        Combine::And(P),
    );
    reader.start(asm);
    asm.add_all([
        reader.load(X, 8, offset_of!(TablesHeader, owned_classes)),
        encode::shift_right(V, ADDRESS + 1, imm(CLASS_SHIFT - 32), false),
    ]);
    asm.add_all([
        encode::shift_right_low(X, X, reg(V)),
        encode::test(Q, X, imm(1), Predicate::FALSE),
    ]);
    asm.clear_if(Q, !P);
    asm.clear_if(P, Q);
    asm.if_any(Q, |asm| slot(reader, before_list, asm));
    asm.if_any(P, |asm| search(reader, asm));
    asm.add(forget_shadow.when(UNTRACKED));
}

/// Where [`Q`] holds, the object that gpusafe placed in the region of class [`V`].
fn slot(reader: &Reader<'_>, before_list: impl FnOnce(&mut Assembler), asm: &mut Assembler) {
    let shift = Z;
    asm.add_all([
        encode::add(shift, V, imm(SLOT_SHIFT_BIAS)),
        encode::shift_right_low(X, ADDRESS, reg(shift)),
    ]);
    asm.add_all([
        encode::multiply_add(X, V, imm(CLASS_SPREAD), X),
        encode::and(X, X, imm(SLOT_ENTRIES - 1)),
    ]);
    reader.entry(offset_of!(device::Tables, slots), Q, asm);
    let list_bit = halves(Entry::LIST)[1];
    asm.add_all([
        encode::mov(PLACE, reg(W)),
        encode::test(LISTED, X + 1, imm(list_bit), Predicate::FALSE),
    ]);
    asm.add_all([X + 1, Y + 1].map(|high| encode::and(high, high, imm(!list_bit))));
    let keep_if_in_slot = |other: u8, asm: &mut Assembler| {
        asm.add_all([0, 1].map(|half| encode::xor(W + half, other + half, reg(ADDRESS + half))));
        asm.add_all([
            encode::shift_right_low(W, W, reg(shift)),
            encode::shift_right(W + 1, W + 1, reg(shift), false),
        ]);
        asm.compare_pair(Q, W, Compare::Equal, number(0), Combine::And(Q));
    };
    // The entry may be that of another slot.
    keep_if_in_slot(X, asm);
    asm.clear_if(LISTED, !Q);
    asm.when(Q, |asm| set_target(asm, pair(X), pair(Y)));
    if reader.1 == Tables::Current {
        asm.add(verdict::excusable().when(Q));
    }
    // If it is not the root's, it is that of a later object in the root's slot, or of a pool.
    keep_if_in_slot(ROOT, asm);
    asm.has_flag(CARRY, flag::DOUBTFUL);
    asm.set(CARRY, !CARRY);
    asm.clear_if(CARRY, !Q);
    asm.clear_if(CARRY, !LISTED);
    asm.add(verdict::excusable().when(CARRY));
    // A list's entry around the root may stand for other objects too.
    asm.add(encode::and(FLAGS, FLAGS, imm(!flag::NOT_AROUND)).when(LISTED));
    asm.has_flag(CARRY, flag::NARROW);
    asm.when(LISTED, |asm| asm.has_flag(CARRY, flag::NOT_IN_WINDOW));
    asm.clear_if(Q, !CARRY);
    asm.flag_if(flag::NOT_OTHER | flag::NOT_AROUND, Q);
    before_list(asm);
    asm.if_any(LISTED, |asm| list(reader, asm));
    asm.set(LISTED, Predicate::FALSE);
}

/// Where [`LISTED`] holds, the entry that holds the address in the window's list at [`PLACE`].
fn list(reader: &Reader<'_>, asm: &mut Assembler) {
    let (low, high) = (V, Z);
    let entries_per_unit = shadow::UNIT_BYTES / size_of::<Entry>() as u64;
    let load_header = |asm: &mut Assembler| {
        reader.start(asm);
        asm.add_all([
            encode::multiply_add_wide(W, PLACE, imm(shadow::UNIT_BYTES), W, false),
            reader
                .load(X, 8, offset_of!(ListHeader, version))
                .when(LISTED),
        ]);
    };
    let middle = |result| {
        [
            encode::add(result, low, reg(high)),
            encode::shift_right(result, result, imm(1), false),
        ]
    };
    asm.add(encode::store_local(STACK_POINTER, frame::SHADOW, RZ, 4).when(LISTED));
    let again = asm.here();
    load_header(asm);
    asm.when(LISTED, |asm| set_target(asm, number(0), number(0)));
    asm.add_all([
        encode::store_local(STACK_POINTER, frame::VERSION, X, 4),
        encode::shift_left(low, PLACE, imm(entries_per_unit.ilog2())),
        encode::add(high, low, reg(X + 1)),
    ]);

    let (step, done) = (asm.here(), asm.label());
    asm.add(encode::compare(
        Q,
        low,
        Compare::Less,
        reg(high),
        Combine::And(LISTED),
    ));
    asm.jump_unless_any(Q, done);
    asm.add_all(middle(X));
    asm.when(Q, |asm| reader.load_entry(size_of::<ListHeader>(), asm));
    asm.add_all(middle(W));
    asm.compare_pair(CARRY, ADDRESS, Compare::Less, pair(X), Combine::And(Q));
    asm.add(encode::mov(high, reg(W)).when(CARRY));
    asm.clear_if(Q, CARRY);
    asm.add(encode::add(low, W, imm(1)).when(Q));
    reader.unstamp(Q, asm);
    asm.add_pair(Y, Y, pair(X));
    asm.compare_pair(Q, ADDRESS, Compare::Less, pair(Y), Combine::And(Q));
    asm.when(Q, |asm| {
        set_target(asm, pair(X), pair(Y));
        asm.add(encode::mov(high, imm(0)));
    });
    asm.jump(encode::branch(), step);
    asm.bind(done);

    // A miss may condemn, so it counts only if the version was even, and is the same.
    if reader.1 == Tables::Current {
        load_header(asm);
        asm.add_all([
            encode::load_local(Y, 4, STACK_POINTER, frame::VERSION),
            encode::compare(Q, X, Compare::Unequal, reg(Y), Combine::ALONE),
            encode::test(Q, Y, imm(1), Q),
        ]);
        asm.clear_if(Q, !LISTED);
        asm.if_any(Q, |asm| asm.jump(encode::branch(), again));
    }
}

/// Where [`P`] holds, the foreign object or the gap between two.
fn search(reader: &Reader<'_>, asm: &mut Assembler) {
    let (low, high, version) = (V, Z, offset_of!(TablesHeader, foreign_version));
    let middle = |result| {
        [
            encode::add(result, low, reg(high)),
            encode::shift_right(result, result, imm(1), false),
        ]
    };
    let again = asm.here();
    reader.start(asm);
    asm.add_all([
        reader.load(X, 4, version),
        encode::store_local(STACK_POINTER, frame::VERSION, X, 4),
    ]);
    asm.add_all([
        reader.load(high, 4, offset_of!(TablesHeader, foreign_count)),
        encode::mov(low, imm(0)),
    ]);
    asm.add(encode::compare(
        Q,
        high,
        Compare::Greater,
        imm(FOREIGN_ENTRIES as u64),
        Combine::ALONE,
    ));
    asm.add(encode::mov(high, imm(0)).when(Q));
    asm.set(UNTRACKED, P);
    asm.when(P, |asm| {
        set_target(asm, number(NULL_BYTES), number(ADDRESS_LIMIT))
    });

    let (step, done) = (asm.here(), asm.label());
    asm.add(encode::compare(
        Q,
        low,
        Compare::Less,
        reg(high),
        Combine::And(UNTRACKED),
    ));
    asm.jump_unless_any(Q, done);
    asm.add_all(middle(X));
    reader.entry(offset_of!(device::Tables, foreign), Q, asm);
    asm.add_all(middle(W));
    asm.compare_pair(CARRY, ADDRESS, Compare::Less, pair(X), Combine::And(Q));
    asm.when(CARRY, |asm| {
        asm.mov_pair(TARGET_END, pair(X));
        asm.add(encode::mov(high, reg(W)));
    });
    asm.clear_if(Q, CARRY);
    asm.compare_pair(CARRY, ADDRESS, Compare::AtLeast, pair(Y), Combine::And(Q));
    asm.when(CARRY, |asm| {
        asm.mov_pair(TARGET, pair(Y));
        asm.add(encode::add(low, W, imm(1)));
    });
    asm.clear_if(Q, CARRY);
    asm.when(Q, |asm| set_target(asm, pair(X), pair(Y)));
    asm.clear_if(UNTRACKED, Q);
    asm.jump(encode::branch(), step);
    asm.bind(done);

    // A gap stays inside its region, so that it covers no placed object.
    asm.clear_if(DEAD, UNTRACKED);
    asm.add_all([
        encode::and(X + 1, ADDRESS + 1, imm(!REGION_MASK)),
        encode::add(Y + 1, X + 1, imm(REGION_MASK + 1)),
    ]);
    for (bound, compare, limit) in [
        (TARGET, Compare::Less, X + 1),
        (TARGET_END, Compare::AtLeast, Y + 1),
    ] {
        asm.add(encode::compare(
            Q,
            bound + 1,
            compare,
            reg(limit),
            Combine::And(UNTRACKED),
        ));
        asm.when(Q, |asm| asm.mov_pair(bound, [imm(0), reg(limit)]));
    }
    // The search counts if the version was even, and is the same.
    reader.start(asm);
    asm.add_all([
        reader.load(Y, 4, version),
        encode::load_local(X, 4, STACK_POINTER, frame::VERSION),
    ]);
    asm.add_all([
        encode::compare(Q, X, Compare::Unequal, reg(Y), Combine::ALONE),
        encode::test(Q, X, imm(1), Q),
    ]);
    asm.clear_if(Q, !P);
    match reader.1 {
        Tables::Current => asm.if_any(Q, |asm| asm.jump(encode::branch(), again)),
        Tables::Cached => {
            asm.when(Q, |asm| set_target(asm, number(0), number(0)));
            asm.clear_if(UNTRACKED, Q);
        }
    }
}

/// Judges the addresses in the device heap. A freed block keeps its header until it is used again.
pub fn heap(job: &Job<'_>, asm: &mut Assembler) {
    asm.mov_pair(W, wide_param(job.parameter.field(header::HEAP)));
    asm.compare_pair(P, W, Compare::Unequal, number(0), Combine::And(OPEN));
    asm.if_any(P, |asm| {
        asm.add(encode::load_global(X, 16, W, offset_of!(Heap, arena)).when(P));
        asm.subtract_pair(Z, ADDRESS, X);
        asm.compare_pair(P, Z, Compare::AtLeast, number(0), Combine::And(P));
        asm.compare_pair(P, Z, Compare::Less, pair(Y), Combine::And(P));
        asm.if_any(P, block);
    });
}

/// Where [`P`] holds: the block at offset [`Z`] of the arena at [`X`], in the heap at [`W`].
fn block(asm: &mut Assembler) {
    let (granule, first, page) = (V, Z, size_of::<Heap>());
    asm.when(P, |asm| {
        asm.mov_pair(TARGET, pair(X));
        asm.add_all([
            encode::shift_right_low(granule, Z, imm(GRANULE_BYTES.ilog2())),
            encode::shift_right(Y, granule, imm(PAGE_GRANULES.ilog2()), false),
        ]);
        asm.add(encode::multiply_add_wide(
            W,
            Y,
            imm(size_of::<Page>() as u64),
            W,
            false,
        ));
        asm.add(encode::volatile(encode::load_global(
            X,
            16,
            W,
            page + offset_of!(Page, used),
        )));
        asm.add(encode::volatile(encode::load_global(
            first,
            4,
            W,
            page + offset_of!(Page, owner),
        )));
    });
    // Shifts this granule's bit to the top: the leading zeros are the way back to the header.
    asm.add_all([
        encode::and(W, granule, imm(PAGE_GRANULES - 1)),
        encode::xor(W, W, imm(PAGE_GRANULES - 1)),
    ]);
    asm.add(encode::shift_left_high(X + 1, X, reg(W)));
    asm.add(encode::signed(encode::compare(
        DEAD,
        X + 1,
        Compare::AtLeast,
        reg(RZ),
        Combine::ALONE,
    )));
    asm.add_all([
        encode::shift_left_high(X + 1, Y, reg(W)),
        encode::shift_left(X, Y, reg(W)),
    ]);
    for (half, back) in [(X, 62), (X + 1, 30)] {
        asm.add_all([
            encode::highest_bit(Y, half),
            encode::compare(Q, half, Compare::Unequal, reg(RZ), Combine::ALONE),
        ]);
        asm.add_all([
            encode::add(Y, Y, imm(-back)),
            encode::add(first, granule, reg(Y)).when(Q),
        ]);
    }
    // `first` counts from one, and is zero where no block has been.
    asm.add(encode::compare(
        Q,
        first,
        Compare::Unequal,
        reg(RZ),
        Combine::And(P),
    ));
    asm.when(Q, |asm| {
        asm.add_all([
            encode::add(first, first, imm(-1)),
            encode::multiply_add_wide(W, first, imm(GRANULE_BYTES), TARGET, false),
        ]);
        asm.add(encode::volatile(encode::load_global(
            Y,
            8,
            W,
            offset_of!(Block, size),
        )));
        asm.add(encode::signed(encode::compare(
            DEAD,
            Y + 1,
            Compare::Less,
            reg(RZ),
            Combine::Or(DEAD),
        )));
        asm.add(encode::and(Y + 1, Y + 1, imm(WITHOUT_TOP_BIT)));
    });
    asm.when(P, |asm| set_target(asm, number(0), number(0)));
    asm.when(Q, |asm| {
        asm.add_pair(TARGET, W, number(size_of::<Block>() as u64));
        asm.add_pair(TARGET_END, TARGET, pair(Y));
    });
    asm.when(P, |asm| {
        verdict::name_target(asm);
        asm.is_outside(BAD, TARGET, X);
        asm.set(OPEN, Predicate::FALSE);
    });
    asm.flag_if(flag::space(Space::Heap), P);
    asm.clear_if(P, BAD);
    asm.clear_if(P, !DEAD);
    asm.flag_if(flag::FREED, P);
    asm.add(encode::set_predicate(BAD, Predicate::TRUE).when(P));
}
