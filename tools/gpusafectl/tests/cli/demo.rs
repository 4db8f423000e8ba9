//! `gpusafectl demo`, with stand-ins for the driver so that it behaves alike on every machine.

use super::*;

fn demo_with_driver(source: &str) -> Outcome {
    let installation = Installation::new();
    installation.build_library("libcuda.so.1", source);
    Outcome::of(
        installation
            .gpusafectl(&["demo"])
            .env("LD_LIBRARY_PATH", "."),
    )
}

#[test]
fn without_a_gpu_it_shows_the_checks_and_says_that_nothing_ran() {
    let outcome = demo_with_driver("int cuInit(unsigned flags) { return 100; }");
    let outcome = outcome.expect(
        0,
        "Nothing was run: no GPU was found (cuInit gave CUDA error 100)",
    );
    assert!(outcome.stdout.contains("\n  + setp."), "{outcome:#?}");
    assert!(outcome.stdout.contains("st.global.f32"), "{outcome:#?}");
    assert!(!outcome.stderr.contains("ERROR"));
}

#[test]
fn it_fails_if_the_kernel_runs_and_nothing_is_reported() {
    let driver = r#"
        #include <stdio.h>
        #define SUCCEEDS(name) int name() { return 0; }
        SUCCEEDS(cuInit) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain)
        SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleGetFunction)
        SUCCEEDS(cuCtxSynchronize)
        int cuMemAlloc_v2(size_t *pointer, size_t bytes) { *pointer = bytes; return 0; }
        int cuLaunchKernel(void *kernel, int blocks, int y, int z, int threads, int ty, int tz,
                           int shared, void *stream, void **arguments) {
            printf("%d threads, %zu bytes, count %d\n",
                   blocks * threads, *(size_t *)arguments[0], *(int *)arguments[1]);
            return 0;
        }"#;
    demo_with_driver(driver)
        .expect(1, "1024 threads, 4000 bytes, count 1000")
        .expect(1, "the bug went unreported");
}
