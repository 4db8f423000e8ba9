//! Lookups and verdicts in objects that have parts: pools, and graph allocations that overlap.

use std::ops::Range;

use gpusafe_uapi::address::table_index;
use gpusafe_uapi::device::canvas::{Canvas, Reach};
use gpusafe_uapi::device::shadow::{BIAS_BYTES, GRANULE_BYTES, STROKES, UNIT_BYTES};
use gpusafe_uapi::device::{ARRIVALS, Entry, Tables};

use super::verdict::{failed, given, looked_up, overflow};
use super::*;
use gpusafe_evaluator::{Call, Program};
use gpusafe_ptx::device::shadow::{PAINT, painter};
use gpusafe_ptx::device::{Failed, Root};

macro_rules! table {
    ($($field:ident).+) => {
        Gpu::METADATA + offset_of!(Tables, $($field).+) as u64
    };
}

/// Marks the placed object, or the only foreign one, at `base`.
fn mark(gpu: &mut Gpu, base: u64, size: u64, offset: u64) {
    let at = table_index(base).map_or(table!(foreign), |index| table!(slots) + 16 * index);
    let Entry { base, size } = Entry { base, size }.with_parts(offset);
    write_pair(gpu, at, [base, size]);
}

const POOL_BYTES: u64 = 1 << 15;

/// A pool whose shadow is painted for `objects`, which are given by their offsets.
fn pool(placed: bool, objects: &[(Range<u64>, Reach)]) -> (Gpu, u64) {
    let mut gpu = Gpu::default();
    let make = if placed {
        Gpu::alloc
    } else {
        Gpu::alloc_foreign
    };
    let base = make(&mut gpu, POOL_BYTES);
    let shadow = gpu.alloc_untracked(1024);
    gpu.write(shadow, &[0xff; 1024]);
    let mut strokes = Vec::new();
    let objects = objects
        .iter()
        .map(|(at, reach)| (base + at.start..base + at.end, *reach));
    Canvas {
        base,
        offset: UNIT_BYTES,
    }
    .draw(base..base + POOL_BYTES, objects, &mut strokes);
    let mut call = Call::new(PAINT.to_str().unwrap(), 2, 5, &[shadow, 0]);
    call.grid[1] = strokes.len().try_into().unwrap();
    strokes.resize(STROKES, Default::default());
    let words = strokes
        .iter()
        .flat_map(|s| [s.start, s.last, s.fill, s.tail]);
    call.args.push(words.flat_map(u32::to_le_bytes).collect());
    let text = painter();
    Program::load(&mut gpu, &text)
        .unwrap()
        .run(&mut gpu, &call)
        .unwrap();
    mark(&mut gpu, base, POOL_BYTES, UNIT_BYTES);
    write_pair(&mut gpu, table!(header.shadow), [shadow, Gpu::METADATA]);
    gpu.announce_pools();
    (gpu, base)
}

/// What a lookup gives for each of `pointers`, without the mark of one into an object's middle.
fn bounds(gpu: &Gpu, pointers: &[u64]) -> Vec<Range<u64>> {
    let ptx = module(|library, out| {
        out.push_str("mov.u32 %r0, %ctaid.x; mad.wide.u32 %a0, %r0, 16, %a0; ld.u64 %a1, [%a0];");
        library.lookup(out, "%a1", "%a2", "%a3", ["", ""]);
        out.push_str("st.v2.u64 [%a0], {%a2, %a3};");
    });
    let mut gpu = gpu.clone();
    let table = gpu.alloc_untracked(16 * pointers.len() as u64);
    let places = || (table..).step_by(16).take(pointers.len());
    for (at, &pointer) in places().zip(pointers) {
        write_pair(&mut gpu, at, [pointer, 0]);
    }
    let call = Call::new(
        "k",
        pointers.len().try_into().unwrap(),
        1,
        &[table, 0, 0, 0],
    );
    Program::load(&mut gpu, &ptx)
        .unwrap()
        .run(&mut gpu, &call)
        .unwrap();
    places()
        .map(|at| gpu.read_u64(at) & !1..gpu.read_u64(at) + gpu.read_u64(at + 8))
        .collect()
}

