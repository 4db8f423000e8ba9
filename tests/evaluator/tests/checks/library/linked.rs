//! Stack epochs across the units of a link.

use std::sync::Arc;

use super::frames::{STORE, call, program};
use super::*;
use gpusafe_evaluator::{Call, Route, Subject};
use gpusafe_ptx::{Instrumented, Link, Unit};

fn prototype(name: &str) -> String {
    format!(".extern .func (.param .b64 n) {name}(.param .b64 a, .param .b64 b);\n")
}

/// A unit with kernel `k`, which calls the external functions `names`, and one that defines `f`.
pub(super) fn units(kernel: &str, names: &[&str], f: &str) -> [String; 2] {
    let prototypes: String = names.iter().map(|name| prototype(name)).collect();
    [
        program(&[("k", kernel)]).replace(".entry", &format!("{prototypes}.entry")),
        program(&[("f", f)]).replace(".func", ".visible .func"),
    ]
}

fn survey(units: &[String; 2], others: &[Unit<'_>]) -> Link {
    let own = units.iter().map(|ptx| Unit::Ptx(ptx));
    Link::survey(
        &own.chain(others.iter().copied()).collect::<Vec<_>>(),
        &Default::default(),
    )
}

/// What `k` gives for `argument` once the units are instrumented and joined, or its finding.
pub(super) fn run(units: &[String; 2], argument: i64) -> Result<u64, (Cause, u64)> {
    let link = Arc::new(survey(units, &[]));
    let [first, second] = [0, 1].map(|index| {
        let options = Options {
            tag: 7 + index as u64,
            relocatable: true,
            link: Some(link.clone()),
            ..options()
        };
        gpusafe_ptx::instrument(&units[index], &options).unwrap()
    });
    // The evaluator gives variables of one name one place, as the linker does.
    let (_, rest) = second.ptx.split_once(".address_size 64").unwrap();
    let joined = Instrumented {
        ptx: first.ptx + rest,
        plan: first.plan,
    };
    let mut gpu = Gpu::default();
    let out = gpu.alloc(8);
    let call = Call::new("k", 1, 1, &[out, argument.cast_unsigned()]);
    let subject = Subject::from_parts(&units[0], joined);
    subject.run(&mut gpu, &call, Route::Prepared).unwrap();
    match only_finding(&gpu) {
        Some((cause, _, _, size)) => Err((cause, size)),
        None => Ok(gpu.read_u64(out)),
    }
}

#[test]
fn an_array_is_exact_in_another_unit() {
    let units = units(&call("f", ["%a", "%p1"]), &["f"], STORE);
    assert_eq!([0, 24].map(|at| run(&units, at)), [Ok(0); 2]);
    let outside = [-8, 32].map(|at| run(&units, at));
    assert_eq!(outside, [Err((Cause::Bounds, 32)); 2]);
}

#[test]
fn a_frame_of_another_unit_is_dead_once_it_returns() {
    let choose = "setp.ne.u64 %q, %p1, 0; selp.b64 %result, %b, %p0, %q; st.u64 [%result], 5;";
    let kernel = format!("{} ld.u64 %result, [%result];", call("f", ["%a", "%p1"]));
    let units = units(&kernel, &["f"], choose);
    assert_eq!(run(&units, 0), Ok(5));
    assert_eq!(run(&units, 1), Err((Cause::UseAfterReturn, 0)));
}

#[test]
fn no_tag_is_made_where_it_could_reach_other_code() {
    let tags = |units: &[String; 2], others: &[Unit<'_>]| !survey(units, others).tagging.is_empty();
    let calling = |name| {
        let kernel = call("f", ["%a", "%p1"]) + &call(name, ["%a", "0"]);
        units(&kernel, &["f", name], STORE)
    };
    let [library, runtime] = [&b"code"[..], b"22_cuda_device_runtime_cu"].map(Unit::MachineCode);
    assert!(!tags(&calling("unknown"), &[library]));
    assert!(tags(&calling("__cudaCDP2GetDevice"), &[runtime]));

    let plain = units(&call("f", ["%a", "%p1"]), &["f"], STORE);
    assert!(tags(&plain, &[library]));
    let changed = |from, to| [plain[0].clone(), plain[1].replace(from, to)];
    assert!(!tags(&changed(".version 8.0", ".version 7.0"), &[]));
    let unpacks = "and.b64 %x, %x, 0xffffffffffff; st.u64";
    assert!(!tags(&changed("st.u64", unpacks), &[]));
    // The library may have its own copy of a weak function, and lend out a pointer to any.
    let indirect = format!("mov.u64 %y, f; {}", call("%y", ["%a", "%p1"]));
    let weak = changed(".visible .func", ".weak .func");
    for units in [weak, units(&indirect, &["f"], STORE)] {
        assert!(tags(&units, &[runtime]) && !tags(&units, &[library]));
    }
}

#[test]
fn the_device_runtime_gets_plain_pointers() {
    const NAME: &str = "__cudaCDP2GetDevice";
    let kernel = format!("st.global.u64 [kept], %a; {}", call(NAME, ["%a", "0"]));
    let [ptx, _] = units(&kernel, &[NAME], "");
    let mut instrumented = gpusafe_ptx::instrument(&ptx, &options()).unwrap();
    assert!(instrumented.ptx.contains("gs_descriptors"));
    let stand_in = format!(
        ".func (.param .b64 n) {NAME}(.param .b64 a, .param .b64 b) {{
            .reg .b64 %a; .reg .pred %q; ld.param.b64 %a, [a]; isspacep.local %q, %a;
            selp.b64 %a, 1, 0, %q; st.param.b64 [n], %a; ret; }}\n"
    );
    instrumented.ptx = with_stand_in(&instrumented.ptx, NAME, &stand_in);
    let mut gpu = Gpu::default();
    let out = gpu.alloc(8);
    let (subject, call) = (
        Subject::from_parts(&ptx, instrumented),
        Call::new("k", 1, 1, &[out, 0]),
    );
    subject.run(&mut gpu, &call, Route::Named).unwrap();
    assert_eq!(gpu.read_u64(out), 1);
}

