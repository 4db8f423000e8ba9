//! Shared arrays, through pointers that only a lookup can tell apart.

use super::frames::{call, program};
use super::*;
use gpusafe_evaluator::{Call, Route, Subject};

/// Three arrays in a row, and the dynamic one, with their generic addresses in `%s0` to `%s3`.
const ARRAYS: &str = ".shared .align 8 .b8 first[32]; .shared .align 8 .b8 second[48];
    .shared .align 8 .b8 third[64]; .reg .b64 %s<4>;
    mov.u64 %s0, first; mov.u64 %s1, second; mov.u64 %s2, third; mov.u64 %s3, dynamic;
    cvta.shared.u64 %s0, %s0; cvta.shared.u64 %s1, %s1;
    cvta.shared.u64 %s2, %s2; cvta.shared.u64 %s3, %s3;";
const STORE: &str = "ld.param.s32 %y, [p1]; add.s64 %x, %p0, %y; st.u64 [%x], 1;";
const DYNAMIC: &str = ".extern .shared .align 16 .b8 dynamic[];\n.visible .global";
const SIZES: [(&str, i64); 4] = [("%s0", 32), ("%s1", 48), ("%s2", 64), ("%s3", 24)];

fn module(f: &str, kernel: &str) -> String {
    let kernel = format!("{ARRAYS} {kernel}");
    program(&[("f", f), ("k", &kernel)]).replace(".visible .global", DYNAMIC)
}

/// The size of the object that an access at `offset` is found to leave.
fn finding_at(ptx: &str, offset: i64) -> Option<i64> {
    let mut gpu = Gpu::default();
    let call = Call {
        dynamic_shared: 24,
        ..Call::new("k", 1, 1, &[gpu.alloc(8), offset.cast_unsigned()])
    };
    let subject = Subject::new(ptx).unwrap();
    subject.run(&mut gpu, &call, Route::Prepared).unwrap();
    let (cause, space, _, size) = only_finding(&gpu)?;
    assert_eq!((cause, space), (Cause::Bounds, Space::Shared));
    Some(size.cast_signed())
}

/// Stores `%p1` bytes from `pointer`, which has been through memory.
fn through_memory(pointer: &str) -> String {
    format!(
        "st.global.u64 [kept], {pointer}; ld.global.u64 %y, [kept]; add.s64 %y, %y, %p1; st.u64 [%y], 1;"
    )
}

fn keep_all() -> String {
    let keep = |(pointer, _)| format!("st.global.u64 [kept], {pointer};");
    SIZES.map(keep).concat()
}

#[test]
fn each_array_is_exact_however_its_pointer_travels() {
    for (pointer, size) in SIZES {
        let returned = call("f", [pointer, "0"]) + "add.s64 %y, %result, %p1; st.u64 [%y], 1;";
        let indirect = format!("mov.u64 %y, f; {}", call("%y", [pointer, "%p1"]));
        let kept = format!(
            "st.global.u64 [kept], {pointer}; {}",
            call("f", ["0", "%p1"])
        );
        for (f, kernel) in [
            ("", through_memory(pointer)),
            ("mov.u64 %result, %p0;", returned),
            (STORE, indirect),
            (&format!("ld.global.u64 %p0, [kept]; {STORE}"), kept),
        ] {
            let ptx = module(f, &(keep_all() + &kernel));
            let found = [0, size - 8, size, -8].map(|offset| finding_at(&ptx, offset));
            assert_eq!(found, [None, None, Some(size), Some(size)], "{ptx}");
        }
    }
}

#[test]
fn end_pointers_and_biased_ones_raise_no_alarm() {
    // `second` through pointers that lie at the start of each neighbour, and inside them.
    for bias in [-32, -8, 48, 56] {
        let moved = format!("add.s64 %x, %s1, {bias}; {}", through_memory("%x"));
        let by_callee = call("f", ["%s1", "0"]) + &through_memory("%result");
        let by_number = format!(
            "mov.u64 %x, {}; sub.s64 %x, %s1, %x; {}",
            -bias,
            through_memory("%x")
        );
        let moves = format!("add.s64 %result, %p0, {bias};");
        let mut ways = vec![("", moved), ("", by_number)];
        ways.extend((bias <= 48).then_some((&*moves, by_callee)));
        for (f, kernel) in ways {
            let ptx = module(f, &(keep_all() + &kernel));
            let found = [0, 40].map(|offset| finding_at(&ptx, offset - bias));
            assert_eq!(found, [None; 2], "{ptx}");
        }
    }
}

