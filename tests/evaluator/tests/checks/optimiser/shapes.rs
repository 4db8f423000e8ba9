//! The shapes that compilers give to indexes: each passes with a buffer of just the right size.

use super::*;

/// Launches whose grid has `%a * %b` threads or a few more, for loops of every remainder.
const LAUNCHES: [Sizes; 5] = [
    (2, 8, [5, 3, 2]),
    (3, 16, [6, 7, 1]),
    (1, 64, [16, 4, 3]),
    (2, 32, [31, 2, 5]),
    (1, 4, [2, 2, 1]),
];

/// Leaves the threads beyond `%a * %b`, and splits the others into row `%r1` and column `%r2`.
const GRID: &str = "mul.lo.s32 %r0, %a, %b; setp.ge.s32 %p0, %i, %r0; @%p0 bra END;
    div.s32 %r1, %i, %a; mul.lo.s32 %r2, %r1, %a; sub.s32 %r2, %i, %r2;";

/// Each follows [`GRID`].
const SHAPES: [(&str, &str); 21] = [
    ("a guarded index", "STORE %i"),
    ("a padded row", "add.s32 %r3, %a, %c; mad.lo.s32 %r3, %r1, %r3, %r2;\nSTORE %r3"),
    (
        "a tile that is longer than its row",
        "STORE %i\nmov.pred %p0, 0; @%p0 st.global.u32 [%at+400], 1;
        mov.pred %p0, -1; @!%p0 st.global.u32 [%at+800], 1; @%p0 st.global.u32 [%at+4], 1;",
    ),
    ("a transpose", "mad.lo.s32 %r3, %r2, %b, %r1;\nSTORE %r3"),
    (
        "a clamp",
        "add.s32 %r3, %r2, %c; add.s32 %r4, %a, -1; min.s32 %r3, %r3, %r4; max.s32 %r3, %r3, 0;
        mad.lo.s32 %r3, %r1, %a, %r3;\nSTORE %r3",
    ),
    (
        "a neighbour, except in the last row",
        "add.s32 %r3, %b, -1; setp.eq.s32 %p0, %r1, %r3; selp.b32 %r3, 0, %a, %p0;
        add.s32 %r3, %i, %r3;\nSTORE %r3",
    ),
    (
        "two signs tested at once",
        "add.s32 %r3, %r1, -1; add.s32 %r4, %r2, -1; or.b32 %r5, %r3, %r4;
        setp.lt.s32 %p0, %r5, 0; @%p0 bra END; mad.lo.s32 %r3, %r3, %a, %r4;\nSTORE %r3",
    ),
    (
        "an unsigned range test",
        "add.s32 %r3, %i, -2; setp.ge.u32 %p0, %r3, %c; @%p0 bra END;\nSTORE %r3",
    ),
    (
        "a division by a constant",
        "mul.hi.s32 %r3, %i, 1717986919; shr.u32 %r4, %r3, 31; shr.s32 %r3, %r3, 1;
        add.s32 %r3, %r3, %r4;\nSTORE %r3",
    ),
    (
        "a signed division by a power of two",
        "bfe.s32 %r3, %i, 21, 1; shr.u32 %r3, %r3, 30; add.s32 %r3, %i, %r3; shr.s32 %r3, %r3, 2;\nSTORE %r3",
    ),
    (
        "a remainder that is right only in its low byte",
        "add.s32 %r3, %t, 100000; and.b32 %r4, %r3, 252; sub.s32 %r3, %r3, %r4; cvt.s32.s8 %r3, %r3;\nSTORE %r3",
    ),
    (
        "the same in a narrow register",
        "add.s32 %r3, %t, 100000; and.b32 %r4, %r3, 65532; sub.s32 %r3, %r3, %r4;
        cvt.u16.u32 %h, %r3; and.b16 %h, %h, -2; cvt.s32.s16 %r3, %h;\nSTORE %r3",
    ),
    ("a mask on data", "and.b32 %r3, %x, 3;\nSTORE %r3"),
    ("a lane", "and.b32 %r3, %t, 3; shl.b32 %r3, %r3, 1; or.b32 %r3, %r3, 1;\nSTORE %r3"),
    (
        "a grid-stride loop",
        "mov.u32 %r3, %i; mul.lo.s32 %r4, %r0, %c;
        LOOP:\nSTORE %r3\nadd.s32 %r3, %r3, %all; setp.lt.s32 %p0, %r3, %r4; @%p0 bra LOOP;",
    ),
    (
        "a loop that counts down",
        "mov.u32 %r3, %b; LOOP: add.s32 %r3, %r3, -1; mad.lo.s32 %r4, %r3, %a, %r2;\nSTORE %r4
        setp.gt.s32 %p0, %r3, 0; @%p0 bra LOOP;",
    ),
    (
        "a triangle",
        "mov.u32 %r3, %r2; LOOP: mad.lo.s32 %r4, %r3, %a, %r2;\nSTORE %r4
        add.s32 %r3, %r3, 1; setp.lt.s32 %p0, %r3, %a; @%p0 bra LOOP;",
    ),
    (
        "an unrolled loop, then its remainder",
        "mul.lo.s32 %r3, %r1, %a; mad.wide.s32 %d0, %r3, 4, %out; and.b32 %r4, %a, 3;
        add.s32 %r5, %a, -1; setp.lt.u32 %p0, %r5, 3; @%p0 bra REST; sub.s32 %r5, %a, %r4;
        LOOP: st.global.u32 [%d0], 1; st.global.u32 [%d0+12], 1; add.s64 %d0, %d0, 16;
        add.s32 %r5, %r5, -4; setp.ne.s32 %p0, %r5, 0; @%p0 bra LOOP;
        REST: setp.eq.s32 %p0, %r4, 0; @%p0 bra END;
        LAST: st.global.u32 [%d0], 1; add.s64 %d0, %d0, 4;
        add.s32 %r4, %r4, -1; setp.ne.s32 %p0, %r4, 0; @%p0 bra LAST;",
    ),
    (
        "a peeled remainder, then an unrolled loop",
        "sub.s32 %r3, %r0, %i; and.b32 %r4, %r3, 1; mov.u32 %r5, %i;
        setp.eq.s32 %p0, %r4, 0; @%p0 bra MAIN;\nSTORE %r5\nadd.s32 %r5, %i, 1;
        MAIN: setp.lt.u32 %p0, %r3, 2; @%p0 bra END;
        LOOP:\nSTORE %r5\nst.global.u32 [%at+4], 1;
        add.s32 %r5, %r5, 2; setp.lt.s32 %p0, %r5, %r0; @%p0 bra LOOP;",
    ),
    (
        "a stride that doubles",
        "mov.u32 %r3, 1; LOOP: setp.lt.s32 %p0, %i, %r3; @%p0 bra NEXT; sub.s32 %r4, %i, %r3;\nSTORE %r4
        NEXT: shl.b32 %r3, %r3, 1; setp.lt.s32 %p0, %r3, %n; @%p0 bra LOOP;",
    ),
    (
        "the stages of a pipeline",
        "mov.u32 %r3, 0; mov.u32 %r4, 0; LOOP:\nSTORE %r3
        add.s32 %r3, %r3, 1; setp.gt.s32 %p0, %r3, 1; selp.b32 %r3, 0, %r3, %p0;
        add.s32 %r4, %r4, 1; setp.lt.s32 %p0, %r4, %a; @%p0 bra LOOP;",
    ),
];

