//! The matrices that `wgmma` reads through descriptors.

use gpusafe_ptx::{Launch, Options, Resolved, instrument};

/// Two warpgroups multiply their halves of a 16 KiB tile, in three stages that follow each other.
const PIPELINE: &str = ".version 8.0\n.target sm_90a\n.address_size 64
    .extern .shared .align 16 .b8 stages[];
    .entry k(.param .u32 trips) .reqntid 256 {
        .reg .b32 %r<12>, %stage, %left, %sum<2>; .reg .b64 %d<4>; .reg .pred %p;
        ld.param.u32 %left, [trips];
        mov.u32 %r0, %tid.x; shr.u32 %r1, %r0, 5; mov.u32 %r2, stages; mov.u32 %stage, 0;
    NEXT:
        shfl.sync.idx.b32 %r3, %r1, 0, 31, -1; shl.b32 %r4, %r3, 7; and.b32 %r5, %r4, 512;
        shl.b32 %r6, %stage, 14; add.s32 %r7, %r2, %r6;
        shr.u32 %r8, %r7, 4; add.s32 %r9, %r8, %r5; and.b32 %r10, %r9, 16383; cvt.u64.u32 %d0, %r10;
        wgmma.fence.sync.aligned;
        or.b64 %d1, %d0, 0x4000004000000000;
        wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%sum0, %sum1}, %d1, %d1, 1, 1, 1, 0, 0;
        add.s64 %d2, %d0, 0x4000004000000006;
        wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%sum0, %sum1}, %d2, %d2, 1, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned;
        add.s32 %r11, %stage, 1; setp.gt.s32 %p, %r11, 2; selp.b32 %stage, 0, %r11, %p;
        sub.s32 %left, %left, 1; setp.gt.s32 %p, %left, 0; @%p bra NEXT;
        wgmma.wait_group.sync.aligned 0;
        ret;
    }";

#[test]
fn a_pipeline_is_proved_with_just_enough_shared_memory() {
    let plan = instrument(PIPELINE, &Options::default()).unwrap().plan;
    let kernel = &plan.kernels[0];
    assert_eq!((kernel.counts.provable, kernel.counts.unchecked), (2, 0));
    let passes = |dynamic_shared| {
        let launch = Launch {
            grid: [1; 3],
            block: [256, 1, 1],
            dynamic_shared,
            params: &100_u32.to_le_bytes(),
            meets_unknown: false,
        };
        let proof = kernel.proof.as_ref().unwrap();
        proof.best(&launch, &mut |_| Resolved::Unknown).is_some()
    };
    assert!(passes(3 << 14));
    assert!(!passes((3 << 14) - 1));
}

#[test]
fn no_check_stands_between_a_fence_and_its_products() {
    let text = instrument(PIPELINE, &Options::default()).unwrap().ptx;
    let (before, rest) = text.split_once("wgmma.fence").unwrap();
    let (products, _) = rest.split_once("wgmma.commit_group").unwrap();
    assert!(
        before
            .rsplit("NEXT:")
            .next()
            .unwrap()
            .contains("bra $gs_cold")
    );
    assert_eq!(
        (
            products.matches("mma_async").count(),
            products.matches("bra").count()
        ),
        (2, 0)
    );
}
