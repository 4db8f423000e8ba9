//! Local arrays and stack epochs, in code of the shape that nvcc gives.

use super::*;
use gpusafe_evaluator::{Call, Route, Subject};
use gpusafe_ptx::device::frames::{Array, Frame};
use gpusafe_ptx::ir::{InstId, parse};

const HEADER: &str =
    ".version 8.0\n.target sm_90\n.address_size 64\n.visible .global .align 8 .u64 kept;\n";

/// A function with a 64-byte frame, in which `%a` and `%b` are the generic addresses of two arrays
/// of 32 bytes, and `%p0`, `%p1` are its parameters. It gives `%result`.
pub(super) fn function(name: &str, body: &str) -> String {
    let (head, tail) = match name {
        "k" => (".entry".to_owned(), "st.global.u64 [%p0], %result;"),
        _ => (
            ".func (.param .b64 result)".to_owned(),
            "st.param.b64 [result], %result;",
        ),
    };
    format!(
        "{head} {name}(.param .b64 p0, .param .b64 p1) {{
            .local .align 8 .b8 __local_depot0[64];
            .reg .b64 %SP, %SPL, %a, %b, %p0, %p1, %result, %x, %y; .reg .pred %q;
            mov.u64 %SPL, __local_depot0; cvta.local.u64 %SP, %SPL;
            ld.param.u64 %p0, [p0]; ld.param.s32 %p1, [p1]; mov.u64 %result, 0;
            add.u64 %a, %SP, 0; add.u64 %b, %SP, 32;
            {body}
            {tail} ret;
        }}\n"
    )
}

/// Calls `target`, a name or a register, and leaves what it gives in `%result`.
pub(super) fn call(target: &str, [first, second]: [&str; 2]) -> String {
    let (prototype, used) = if target.starts_with('%') {
        (
            "shape: .callprototype (.param .b64 _) _ (.param .b64 _, .param .b64 _);",
            ", shape",
        )
    } else {
        ("", "")
    };
    format!(
        "{{ .param .b64 x; st.param.b64 [x], {first}; .param .b64 y; st.param.b64 [y], {second};
            .param .b64 z; {prototype} call (z), {target}, (x, y){used}; ld.param.b64 %result, [z]; }}"
    )
}

pub(super) fn program(functions: &[(&str, &str)]) -> String {
    functions
        .iter()
        .fold(HEADER.to_owned(), |text, (name, body)| {
            text + &function(name, body)
        })
}

/// What kernel `k` gives for `argument`, or the cause and object size of its finding.
fn run(ptx: &str, argument: i64) -> Result<u64, (Cause, u64)> {
    let mut gpu = Gpu::default();
    let out = gpu.alloc(8);
    let call = Call::new("k", 1, 1, &[out, argument.cast_unsigned()]);
    Subject::from_parts(ptx, gpusafe_ptx::instrument(ptx, &options()).unwrap())
        .run(&mut gpu, &call, Route::Prepared)
        .unwrap();
    match only_finding(&gpu) {
        Some((cause, space, _, size)) => {
            assert_eq!(space, Space::Local);
            Err((cause, size))
        }
        None => Ok(gpu.read_u64(out)),
    }
}

fn has_epochs(ptx: &str, options: &Options) -> bool {
    gpusafe_ptx::instrument(ptx, options)
        .unwrap()
        .ptx
        .contains("%gs_plain")
}

/// Holds `ptx` to an array of 32 bytes, which it reaches at the offset given as the argument.
fn assert_exact(ptx: &str) {
    for offset in [0, 24] {
        assert!(run(ptx, offset).is_ok(), "{offset}");
    }
    for offset in [-8, 32, 1 << 24] {
        assert_eq!(
            run(ptx, offset),
            Err((Cause::Bounds, 32)),
            "{offset} in {ptx}"
        );
    }
}

const RETURNED: Result<u64, (Cause, u64)> = Err((Cause::UseAfterReturn, 0));
pub(super) const STORE: &str = "add.s64 %x, %p0, %p1; st.u64 [%x], 1;";
const STORE_LOCAL: &str = "cvta.to.local.u64 %x, %p0; add.s64 %x, %x, %p1; st.local.u64 [%x], 1;";

