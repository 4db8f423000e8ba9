//! Kernels that may not call the library before they end.

use super::*;
use gpusafe_evaluator::{Call, Route, Subject};

/// Stores 1 at `to[index]`, then 2 at `done`. What makes it defer is never reached.
const KERNEL: &str = ".version 8.0\n.target sm_90a\n.address_size 64
.entry k(.param .u64 to, .param .u64 index, .param .u64 done) {
    .reg .b64 %rd<3>; .reg .b32 %r0;
    ld.param.u64 %rd0, [to]; ld.param.u32 %r0, [index]; ld.param.u64 %rd2, [done];
    mad.wide.s32 %rd1, %r0, 4, %rd0;
    st.global.u32 [%rd1], 1;
    st.global.u32 [%rd2], 2;
    ret;
    wgmma.fence.sync.aligned;
}";

/// The finding, and whether the store happened.
fn store(kernel: &str, gpu: &Gpu, to: u64, index: i64, route: Route) -> (Option<Finding>, bool) {
    let instrumented = gpusafe_ptx::instrument(kernel, &options()).unwrap();
    assert!(!instrumented.ptx.contains("__gpusafe_abi"));
    let mut gpu = gpu.clone();
    let done = gpu.alloc(4);
    let call = Call::new("k", 1, 1, &[to, index.cast_unsigned(), done]);
    Subject::from_parts(kernel, instrumented)
        .run(&mut gpu, &call, route)
        .unwrap();
    assert_eq!(gpu.read_u32(done), 2);
    (
        only_finding(&gpu),
        gpu.read_u32(to.wrapping_add_signed(4 * index)) == 1,
    )
}

#[test]
fn findings_are_the_same_and_plain_bugs_are_suppressed() {
    assert_findings(KERNEL);
}

#[test]
fn a_kernel_that_trades_registers_finds_the_same_without_a_call() {
    let kernel = KERNEL.replace(
        "wgmma.fence.sync.aligned",
        "setmaxnreg.dec.sync.aligned.u32 40",
    );
    let checked = gpusafe_ptx::instrument(&kernel, &options()).unwrap().ptx;
    let module = gpusafe_ptx::ir::parse(&checked).unwrap();
    let calls = gpusafe_ptx::flow::CallGraph::new(&module);
    for (function, callees) in module.functions.iter().zip(&calls.callees) {
        assert!(
            !function.is_kernel || callees.is_empty(),
            "{}",
            function.name
        );
    }
    assert_findings(&kernel);
}

fn assert_findings(kernel: &str) {
    let store = |gpu: &Gpu, to, index, route| store(kernel, gpu, to, index, route);
    let mut gpu = Gpu::default();
    let (placed, foreign, freed) = (gpu.alloc(40), gpu.alloc_foreign(40), gpu.alloc(40));
    gpu.free(freed);
    // Keeps the module's own variables out of the overflow's way.
    gpu.alloc_untracked(4);
    let found = |base, size| Some((Cause::Bounds, Space::Global, base, size));
    for route in [Route::Prepared, Route::Named] {
        assert_eq!(store(&gpu, placed, 9, route), (None, true));
        assert_eq!(store(&gpu, foreign - 4, 1, route), (None, true));
        for index in [-1, 10, 1 << 28] {
            assert_eq!(
                store(&gpu, placed, index, route),
                (found(placed, 40), false)
            );
        }
        assert_eq!(store(&gpu, freed, 0, route), (found(freed, 0), false));
        assert_eq!(store(&gpu, 0, 1, route), (found(0, 0), false));
        assert_eq!(store(&gpu, foreign, 10, route), (found(foreign, 40), true));
    }
    assert_eq!(store(&gpu, placed, 9, Route::Lagging), (None, true));
}

#[test]
fn a_finding_traps_after_its_record_if_the_host_asks_for_that() {
    for kernel in [KERNEL, &KERNEL.replace("wgmma.fence.sync.aligned;", "")] {
        let mut gpu = Gpu::default();
        let traps = offset_of!(gpusafe_uapi::device::Metadata, log.traps) as u64;
        gpu.write_words(Gpu::METADATA + traps, &[1]);
        let (to, done) = (gpu.alloc(40), gpu.alloc(4));
        let mut store = |index| {
            let call = Call::new("k", 1, 1, &[to, index, done]);
            Subject::new(kernel)
                .unwrap()
                .run(&mut gpu, &call, Route::Prepared)
        };
        assert!(store(9).is_ok());
        assert!(store(10).unwrap_err().0.starts_with("trap"));
        assert_eq!(
            only_finding(&gpu),
            Some((Cause::Bounds, Space::Global, to, 40))
        );
    }
}
