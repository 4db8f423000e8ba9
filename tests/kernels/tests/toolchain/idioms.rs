//! Correct but odd uses of pointers, as nvcc compiles them, give no finding and the same output.

use anyhow::{Context, Result, ensure};
use gpusafe_evaluator::{Call, Gpu, Program, Route, Subject};
use gpusafe_ptx::Options;

use crate::tools::{compile, test_each};

const BUFFER_BYTES: u16 = 1024;

fn check(ptx: &str, subject: &Subject<'_>, kernel: &str, route: Route) -> Result<()> {
    let mut gpu = Gpu::default();
    let words = Vec::from_iter((0..u32::from(BUFFER_BYTES) / 4).map(|index| index * 7 % 31));
    // Neighbours, as managed memory has, leave the checks the least room for doubt.
    let [out, a, b] = [(); 3].map(|()| {
        let base = gpu.alloc_foreign(BUFFER_BYTES.into());
        gpu.write_words(base, &words);
        base
    });
    gpu.alloc_heap(1 << 20, 1 << 19);
    let call = Call {
        dynamic_shared: BUFFER_BYTES.into(),
        ..Call::new(kernel, 1, 8, &[out, a, b, 37])
    };
    let mut native = gpu.clone();
    Program::load(&mut native, ptx)?.run(&mut native, &call)?;
    let outcome = subject.run(&mut gpu, &call, route)?;
    ensure!(
        outcome.records.is_empty(),
        "false alarm at lines {:?}: {:x?}",
        outcome.hits.keys(),
        outcome.records[0]
    );
    ensure!(
        gpu.read_words(out, 8) == native.read_words(out, 8),
        "the output changed"
    );
    Ok(())
}

fn check_build(flags: &str, [halt, uninitialised]: [bool; 2], route: Route) {
    let ptx = compile(
        &format!("idioms{}{halt}{uninitialised}", flags.replace(' ', "")),
        include_str!("idioms.cu"),
        flags,
    )
    .unwrap();
    let ptx = String::from_utf8(ptx).unwrap();
    let subject = Subject::with_options(
        &ptx,
        Options {
            halt,
            uninitialised,
            ..Options::default()
        },
    )
    .unwrap();
    test_each(&subject.instrumented.plan.kernels, |kernel| {
        check(&ptx, &subject, &kernel.name, route).with_context(|| kernel.name.clone())
    });
}

#[test]
fn pass_with_bounds_from_the_host() {
    check_build("-ptx", [true, false], Route::Prepared);
}

#[test]
fn pass_with_bounds_from_the_table() {
    check_build("-ptx", [false, false], Route::Named);
}

#[test]
fn pass_in_a_debug_build() {
    check_build("-ptx -G", [true, false], Route::Prepared);
}

#[test]
fn pass_with_unwritten_memory_watched() {
    check_build("-ptx", [true, true], Route::Prepared);
}