#[test]
fn a_frame_splits_where_addresses_are_taken() {
    let arrays = |body: &str| {
        let ptx = program(&[("k", body)]);
        let module = parse(&ptx).unwrap();
        let body = module.functions[0].body.as_ref().unwrap();
        let frame = Frame::new(body);
        let found =
            (0..body.instructions.len()).filter_map(|inst| frame.array_at(InstId::new(inst)));
        found
            .map(|Array { offset, size }| (offset, size))
            .collect::<Vec<_>>()
    };
    let interior = "add.s64 %x, %a, 8; st.u64 [%SP+16], %x; add.u64 %y, %SPL, 56;";
    assert_eq!(arrays(interior), [(0, 32), (32, 24), (56, 8)]);
    assert_eq!(arrays("add.s64 %x, %SP, %p1;"), []);
}

#[test]
fn arrays_are_exact_in_their_frame_and_across_calls() {
    for array in ["%a", "%b"] {
        assert_exact(&program(&[(
            "k",
            &format!("add.s64 %x, {array}, %p1; st.u64 [%x], 1;"),
        )]));
        for store in [STORE, STORE_LOCAL] {
            assert_exact(&program(&[("f", store), ("k", &call("f", [array, "%p1"]))]));
            let indirect = format!("mov.u64 %y, f; {}", call("%y", [array, "%p1"]));
            assert_exact(&program(&[("f", store), ("k", &indirect)]));
            let load = format!("ld.global.u64 %p0, [kept]; {store}");
            let keep = format!("st.global.u64 [kept], {array}; {}", call("f", ["0", "%p1"]));
            assert_exact(&program(&[("f", &load), ("k", &keep)]));
        }
    }
}

#[test]
fn an_alloca_is_exact_also_through_memory() {
    let alloca = "mov.u64 %x, 32; alloca.u64 %x, %x, 16; cvta.local.u64 %x, %x;";
    for carry in ["", "st.global.u64 [kept], %x; ld.global.u64 %x, [kept];"] {
        let body = format!("{alloca} {carry} add.s64 %x, %x, %p1; st.u64 [%x], 1;");
        assert_exact(&program(&[("k", &body)]));
    }
}

#[test]
fn a_returned_frame_is_dead() {
    let choose = "setp.ne.u64 %q, %p1, 0; selp.b64 %result, %b, %p0, %q; st.u64 [%result], 5;";
    let kernel = format!("{} ld.u64 %result, [%result];", call("f", ["%a", "%p1"]));
    let ptx = program(&[("f", choose), ("k", &kernel)]);
    assert_eq!(run(&ptx, 0), Ok(5));
    assert_eq!(run(&ptx, 1), RETURNED);
}

#[test]
fn a_later_call_in_the_same_place_does_not_revive_it() {
    let visit = "setp.eq.u64 %q, %p0, 0; @%q st.global.u64 [kept], %a;
                 setp.eq.u64 %q, %p0, %p1; @!%q bra done;
                 ld.global.u64 %x, [kept]; st.u64 [%x+8], 7; ld.u64 %result, [%a+8]; done:";
    let kernel = format!(
        "mov.u64 %y, 0; again: {} add.s64 %y, %y, 1; setp.le.u64 %q, %y, %p1; @%q bra again;",
        call("f", ["%y", "%p1"])
    );
    let ptx = program(&[("f", visit), ("k", &kernel)]);
    assert_eq!(run(&ptx, 0), Ok(7));
    for calls in [1, 32, 256] {
        assert_eq!(run(&ptx, calls), RETURNED, "{calls}");
    }
}

#[test]
fn each_level_of_a_recursion_keeps_its_own_epoch() {
    // Each level links its array to its caller's, and the deepest sums the list.
    let descend = format!(
        "st.v2.u64 [%a], {{%p0, %p1}}; setp.eq.u64 %q, %p1, 0; @%q bra sum;
         sub.s64 %y, %p1, 1; {} bra done;
         sum: ld.v2.u64 {{%p0, %x}}, [%p0]; add.s64 %result, %result, %x;
         setp.ne.u64 %q, %p0, 0; @%q bra sum; done:",
        call("f", ["%a", "%y"])
    );
    let ptx = program(&[("f", &descend), ("k", &call("f", ["0", "%p1"]))])
        .replace(".align 8 .b8", ".align 16 .b8");
    assert_eq!(run(&ptx, 4), Ok(10));
}

