//! The interpreter against results worked out by hand.

use super::*;

fn module(declarations: &str, body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n.file 1 \"k.cu\"\n{declarations}
        .entry k(.param .u64 out) {{
            .reg .b32 %r<9>; .reg .b64 %rd<9>; .reg .pred %p<4>; .reg .f32 %f<4>;
            ld.param.u64 %rd0, [out]; mov.u32 %r0, %tid.x; mad.wide.u32 %rd0, %r0, 4, %rd0;
            {body}
            st.global.u32 [%rd0], %r1; ret;
        }}"
    )
}

/// What each thread leaves in `%r1`.
fn results(declarations: &str, body: &str, threads: u32) -> Result<Vec<u32>> {
    let (ptx, mut gpu) = (module(declarations, body), Gpu::default());
    let out = gpu.alloc(4 * u64::from(threads));
    Program::load(&mut gpu, &ptx)?.run(&mut gpu, &Call::new("k", 1, threads, &[out]))?;
    Ok(gpu.read_words(out, threads as usize))
}

#[test]
fn arithmetic_wraps_and_extends() {
    for (body, expected) in [
        ("mad.lo.s32 %r1, 0x7fffffff, 2, 3;", 1),
        (
            "mul.wide.s32 %rd1, -3, 4; mov.b64 {%r2, %r1}, %rd1;",
            u32::MAX,
        ),
        ("mul.wide.u32 %rd1, -1, 4; mov.b64 {%r2, %r1}, %rd1;", 3),
        ("mul.hi.u64 %rd1, -1, 6; cvt.u32.u64 %r1, %rd1;", 5),
        ("shr.s32 %r1, -8, 40;", u32::MAX),
        ("shl.b32 %r1, 1, 32;", 0),
        ("rem.s32 %r1, -7, 4;", -3_i32 as u32),
        ("bfe.s32 %r1, 0xf0, 4, 4;", u32::MAX),
        ("bfi.b32 %r1, 5, 0xff, 4, 4;", 0x5f),
        ("prmt.b32 %r1, 0x80332211, 0x44, 0x4b01;", 0x44ff_1122),
        ("add.cc.u32 %r2, -1, 1; addc.u32 %r1, 0, 0;", 1),
        (
            "setp.lt.s32 %p1|%p2, -1, 0; setp.lt.or.u32 %p1, -1, 0, %p2; selp.b32 %r1, 1, 2, %p1;",
            2,
        ),
        (
            "fma.rn.f32 %f1, 0f40200000, 2.0, 0f3f000000; cvt.rzi.s32.f32 %r1, %f1;",
            5,
        ),
    ] {
        assert_eq!(results("", body, 1).unwrap(), [expected], "{body}");
    }
}

#[test]
fn threads_meet_at_barriers_and_in_warps() {
    let reverse =
        "mov.u32 %r2, s; mad.lo.u32 %r3, %r0, 4, %r2; st.shared.u32 [%r3], %r0; bar.sync 0;
                   mad.lo.s32 %r3, %r0, -4, %r2; ld.shared.u32 %r1, [%r3+156];";
    assert!(
        results(".shared .align 4 .b8 s[160];", reverse, 40)
            .unwrap()
            .into_iter()
            .eq((0..40).rev())
    );
    for (body, expected) in [
        ("shfl.sync.bfly.b32 %r1, %r0, 1, 31, 15;", [1, 0, 3, 2]),
        ("shfl.sync.up.b32 %r1|%p1, %r0, 2, 0, -1;", [0, 1, 0, 1]),
        (
            "setp.gt.u32 %p1, %r0, 1; vote.sync.ballot.b32 %r1, %p1, -1;",
            [12; 4],
        ),
        (
            "and.b32 %r2, %r0, 1; match.any.sync.b32 %r1, %r2, -1;",
            [5, 10, 5, 10],
        ),
        (
            "mov.u32 %r1, 0; setp.ne.u32 %p1, %r0, 2; @%p1 activemask.b32 %r1;",
            [11, 11, 0, 11],
        ),
        (
            "setp.ne.u32 %p1, %r0, 2; bar.red.popc.u32 %r1, 0, %p1;",
            [3; 4],
        ),
    ] {
        assert_eq!(results("", body, 4).unwrap(), expected, "{body}");
    }
}

#[test]
fn calls_recurse_and_variables_are_initialised() {
    let declarations = ".const .u32 start[2] = {9, 4}; .global .u64 pointer = generic(start)+4;
        .func (.param .b32 result) sum(.param .b32 n) {
            .reg .b32 %r<3>; .reg .pred %p; .param .b32 a; .param .b32 b;
            ld.param.u32 %r0, [n]; mov.u32 %r1, 0; setp.eq.u32 %p, %r0, 0; @%p bra done;
            sub.u32 %r2, %r0, 1; st.param.u32 [a], %r2; call (b), sum, (a); ld.param.u32 %r1, [b];
            done: add.u32 %r1, %r1, %r0; st.param.u32 [result], %r1; ret;
        }";
    let body = ".param .b32 a; .param .b32 b; ld.global.u64 %rd1, [pointer]; ld.u32 %r2, [%rd1];
                st.param.u32 [a], %r2; call (b), sum, (a); ld.param.u32 %r1, [b];";
    assert_eq!(results(declarations, body, 1).unwrap(), [10]);
}

#[test]
fn what_hardware_forbids_is_an_error() {
    for (body, expected) in [
        ("ld.global.u32 %r1, [%rd0+8192];", "fault: illegal read"),
        ("ld.global.u32 %r1, [%rd0+2];", "fault: misaligned"),
        (
            "setp.eq.u32 %p1, %r0, 0; @%p1 bar.sync 0; @!%p1 bar.sync 0;",
            "a warp is split",
        ),
        (
            "setp.eq.u32 %p1, %r0, 0; @%p1 bar.sync 0; @!%p1 bar.warp.sync -1;",
            "deadlock",
        ),
    ] {
        let error = results("", body, 2).unwrap_err();
        assert!(error.0.starts_with(expected), "{error}");
    }
}

#[test]
fn the_oracle_holds_pointers_to_their_objects() {
    let ptx = module(
        ".shared .align 4 .b8 a[8]; .shared .align 4 .b8 b[8];",
        ".loc 1 7 0\n mov.u32 %r2, a; mad.lo.u32 %r2, %r0, 4, %r2; ld.shared.u32 %r1, [%r2];\n.loc 1 8 0\n",
    );
    let mut gpu = Gpu::default();
    let out = gpu.alloc(13);
    let program = Program::load(&mut gpu, &ptx).unwrap();
    let trace = program
        .run_oracle(&mut gpu, &Call::new("k", 1, 4, &[out]))
        .unwrap();
    let flagged: Vec<_> = trace
        .flagged
        .iter()
        .map(|bad| (bad.line, bad.thread[0]))
        .collect();
    assert_eq!(flagged, [(7, 2), (7, 3), (8, 3)]);
    assert_eq!(gpu.read_words(out, 3), [0xcdcd_cdcd, 0xcdcd_cdcd, 0]);
}