#[test]
fn a_function_gets_the_registers_of_the_smallest_kernel_that_calls_it() {
    let caps = |version: &str, kernels: [u32; 2], others: &[Unit<'_>]| {
        let [caller, callee] = units(&call("f", ["%a", "%p1"]), &["f"], STORE);
        let bystander = program(&[("k", STORE)]).replace(" k(", " bystander(");
        let texts = [caller, callee, bystander].map(|ptx| ptx.replacen("8.0", version, 1));
        let registers = ["k", "bystander"]
            .map(String::from)
            .into_iter()
            .zip(kernels)
            .collect();
        let all = texts.iter().map(|ptx| Unit::Ptx(ptx));
        let all: Vec<_> = all.chain(others.iter().copied()).collect();
        let options = Options {
            relocatable: true,
            link: Some(Link::survey(&all, &registers).into()),
            registers,
            ..options()
        };
        [(0, "k", "maxnreg"), (1, "f", "local_maxnreg")].map(|(unit, name, cap)| {
            let checked = gpusafe_ptx::instrument(&texts[unit], &options).unwrap().ptx;
            let module = gpusafe_ptx::ir::parse(&checked).unwrap();
            Some(module.function(name).unwrap().directive(cap)?[0])
        })
    };
    assert_eq!(caps("8.8", [30, 100], &[]), [Some(32); 2]);
    assert_eq!(caps("8.8", [100, 30], &[]), [Some(128); 2]);
    assert_eq!(
        caps("8.8", [30, 100], &[Unit::MachineCode(b"code")]),
        [Some(32); 2]
    );
    assert_eq!(caps("8.0", [30, 100], &[]), [None; 2]);
}