#[test]
fn a_pointer_keeps_its_value_through_the_local_space() {
    let step = "cvta.to.local.u64 %x, %p0; add.s64 %y, %x, 8; setp.ne.u64 %q, %p1, 0;
                selp.b64 %x, %y, %x, %q; cvta.local.u64 %result, %x;";
    let kernel = format!(
        "{} add.u64 %x, %SPL, 32; cvta.local.u64 %x, %x; sub.s64 %y, %result, %x;
         sub.s64 %x, %result, %b; add.s64 %y, %y, %x;
         isspacep.local %q, %result; selp.b64 %result, %y, 99, %q;",
        call("f", ["%b", "%p1"])
    );
    let ptx = program(&[("f", step), ("k", &kernel)]);
    assert_eq!([run(&ptx, 0), run(&ptx, 1)], [Ok(0), Ok(16)]);
}

#[test]
fn printf_sees_no_tags_and_keeps_numbers_that_look_like_them() {
    let minus_half = (-0.5_f64).to_bits();
    let stores = format!("mov.u64 %y, {minus_half}; st.u64 [%b+8], %y;");
    assert_eq!(printed(&stores), minus_half);
    // The padding behind an `int` still holds half of an earlier pointer.
    for number in [0, 7, 1 << 31, u32::MAX] {
        let stores = format!("st.u64 [%b+8], %a; st.u32 [%b+8], {number};");
        assert_eq!(printed(&stores) & u64::from(u32::MAX), u64::from(number));
        assert_ne!(printed(&stores), 0);
    }
}

/// The second word that `printf` finds in its buffer after these `stores`.
fn printed(stores: &str) -> u64 {
    let vprintf =
        ".extern .func (.param .b64 n) vprintf(.param .b64 format, .param .b64 arguments);\n";
    let kernel = format!(
        "st.u64 [%b], %a; {stores} {}",
        call("vprintf", ["%a", "%b"])
    );
    let ptx = program(&[("k", &kernel)]).replace(".entry", &format!("{vprintf}.entry"));
    let mut instrumented = gpusafe_ptx::instrument(&ptx, &options()).unwrap();
    // Gives the number, if the format and the first argument are one plain local pointer.
    let stand_in = ".func (.param .b64 n) vprintf(.param .b64 format, .param .b64 arguments) {
        .reg .b64 %f, %a, %s; .reg .pred %q;
        ld.param.b64 %f, [format]; ld.param.b64 %a, [arguments]; ld.u64 %s, [%a]; ld.u64 %a, [%a+8];
        isspacep.local %q, %s; setp.eq.and.u64 %q, %s, %f, %q; selp.b64 %a, %a, 0, %q;
        st.param.b64 [n], %a; ret; }\n";
    instrumented.ptx = with_stand_in(&instrumented.ptx, "vprintf", stand_in);
    let mut gpu = Gpu::default();
    let out = gpu.alloc(8);
    let subject = Subject::from_parts(&ptx, instrumented);
    subject
        .run(&mut gpu, &Call::new("k", 1, 1, &[out, 0]), Route::Named)
        .unwrap();
    assert_eq!(only_finding(&gpu), None);
    gpu.read_u64(out)
}

#[test]
fn only_modules_that_need_tags_and_can_have_them_are_rewritten() {
    let is_rewritten = |ptx: &str| has_epochs(ptx, &options());
    assert!(!is_rewritten(&program(&[
        ("f", STORE),
        ("k", &call("f", ["%a", "%p1"]))
    ])));
    let keeping = program(&[
        ("f", "st.global.u64 [kept], %p0;"),
        ("k", &call("f", ["%a", "%p1"])),
    ]);
    assert!(is_rewritten(&keeping));
    assert!(!is_rewritten(
        &keeping.replace(".version 8.0", ".version 7.0")
    ));
    let vprintf = ".extern .func (.param .b64 n) vprintf(.param .b64 a, .param .b64 b);\n.entry";
    let prints_from = |buffer| {
        let body = format!(
            "st.global.u64 [kept], %a; {}",
            call("vprintf", ["%p0", buffer])
        );
        is_rewritten(&program(&[("k", &body)]).replace(".entry", vprintf))
    };
    assert_eq!(["%b", "0", "%p0"].map(prints_from), [true, true, false]);
    let external = ".extern .func (.param .b64 n) other(.param .b64 a, .param .b64 b);\n.entry";
    let body = format!("st.global.u64 [kept], %a; {}", call("other", ["0", "0"]));
    assert!(!is_rewritten(
        &program(&[("k", &body)]).replace(".entry", external)
    ));
}