#[test]
fn an_object_with_room_around_it_is_exact_from_every_pointer() {
    let objects = [0..1, 256..384, 640..1641, 2048..4096, 4480..30_001];
    for placed in [true, false] {
        let (gpu, base) = pool(placed, &objects.clone().map(|at| (at, Reach::Object)));
        for object in objects.clone().map(|at| base + at.start..base + at.end) {
            let pointers: Vec<_> = object
                .clone()
                .step_by(101)
                .chain([object.end - 1])
                .collect();
            assert_eq!(bounds(&gpu, &pointers), vec![object; pointers.len()]);
        }
        let (start, end) = (base + 640, base + 1641);
        assert_eq!(looked_up(&gpu, start, end - 5), None);
        for bad in [start - 4, end - 1, base + 4096] {
            assert_eq!(looked_up(&gpu, start, bad), overflow(start, 1001));
        }
    }
}

#[test]
fn a_loop_does_not_lend_an_objects_bounds_to_a_pointer_at_its_edge() {
    // Reads the word `by` bytes from each of two stored pointers.
    const KERNEL: &str = ".version 8.0\n.target sm_90\n.address_size 64
    .entry k(.param .u64 table, .param .u32 by) {
        .reg .b64 %at, %end, %pointer, %by; .reg .b32 %word; .reg .pred %more;
        ld.param.u64 %at, [table]; ld.param.s32 %by, [by]; add.s64 %end, %at, 16;
        again: ld.global.u64 %pointer, [%at]; add.s64 %pointer, %pointer, %by;
        ld.volatile.u32 %word, [%pointer];
        add.s64 %at, %at, 8; setp.ne.u64 %more, %at, %end; @%more bra again;
    }";
    let objects = [1024..2048, 2048..3072].map(|at| (at, Reach::Object));
    for (offsets, by) in [([2560, 2048], -4_i64), ([1536, 2044], 4)] {
        let (mut gpu, base) = pool(true, &objects);
        let table = gpu.alloc(16);
        write_pair(&mut gpu, table, offsets.map(|offset| base + offset));
        let call = Call::new("k", 1, 1, &[table, by.cast_unsigned()]);
        let subject = gpusafe_evaluator::Subject::new(KERNEL).unwrap();
        subject
            .run(&mut gpu, &call, gpusafe_evaluator::Route::Named)
            .unwrap();
        assert_eq!(only_finding(&gpu), None, "{offsets:?}");
    }
}

#[test]
fn no_layout_takes_an_object_from_a_pointer_that_is_meant_for_it() {
    let mut state = 1_u64;
    let mut below = |limit: u64| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 33) % limit
    };
    for round in 0..12 {
        let (mut objects, mut next) = (Vec::new(), 0_u64);
        while next < POOL_BYTES - 4096 && objects.len() < 100 {
            let mut pick = |from: &[u64]| from[usize::try_from(below(from.len() as u64)).unwrap()];
            let start = (next + pick(&[0, 0, 8, 200])).next_multiple_of(pick(&[1, 16, 128, 128]));
            next = start + pick(&[1, 8, 120, 128, 129, 256, 1024, 2500]);
            let reach = match below(8) {
                0 => Reach::Pool,
                1 | 2 => Reach::Nothing,
                _ => Reach::Object,
            };
            objects.push((start..next, reach));
        }
        let (gpu, base) = pool(round % 2 == 0, &objects);
        for (at, reach) in objects.iter().filter(|(_, reach)| *reach != Reach::Nothing) {
            let (start, end) = (base + at.start, base + at.end);
            let pointers = [
                start,
                start.midpoint(end),
                end - 1,
                end,
                start - 1,
                start - BIAS_BYTES,
            ];
            let pointers = pointers.map(|pointer| pointer.max(base));
            for (found, pointer) in bounds(&gpu, &pointers).into_iter().zip(pointers) {
                let shares = |(other, _): &(Range<u64>, _)| other.contains(&(pointer - base));
                assert!(
                    found.start <= start && end <= found.end,
                    "{at:?} {reach:?} by {} of {:?} in round {round}",
                    pointer - base,
                    objects.iter().find(|other| shares(other))
                );
            }
        }
    }
}

