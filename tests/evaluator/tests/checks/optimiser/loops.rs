//! Loops that are tested once. Their pointer is loaded, so no proof at launch can cover them.

use super::*;

/// A loop of `%a` trips that writes element `trip * %b + %t`, with `inside` in each trip.
fn counted(inside: &str) -> String {
    kernel(&format!(
        "ld.global.u64 %out, [%out]; mov.u32 %r0, 0;
        LOOP: mad.lo.s32 %r1, %r0, %b, %t;\nSTORE %r1\n{inside}
        add.s32 %r0, %r0, 1; setp.lt.s32 %p0, %r0, %a; @%p0 bra LOOP;"
    ))
}

/// Compares a launch with the oracle, and gives the instructions that the checks added to it.
fn overhead(ptx: &str, sizes: Sizes, words: u64) -> u64 {
    let mut gpu = Gpu::default();
    let (buffer, table) = (gpu.alloc(4 * words), gpu.alloc(8));
    gpu.write(table, &buffer.to_le_bytes());
    let call = call(&mut gpu, table, sizes);
    let checked = Subject::new(ptx).unwrap().compare(&gpu, &call).unwrap();
    let plain = Program::load(&mut gpu, ptx)
        .unwrap()
        .run_oracle(&mut gpu, &call)
        .unwrap();
    checked.trace.instructions - plain.instructions
}

fn hoisted(ptx: &str) -> u32 {
    Subject::new(ptx).unwrap().instrumented.plan.kernels[0]
        .counts
        .hoisted
}

#[test]
fn the_cost_of_checks_does_not_grow_with_the_trips() {
    let nested = "mov.u32 %r2, 0; INNER: add.s32 %r3, %r1, %r2;\nSTORE %r3
        add.s32 %r2, %r2, 1; setp.lt.s32 %p1, %r2, %c; @%p1 bra INNER;";
    let early_exit = "setp.eq.s32 %p1, %x, %r1; @%p1 bra END;";
    for inside in [
        "",
        "bar.sync 0;",
        "shfl.sync.down.b32 %r2, %t, 1, 31, -1;",
        nested,
        early_exit,
    ] {
        let ptx = counted(inside);
        let [short, long] = [30, 60].map(|trips| overhead(&ptx, (1, 2, [trips, 4, 3]), 240));
        assert_eq!(short, long, "{inside}");
    }
}

#[test]
fn threads_that_fail_the_test_still_meet_the_others() {
    for inside in ["bar.sync 0;", "shfl.sync.down.b32 %r2, %t, 1, 31, -1;"] {
        let (ptx, sizes) = (counted(inside), (1, 40, [20, 40, 0]));
        assert!(overhead(&ptx, sizes, 799) > overhead(&ptx, sizes, 800));
    }
}

#[test]
fn a_stride_that_wraps_or_goes_backwards_is_checked_on_each_trip() {
    let ptx = counted("");
    let plain = overhead(&ptx, (1, 1, [33, 1, 0]), 64);
    for stride in [-1, 1 << 27, i32::MIN] {
        assert!(overhead(&ptx, (1, 1, [33, stride, 0]), 64) > plain);
    }
}

#[test]
fn a_loop_is_not_copied_if_only_some_trips_reach_its_barrier() {
    assert_eq!(hoisted(&counted("bar.sync 0;")), 1);
    assert_eq!(
        hoisted(&counted("setp.lt.s32 %p1, %r0, %c; @%p1 bar.sync 0;")),
        0
    );
    assert_eq!(hoisted(&counted("bar.sync 1, 64;")), 0);
}