#[test]
fn a_callee_may_index_a_stored_end_pointer_backwards() {
    let f = format!("ld.global.u64 %p0, [kept]; {STORE}");
    let keep_end = "add.s64 %x, %s1, 48; st.global.u64 [kept], %x;";
    let ptx = module(&f, &(keep_all() + keep_end + &call("f", ["0", "%p1"])));
    assert_eq!([-8, -48].map(|at| finding_at(&ptx, at)), [None; 2]);
}

#[test]
fn a_callee_may_move_a_pointer_far_back_by_adding() {
    // `third`, through a pointer that lies at the start of `first`.
    let kernel = keep_all() + &call("f", ["%s2", "%p1"]) + "st.u64 [%result+80], 1;";
    for moves in [
        "add.s64 %result, %p0, %p1;",
        ".reg .b32 %i; ld.param.u32 %i, [p1]; cvt.s64.s32 %y, %i; add.s64 %result, %p0, %y;",
        "ld.param.u64 %y, [p1]; add.s64 %result, %p0, %y;",
        "ld.param.u64 %y, [p1]; shl.b64 %x, %y, 0; add.s64 %result, %p0, %x;",
        ".reg .b32 %i; ld.param.u32 %i, [p1]; mad.wide.s32 %result, %i, 1, %p0;",
    ] {
        assert_eq!(finding_at(&module(moves, &kernel), -80), None, "{moves}");
    }
}

#[test]
fn a_callee_may_move_a_pointer_far_into_a_later_array() {
    // `first`, through a pointer that lies in the middle of `third`.
    let kernel = keep_all() + &call("f", ["%s0", "%p1"]) + "st.u64 [%result+-96], 1;";
    for moves in [
        "add.s64 %result, %p0, 96;",
        ".reg .b32 %i; ld.param.u32 %i, [p1]; cvt.u64.u32 %y, %i; add.s64 %result, %p0, %y;",
        ".reg .b32 %i; ld.param.u32 %i, [p1]; mad.wide.u32 %result, %i, 1, %p0;",
    ] {
        assert_eq!(finding_at(&module(moves, &kernel), 96), None, "{moves}");
    }
}

#[test]
fn an_atomic_may_move_a_stored_pointer() {
    for (pointer, by) in [("%s0", 96), ("%s2", -72)] {
        for moves in [
            format!("red.global.add.u64 [kept], {by};"),
            format!("atom.global.add.u64 %x, [kept], {by};"),
            "red.global.add.u64 [kept], %p1;".to_owned(),
        ] {
            let kernel = format!(
                "{} st.global.u64 [kept], {pointer}; {moves}
                 ld.global.u64 %y, [kept]; st.u64 [%y+{}], 1;",
                keep_all(),
                -by
            );
            assert_eq!(finding_at(&module("", &kernel), by), None, "{kernel}");
        }
    }
}

#[test]
fn a_pointer_that_was_kept_in_32_bits_may_lie_anywhere() {
    // `third`, through a pointer that lies in `first`.
    let narrow =
        ".reg .b32 %i, %j; mov.u32 %i, third; add.s32 %i, %i, -80; st.global.u32 [kept], %i;
                  ld.global.u32 %j, [kept]; cvt.u64.u32 %x, %j; cvta.shared.u64 %x, %x;";
    let kernel = keep_all() + narrow + &through_memory("%x");
    assert_eq!(finding_at(&module("", &kernel), 80), None);
}

#[test]
fn a_kernel_that_may_call_machine_code_has_no_list() {
    let kernel = format!("{ARRAYS} {} {}", keep_all(), call("f", ["%s1", "%p1"]));
    let [kernel, _] = linked::units(&kernel, &["f"], "");
    let options = Options {
        relocatable: true,
        ..options()
    };
    let checked = gpusafe_ptx::instrument(&kernel.replace(".visible .global", DYNAMIC), &options);
    assert!(!checked.unwrap().ptx.contains("gs_list"));
}

#[test]
fn an_unsigned_index_that_is_passed_on_leaves_arrays_exact() {
    let f = ".reg .b32 %i; ld.param.u32 %i, [p1]; mad.wide.u32 %result, %i, 8, %p0;";
    let kernel = keep_all() + &call("f", ["%s1", "0"]) + &through_memory("%s1");
    assert_eq!(finding_at(&module(f, &kernel), 48), Some(48));
}