#[test]
fn a_released_object_is_dead_but_its_pointer_may_lead_elsewhere() {
    let (gpu, base) = pool(
        true,
        &[(0..400, Reach::Nothing), (1024..1100, Reach::Object)],
    );
    assert_eq!(looked_up(&gpu, base, base + 396), overflow(base | 1, 0));
    assert_eq!(looked_up(&gpu, base, base + 1024), None);
    assert_eq!(looked_up(&gpu, base + 400, base + 400), None);
}

#[test]
fn a_shadow_that_may_be_out_of_date_never_reports() {
    let (mut gpu, base) = pool(
        true,
        &[(0..400, Reach::Object), (1024..1100, Reach::Nothing)],
    );
    let verdicts = |gpu: &Gpu| {
        [(base, base + 400), (base + 1024, base + 1024)]
            .map(|(pointer, address)| looked_up(gpu, pointer, address).is_some())
    };
    let mut paused = gpu.clone();
    paused.write_words(table!(header.shadow_paused), &[1]);
    assert_eq!(verdicts(&paused), [false, false]);
    assert_eq!(
        given(&paused, Root::Pointer, (base, 400), base + 400),
        overflow(base, 400)
    );

    write_pair(&mut gpu, table!(arrivals), [base, 800]);
    write_pair(&mut gpu, table!(arrivals) + 16, [base + 1024, 8]);
    let shadow = gpu.read_u64(table!(header.shadow));
    let lapped = u32::try_from(ARRIVALS).unwrap() + 2;
    for (count, painted, settled, expected) in [
        (0, 0, 0, [true, true]),
        (1, 0, 0, [false, true]),
        (2, 0, 0, [false, false]),
        (2, 1, 0, [true, false]),
        (2, 0, 2, [true, true]),
        (lapped, 2, 2, [false, false]),
    ] {
        gpu.write_words(table!(header.arrivals), &[count]);
        gpu.write_words(table!(header.arrivals_settled), &[settled]);
        gpu.write_words(shadow, &[painted]);
        assert_eq!(verdicts(&gpu), expected, "{count} {painted} {settled}");
    }
}

#[test]
fn a_biased_pointer_reaches_another_part_though_a_torn_copy_lacks_the_pool() {
    let objects = [(0..400, Reach::Object), (4096..4496, Reach::Object)];
    let (mut gpu, base) = pool(false, &objects);
    let copy = gpu.alloc_untracked(4096);
    gpu.write(copy, &[0; 4096]);
    let failed = Failed {
        looked_up: true,
        ..failed(Root::Pointer)
    };
    let ptx = module(|library, out| library.verdict(out, &failed, "%p0"));
    let program = Program::load(&mut gpu, &ptx).unwrap();
    let env = gpu.symbol("__gpusafe_env_7").unwrap();
    gpu.write(env + offset_of!(Env, tables) as u64, &copy.to_le_bytes());
    let call = Call::new("k", 1, 1, &[base + 4096, base, 400, 0]);
    program.run(&mut gpu, &call).unwrap();
    assert_eq!(only_finding(&gpu), None);
}

#[test]
fn kernels_of_another_context_see_the_whole_pool() {
    let (mut gpu, base) = pool(true, &[(0..400, Reach::Object)]);
    write_pair(&mut gpu, table!(header.shadow), [8, 8]);
    assert_eq!(looked_up(&gpu, base, base + 400), None);
    let end = base + POOL_BYTES;
    assert_eq!(looked_up(&gpu, base, end), overflow(base, POOL_BYTES));
}