#[test]
fn exact_buffers_pass_and_shorter_ones_fail() {
    for (name, body) in SHAPES {
        let ptx = kernel(&format!("{GRID}\n{body}"));
        let (optimised, subject) = (Optimised::new(&ptx), Subject::new(&ptx).unwrap());
        for sizes in LAUNCHES {
            let (bytes, _) = written(&ptx, sizes).unwrap();
            assert!(
                optimised.proves(sizes, bytes.start.min(0)..bytes.end),
                "{name} fails {sizes:?} in {bytes:?}"
            );
            for short in too_short(&bytes) {
                assert!(!optimised.proves(sizes, short), "{name} passes {sizes:?}");
            }
            compare_short(&subject, sizes, &bytes)
                .unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }
}

#[test]
fn an_index_that_wraps_fails() {
    let optimised = Optimised::new(&kernel("mul.lo.s32 %r0, %i, %a;\nSTORE %r0"));
    assert!(optimised.proves((1, 2, [1 << 30, 0, 0]), 0..1 << 40));
    assert!(!optimised.proves((1, 3, [1 << 30, 0, 0]), 0..1 << 40));
}

#[test]
fn a_misaligned_access_fails() {
    let optimised = Optimised::new(&kernel(
        "mul.lo.s32 %r0, %i, %a; mad.wide.s32 %at, %r0, 4, %out; st.global.u64 [%at], 1;",
    ));
    assert!(optimised.proves((1, 4, [6, 0, 0]), 0..1000));
    assert!(!optimised.proves((1, 4, [5, 0, 0]), 0..1000));
}

#[test]
fn an_access_that_the_arguments_rule_out_asks_for_nothing() {
    let optimised = Optimised::new(&kernel("setp.eq.s32 %p0, %a, 0; @%p0 bra END;\nSTORE %i"));
    assert!(optimised.proves((4, 32, [0; 3]), 0..0));
    assert!(!optimised.proves((4, 32, [-1; 3]), 0..0));
}

#[test]
fn a_shared_array_needs_no_check_if_its_index_cannot_leave_it() {
    for (mask, verdict) in [(63, Verdict::Safe), (127, Verdict::Unproved)] {
        let body = format!(
            ".shared .align 4 .b8 table[256]; and.b32 %r0, %x, {mask}; mov.u32 %r1, table;
            mad.lo.s32 %r1, %r0, 4, %r1; st.shared.u32 [%r1], 1;"
        );
        assert_eq!(Optimised::new(&kernel(&body)).writes, [verdict]);
    }
}

#[test]
fn a_chosen_pointer_is_held_to_the_object_chosen() {
    let body = "setp.eq.s32 %p0, %a, 0; selp.b64 %out, %out, %data, %p0;\nSTORE %i";
    let optimised = Optimised::new(&kernel(body));
    assert!(optimised.proves((1, 9, [0; 3]), 0..36) && optimised.proves((1, 8, [1; 3]), 0..0));
    assert!(!optimised.proves((1, 9, [0; 3]), 0..32) && !optimised.proves((1, 9, [1; 3]), 0..36));
}

#[test]
fn a_float_array_holds_vectors_only_if_no_neighbour_can_shift_it() {
    for (other, verdict) in [(32, Verdict::Safe), (36, Verdict::Unproved)] {
        let body = format!(
            ".shared .align 4 .b8 other[{other}]; .shared .align 4 .b8 tile[64];
            and.b32 %r0, %t, 3; mov.u32 %r1, tile; mad.lo.s32 %r1, %r0, 16, %r1;
            st.shared.v4.u32 [%r1], {{%t, %t, %t, %t}};"
        );
        assert_eq!(Optimised::new(&kernel(&body)).writes, [verdict]);
    }
}

#[test]
fn a_loop_on_one_way_says_nothing_of_the_threads_on_the_other() {
    // Only threads from 5 on enter the loop, but all write if `%a` is zero.
    let ptx = kernel(
        "mov.u32 %r0, %t; setp.eq.s32 %p0, %a, 0; @%p0 bra JOIN;
        setp.lt.s32 %p0, %t, 5; @%p0 bra END; mov.u32 %r1, 5;
        LOOP: add.s32 %r0, %r0, %a; add.s32 %r1, %r1, 1; setp.le.s32 %p0, %r1, %t; @%p0 bra LOOP;
        JOIN: add.s32 %r0, %r0, -5;\nSTORE %r0",
    );
    let (optimised, sizes) = (Optimised::new(&ptx), (1, 8, [0; 3]));
    assert_eq!(written(&ptx, sizes), Some((-20..12, true)));
    assert!(!optimised.proves(sizes, 0..1000));
    assert!(optimised.proves(sizes, -20..1000));
}
