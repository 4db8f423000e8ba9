//! Assertions that fail.

use gpusafe_uapi::device::{ASSERTION_TEXT_BYTES, Assertion, Metadata};

use super::*;
use gpusafe_evaluator::{Call, Route, Subject};

/// Threads from `least` on fail, in `k` itself at line 7 or in a function of `outer` at line 9.
fn kernels() -> String {
    let assert = |line| {
        format!(
            "ld.param.u64 %rd0, [message]; ld.param.u64 %rd1, [file]; ld.param.u32 %r0, [least];
            mov.u32 %r1, %tid.x; setp.lt.u32 %p, %r1, %r0; @%p ret;
            {{
                .param .b64 a; .param .b64 b; .param .b32 c; .param .b64 d; .param .b64 e;
                st.param.b64 [a], %rd0; st.param.b64 [b], %rd1; st.param.b32 [c], {line};
                st.param.b64 [d], 11; st.param.b64 [e], 1;
                call.uni __assertfail, (a, b, c, d, e);
            }}"
        )
    };
    let head = "(.param .u64 message, .param .u64 file, .param .u32 least) {
        .reg .b64 %rd<2>; .reg .b32 %r<2>; .reg .pred %p;";
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64
        .extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);
        .entry k{head} {} }}
        .func inner{head} {} }}
        .entry outer{head}
            ld.param.u64 %rd0, [message]; ld.param.u64 %rd1, [file]; ld.param.u32 %r0, [least];
            call inner, (%rd0, %rd1, %r0);
        }}",
        assert(7),
        assert(9)
    )
}

macro_rules! field {
    ($name:ident) => {
        Gpu::METADATA + (offset_of!(Metadata, log.assertion) + offset_of!(Assertion, $name)) as u64
    };
}

/// Runs 40 threads, finely interleaved. The program's own call must follow, with its arguments.
fn fail(kernel: &str, route: Route, message: &[u8], line: u32) -> Gpu {
    let (ptx, mut gpu) = (kernels(), Gpu::default());
    let [message, file] = [message, b"a.cu\0"].map(|text| {
        let at = gpu.alloc(text.len() as u64);
        gpu.write(at, text);
        at
    });
    let call = Call {
        quantum: 3,
        ..Call::new(kernel, 1, 40, &[message, file, 37])
    };
    let error = Subject::new(&ptx).unwrap().run(&mut gpu, &call, route);
    let expected = format!("__assertfail{:?}", [message, file, line.into(), 11, 1]);
    assert!(
        error.as_ref().unwrap_err().0.starts_with(&expected),
        "{error:?}"
    );
    assert_eq!(gpu.read_words(field!(claims), 2), [3, 1]);
    assert_eq!(gpu.read_u32(field!(line)), line);
    assert_eq!(gpu.read(field!(file), 5), b"a.cu\0");
    gpu
}

#[test]
fn the_first_thread_is_recorded_before_any_makes_its_call() {
    for (kernel, route, line, launch) in [
        ("k", Route::Prepared, 7, Subject::LAUNCH_NUMBER + 1),
        ("k", Route::Named, 7, 0),
        ("outer", Route::Prepared, 9, 0),
    ] {
        let gpu = fail(kernel, route, b"i < n\0unrelated", line);
        assert_eq!(gpu.read(field!(message), 8), b"i < n\0\0\0");
        assert_eq!(gpu.read_words(field!(thread), 3), [37, 0, 0]);
        assert_eq!(gpu.read_u64(field!(module)), 0x7e57);
        assert_eq!(gpu.read_u64(field!(launch)), launch);
    }
}

#[test]
fn a_long_message_is_cut() {
    let message = [b'x'; 2 * ASSERTION_TEXT_BYTES];
    let gpu = fail("k", Route::Prepared, &message, 7);
    let kept = gpu.read(field!(message), ASSERTION_TEXT_BYTES);
    assert_eq!(kept, message[..ASSERTION_TEXT_BYTES]);
}

#[test]
fn a_kernel_that_can_assert_is_never_left_to_its_original() {
    let plan = gpusafe_ptx::plan(&kernels(), &options()).unwrap();
    assert_eq!(plan.kernels.len(), 2);
    for kernel in plan.kernels {
        assert_eq!(kernel.counts.checked, 0);
        assert!(!kernel.is_original && kernel.variants.iter().all(|own| !own.is_original));
    }
}