#[test]
fn no_offset_is_meant_for_the_gap_between_parts() {
    let (mut gpu, base) = pool(true, &[]);
    let part = (base + 1024, 400);
    let flagged = |gpu: &Gpu, address| given(gpu, Root::Ambiguous, part, address).is_some();
    assert!(!flagged(&gpu, base + 1424));
    gpu.write_words(
        table!(header.pool_gap),
        &[GRANULE_BYTES.try_into().unwrap()],
    );
    assert_eq!(
        [892, 896, 1424, 1548, 1552].map(|offset| flagged(&gpu, base + offset)),
        [false, true, true, true, false]
    );
}

#[test]
fn a_pointer_into_the_middle_of_a_part_may_reach_another_but_not_the_gap() {
    let (mut gpu, base) = pool(
        true,
        &[1024..1424, 2048..3072].map(|at| (at, Reach::Object)),
    );
    gpu.write_words(table!(header.pool_gap), &[256]);
    let (start, own) = (base + 1024, overflow(base + 1024, 400));
    let verdicts = |gpu: &Gpu, offset| {
        let passed = given(gpu, Root::Pointer, (start + 1, 399), base + offset);
        [passed, looked_up(gpu, start + 40, base + offset)]
    };
    for (offset, expected) in [(1020, own), (1024, None), (1424, own), (2048, None)] {
        assert_eq!(verdicts(&gpu, offset), [expected; 2], "{offset}");
    }
    gpu.write_words(table!(header.strict), &[1]);
    assert_eq!(verdicts(&gpu, 2048), [own; 2]);
    assert_eq!(verdicts(&gpu, 1024), [None; 2]);
}

#[test]
fn a_loaded_pointer_to_a_chunk_may_reach_every_byte_of_the_others_and_nothing_between() {
    for (end, next) in [(2048, 2048), (2000, 2000), (2000, 2048), (2048, 2176)] {
        let live = [1024..end, next..3072, 3072..3500].map(|at| (at, Reach::Object));
        let objects = [&live[..], &[(4096..4200, Reach::Nothing)]].concat();
        let (mut gpu, base) = pool(true, &objects);
        let other = gpu.alloc(8);
        let is_finding = |gpu: &Gpu, address| looked_up(gpu, base + 1024, address).is_some();
        for address in [next, 2560, 3068, 3072, 3496].map(|at| base + at) {
            assert!(!is_finding(&gpu, address), "{end} {next} {address:x}");
        }
        assert!(!is_finding(&gpu, other), "{end} {next}");
        for address in [1020, 3500, 4096, POOL_BYTES].map(|at| base + at) {
            assert!(is_finding(&gpu, address), "{end} {next} {address:x}");
        }
        gpu.write_words(table!(header.strict), &[1]);
        assert!(is_finding(&gpu, base + 2560), "{end} {next}");
    }
}

#[test]
fn a_biased_pointer_survives_a_later_block_that_covers_both_its_objects() {
    let mut gpu = Gpu::default();
    let base = gpu.alloc_foreign(2048);
    mark(&mut gpu, base, 2048, 0);
    assert_eq!(
        given(&gpu, Root::Pointer, (base + 1, 399), base + 1024),
        None
    );
    assert_eq!(
        given(&gpu, Root::Pointer, (base + 1, 399), base + 2048),
        overflow(base, 400)
    );
}

#[test]
fn graph_allocations_that_overlap_are_one_only_for_lookups() {
    let mut gpu = Gpu::default();
    let base = gpu.alloc_foreign(1200);
    mark(&mut gpu, base, 1200, 0);
    assert_eq!(looked_up(&gpu, base, base + 1196), None);
    assert_eq!(looked_up(&gpu, base, base + 1200), overflow(base, 1200));
    assert_eq!(
        given(&gpu, Root::Pointer, (base, 400), base + 400),
        overflow(base, 400)
    );
    // A biased pointer to them that lies in a neighbour.
    let next = gpu.alloc_foreign(400);
    mark(&mut gpu, base, 1200, 0);
    assert_eq!(looked_up(&gpu, next + 8, base + 8), None);
    assert_eq!(given(&gpu, Root::Pointer, (next, 400), base + 8), None);
}