#[test]
fn recursion_and_alloca_need_a_larger_stack_limit() {
    let is_unbounded = |body: &str| {
        let ptx = program(&[("f", body), ("k", &call("f", ["0", "0"]))]);
        gpusafe_ptx::instrument(&ptx, &options())
            .unwrap()
            .plan
            .unbounded_stack
    };
    assert!(!is_unbounded(STORE));
    assert!(is_unbounded(&call("f", ["0", "0"])));
    assert!(is_unbounded("alloca.u64 %x, %p1, 16;"));
}

#[test]
fn a_program_may_pack_its_own_bits_into_a_local_pointer() {
    for (pack, unpack) in [
        (
            "or.b64 %x, %a, 0x1234000000000000;",
            "shr.u64 %result, %x, 48; and.b64 %x, %x, 0xffffffffffff;",
        ),
        (
            "shl.b64 %x, %a, 16; or.b64 %x, %x, 0x1234;",
            "and.b64 %result, %x, 0xffff; shr.u64 %x, %x, 16;",
        ),
    ] {
        let body = format!(
            "{pack} st.global.u64 [kept], %a; st.global.u64 [kept], %x;
             ld.global.u64 %x, [kept]; {unpack} st.u64 [%x], 1;"
        );
        assert_eq!(run(&program(&[("k", &body)]), 0), Ok(0x1234));
    }
}

#[test]
fn each_alloca_of_a_loop_keeps_its_own_tag() {
    let body = "again: alloca.u64 %x, 16, 16; cvta.local.u64 %x, %x;
                st.u64 [%x], %result; st.u64 [%x+8], %p1; mov.u64 %result, %x;
                sub.s64 %p1, %p1, 1; setp.ne.u64 %q, %p1, 0; @%q bra again;
                ld.u64 %x, [%result]; ld.u64 %x, [%x]; ld.u64 %result, [%x+8];";
    assert_eq!(run(&program(&[("k", body)]), 3), Ok(3));
}

#[test]
fn a_function_with_alloca_moves_behind_a_wrapper() {
    let body = "stacksave.u64 %y; alloca.u64 %x, 16, 16; stackrestore.u64 %y;
                stacksave.u64 %x; sub.s64 %result, %x, %y; add.s64 %result, %result, %p1;";
    let ptx = program(&[
        ("f", &format!("{body} {STORE}")),
        ("k", &call("f", ["%b", "%p1"])),
    ]);
    assert_exact(&ptx);
    assert_eq!(run(&ptx, 16), Ok(16));

    let header = |newest_version, device_sm| {
        let options = Options {
            newest_version,
            device_sm,
            ..options()
        };
        let old = ptx.replace("sm_90", "sm_75");
        let checked = gpusafe_ptx::instrument(&old, &options)?.ptx;
        let module = parse(&checked).unwrap();
        let inner = module.function("__gpusafe_inner0_7").unwrap();
        assert!(checked.ends_with("[] = {__gpusafe_inner0_7};\n"));
        let preserves = inner.directive("abi_preserve_control").is_some();
        Ok((module.version, module.sm(), preserves))
    };
    assert_eq!(header((9, 0), 90).unwrap(), ((9, 0), 80, true));
    assert_eq!(header((0, 0), 0).unwrap(), ((8, 0), 75, false));
    for too_old in [header((8, 8), 90), header((9, 0), 75)] {
        assert!(matches!(too_old, Err(gpusafe_ptx::Error::Alloca)));
    }
}