#[test]
fn a_sum_that_is_looked_up_may_lie_outside_its_array() {
    // As nvcc compiles `bytes[n - 8]` and the like, where `n` has 64 bits.
    let keep = keep_all() + "st.global.u64 [kept], %s1;";
    let load = "ld.global.u64 %x, [kept]; ld.param.u64 %y, [p1];";
    let in_kernel = |access| module("", &format!("{keep} {load} {access}"));
    for (access, n) in [
        ("add.s64 %b, %x, %y; st.u64 [%b+-8], 1;", 48),
        (
            "add.s64 %b, %x, %y; add.s64 %a, %b, -16; st.u64 [%a], 1;",
            56,
        ),
        ("sub.s64 %b, %x, %y; st.u64 [%b+32], 1;", 32),
        ("sub.s64 %b, %s1, %y; st.u64 [%b+32], 1;", 32),
    ] {
        assert_eq!(finding_at(&in_kernel(access), n), None, "{access}");
    }
    let f = format!("{load} add.s64 %b, %x, %y; st.u64 [%b+-16], 1;");
    let kernel = keep + &call("f", ["0", "%p1"]);
    assert_eq!(finding_at(&module(&f, &kernel), 56), None);
}

#[test]
fn the_distance_between_two_arrays_raises_no_alarm() {
    let kernel = "st.global.u64 [kept], %s2; ld.global.u64 %x, [kept];
                  st.global.u64 [kept], %s0; ld.global.u64 %y, [kept];
                  sub.s64 %x, %x, %y; shr.s64 %x, %x, 3; shl.b64 %x, %x, 3;
                  add.s64 %y, %y, %x; st.u64 [%y], 1;";
    assert_eq!(finding_at(&module("", kernel), 0), None);
}

#[test]
fn an_overflow_names_its_array_though_the_pointer_may_be_an_end() {
    let kernel = keep_all() + &call("f", ["%s1", "0"]) + &through_memory("%s1");
    let ptx = module("add.s64 %result, %p0, 48;", &kernel);
    let found = [-8, 40, 48].map(|offset| finding_at(&ptx, offset));
    assert_eq!(found, [None, None, Some(48)]);
}

#[test]
fn an_array_is_exact_in_another_unit() {
    let kernel = format!("{ARRAYS} {} {}", keep_all(), call("f", ["%s1", "%p1"]));
    let [kernel, f] = linked::units(&kernel, &["f"], STORE);
    let units = [kernel.replace(".visible .global", DYNAMIC), f];
    let found = [40, 48].map(|offset| linked::run(&units, offset));
    assert_eq!(found, [Ok(0), Err((Cause::Bounds, 48))]);
}

#[test]
fn a_kernel_whose_pointers_stay_at_home_has_no_list() {
    let ptx = module("", "add.s64 %x, %s1, %p1; st.u64 [%x], 1;");
    let checked = gpusafe_ptx::instrument(&ptx, &options()).unwrap().ptx;
    assert!(!checked.contains("hints"));
}

#[test]
fn a_loop_does_not_lend_one_pointers_bounds_to_the_next() {
    // First a pointer into `second`, and then the end of `first`, which is the start of `second`.
    let again =
        "mov.u64 %y, 0; .reg .b64 %inner; add.s64 %inner, %s1, 8; st.global.u64 [kept], %inner;
                 again: ld.global.u64 %x, [kept]; st.u64 [%x+-8], 1; st.global.u64 [kept], %result;
                 add.s64 %y, %y, 1; setp.lt.u64 %q, %y, 2; @%q bra again;";
    let kernel = keep_all() + &call("f", ["%s0", "0"]) + again;
    let ptx = module("add.s64 %result, %p0, 32;", &kernel);
    assert!(
        Subject::new(&ptx)
            .unwrap()
            .instrumented
            .ptx
            .contains("hints")
    );
    assert_eq!(finding_at(&ptx, 0), None);
}

#[test]
fn an_array_that_a_device_function_declares_is_exact() {
    let f = ".shared .align 8 .b8 own[16]; mov.u64 %x, own; cvta.shared.u64 %result, %x;";
    let ptx = module(f, &(call("f", ["0", "0"]) + &through_memory("%result")));
    assert_eq!([8, 16].map(|at| finding_at(&ptx, at)), [None, Some(16)]);
}