#[test]
fn a_linked_kernel_keeps_its_occupancy_unless_it_calls() {
    let cap = |version: &str, body: &str| {
        let ptx = program(&[("f", STORE), ("k", body)]).replacen(".version 8.0", version, 1);
        let options = gpusafe_ptx::Options {
            registers: [("k".into(), 30)].into(),
            relocatable: true,
            ..options()
        };
        let checked = gpusafe_ptx::instrument(&ptx, &options).unwrap().ptx;
        let (_, rest) = checked.split_once(".maxnreg ").unwrap();
        rest.lines().next().unwrap().parse::<u32>().unwrap()
    };
    assert_eq!(cap(".version 8.8", STORE), 32);
    assert_eq!(cap(".version 8.8", &call("f", ["%a", "%p1"])), 64);
    assert_eq!(cap(".version 8.0", STORE), 64);
}

#[test]
fn a_cap_replaces_a_higher_one_and_reaches_unchanged_kernels_on_request() {
    let caps = |directive: &str, body: &str, caps_all| {
        let ptx = format!(
            ".version 8.0\n.target sm_90\n.address_size 64
            .entry k(.param .u64 a) {directive} {{ .reg .b64 %a; ld.param.u64 %a, [a]; {body} ret; }}"
        );
        let options = gpusafe_ptx::Options {
            registers: [("k".into(), 36)].into(),
            caps_all,
            ..options()
        };
        let checked = gpusafe_ptx::instrument(&ptx, &options).unwrap().ptx;
        let module = gpusafe_ptx::ir::parse(&checked).unwrap();
        let directives = module.function("k").unwrap().directives.iter();
        Vec::from_iter(directives.flat_map(|own| own.values.clone()))
    };
    let store = "st.global.u32 [%a], 1;";
    assert_eq!(caps(".maxnreg 128", store, false), [40]);
    assert_eq!(caps(".maxnreg 38", store, false), [38]);
    assert_eq!(caps("", "", false), [0; 0]);
    assert_eq!(caps("", "", true), [40]);
}

#[test]
fn a_frame_keeps_its_arrays_apart_when_one_escapes() {
    let body = "st.global.u64 [kept], %a; add.s64 %x, %a, %p1; st.u64 [%x], 1;";
    assert_exact(&program(&[("k", body)]));
}

#[test]
fn a_unit_that_is_linked_alone_has_epochs_despite_weak_callees() {
    let caller = call("leak", ["%a", "%b"]);
    let ptx = program(&[("leak", "mov.u64 %result, %a;"), ("k", &caller)])
        .replace(".func", ".weak .func");
    let when = |linked_alone| {
        let options = gpusafe_ptx::Options {
            relocatable: true,
            linked_alone,
            ..options()
        };
        has_epochs(&ptx, &options)
    };
    assert_eq!([false, true].map(when), [false, true]);
}

#[test]
fn a_returned_alloca_is_dead_though_nothing_overwrites_it() {
    // Two allocas outlive a third. A later call moves the stack pointer past all, and writes nothing.
    let keep = "alloca.u64 %x, 256, 16; alloca.u64 %x, 32, 16; cvta.local.u64 %x, %x; st.global.u64 [kept], %x;
                stacksave.u64 %y; alloca.u64 %x, 32, 16; cvta.local.u64 %x, %x; st.u64 [%a], %x; stackrestore.u64 %y;
                setp.eq.u64 %q, %p1, 0; @%q bra done; alloca.u64 %x, 4096, 16;
                setp.eq.u64 %q, %p1, 1; @%q ld.global.u64 %x, [kept]; @!%q ld.u64 %x, [%a]; st.u64 [%x], 1; done:";
    let visit = "alloca.u64 %x, 4096, 16; ld.global.u64 %x, [kept]; st.u64 [%x], 1;";
    let within = program(&[("f", keep), ("k", &call("f", ["0", "%p1"]))]);
    assert_eq!([1, 2].map(|which| run(&within, which)), [Ok(0), RETURNED]);
    let kernel = call("f", ["0", "0"]) + &call("g", ["0", "0"]);
    assert_eq!(
        run(&program(&[("f", keep), ("g", visit), ("k", &kernel)]), 0),
        RETURNED
    );
}
