//! Bad accesses that happen because they cannot fault.

use gpusafe_uapi::address::table_index;
use gpusafe_uapi::device::{Entry, Tables};

use super::*;
use gpusafe_evaluator::{Call, Route, Subject};

const SEEN: u32 = 77;

/// What makes a kernel ask for verdicts at once, as it ends, and without any call.
const KINDS: [&str; 3] = [
    "",
    "wgmma.fence.sync.aligned;",
    "setmaxnreg.dec.sync.aligned.u32 40;",
];

/// Runs `body` with its arguments in `%a` and `%i`. Gives `%r0`, after exactly one finding.
fn value(gpu: &Gpu, kind: &str, body: &str, [a, i]: [u64; 2], permissive: bool) -> u32 {
    let ptx = format!(
        ".version 8.0\n.target sm_90a\n.address_size 64
        .const .align 4 .b32 weights[4];
        .const .align 4 .b32 biases[4] = {{{SEEN}, 0, 0, 0}};
        .entry k(.param .u64 a, .param .u64 i, .param .u64 out) {{
            .shared .align 16 .b8 first[16];
            .shared .align 16 .b8 second[16];
            .reg .b64 %a, %i, %out, %rd<4>; .reg .b32 %r<4>;
            ld.param.u64 %a, [a]; ld.param.u64 %i, [i]; ld.param.u64 %out, [out];
            shl.b64 %i, %i, 1;
            {body}
            st.global.u32 [%out], %r0;
            ret;
            {kind}
        }}"
    );
    let options = Options {
        permissive,
        ..options()
    };
    let mut gpu = gpu.clone();
    let out = gpu.alloc(4);
    let subject = Subject::from_parts(&ptx, gpusafe_ptx::instrument(&ptx, &options).unwrap());
    // The kernel doubles it, which tells the offset from the pointer.
    let call = Call::new("k", 1, 1, &[a, i >> 1, out]);
    subject.run(&mut gpu, &call, Route::Prepared).unwrap();
    assert!(only_finding(&gpu).is_some(), "{kind} {body} {i:#x}");
    gpu.read_u32(out)
}

const LOAD: &str = "add.s64 %rd0, %a, %i; ld.global.u32 %r0, [%rd0];";

#[test]
fn an_access_to_another_live_object_happens() {
    let mut gpu = Gpu::default();
    gpu.set_strict(true);
    let own = gpu.alloc(40);
    for other in [gpu.alloc(40), gpu.alloc_foreign(40)] {
        gpu.write_words(other, &[SEEN]);
        let arguments = [own, other.wrapping_sub(own)];
        assert_eq!(value(&gpu, "", LOAD, arguments, false), 0);
        for kind in KINDS {
            assert_eq!(value(&gpu, kind, LOAD, arguments, true), SEEN);
        }
    }
}

#[test]
fn an_access_that_may_fault_is_still_left_out() {
    let mut gpu = Gpu::default();
    gpu.set_strict(true);
    let [own, other, freed] = [(); 3].map(|()| gpu.alloc_words(&[SEEN; 10]));
    gpu.free(freed);
    for kind in KINDS {
        for address in [own + 40, own + 4096, own - 4, own + 2, other + 2, freed, 0] {
            let arguments = [own, address.wrapping_sub(own)];
            assert_eq!(value(&gpu, kind, LOAD, arguments, true), 0);
        }
    }
}

#[test]
fn a_vector_that_starts_in_its_object_is_loaded() {
    let mut gpu = Gpu::default();
    let own = gpu.alloc_words(&[SEEN; 10]);
    let body = "add.s64 %rd0, %a, %i; ld.global.v4.u32 {%r1, %r0, %r2, %r3}, [%rd0];";
    for kind in KINDS {
        assert_eq!(value(&gpu, kind, body, [own, 32], false), 0);
        assert_eq!(value(&gpu, kind, body, [own, 32], true), SEEN);
        assert_eq!(value(&gpu, kind, body, [own, 48], true), 0);
    }
}

#[test]
fn a_freed_object_is_read_only_in_a_window_that_is_mapped_whole() {
    let mut gpu = Gpu::default();
    let window = gpu.alloc_words(&[SEEN; 256]);
    let slot = offset_of!(Tables, slots) as u64 + 16 * table_index(window).unwrap();
    // The evaluator maps no room for lists, so this one lies among unused entries.
    let list = 1 << 20;
    let entry = Entry {
        base: window,
        size: 1024,
    };
    let Entry { base, size } = entry.with_list(list);
    let words = [base, size].map(u64::to_le_bytes);
    gpu.write(Gpu::METADATA + slot, words.as_flattened());
    gpu.set_strict(true);
    let own = gpu.alloc(40);
    for is_whole in [0, 1] {
        gpu.write_words(Gpu::METADATA + list, &[0, 0, is_whole]);
        let arguments = [own, (window + 512).wrapping_sub(own)];
        assert_eq!(value(&gpu, "", LOAD, arguments, true), SEEN * is_whole);
    }
}

#[test]
fn shared_and_constant_arrays_reach_their_neighbours() {
    let gpu = Gpu::default();
    let shared =
        format!("st.shared.u32 [second], {SEEN}; mov.u64 %rd0, first; add.s64 %rd0, %rd0, %i;");
    for body in [
        format!("{shared} ld.shared.u32 %r0, [%rd0];"),
        format!("{shared} cvta.shared.u64 %rd0, %rd0; ld.u32 %r0, [%rd0];"),
        "ld.const.u32 %r1, [biases]; mov.u64 %rd0, weights; add.s64 %rd0, %rd0, %i;
        ld.const.u32 %r0, [%rd0];"
            .into(),
    ] {
        for kind in KINDS {
            assert_eq!(value(&gpu, kind, &body, [0, 16], false), 0);
            assert_eq!(value(&gpu, kind, &body, [0, 16], true), SEEN, "{body}");
            for far in [1 << 16, 1 << 24, 4096_u64.wrapping_neg()] {
                assert_eq!(value(&gpu, kind, &body, [0, far], true), 0);
            }
        }
    }
}

#[test]
fn a_local_array_reaches_its_neighbour_but_not_beyond_the_stack() {
    let gpu = Gpu::default();
    let body = format!(
        ".local .align 16 .b8 low[16]; .local .align 16 .b8 high[16];
        st.local.u32 [high], {SEEN}; mov.u64 %rd0, low; add.s64 %rd0, %rd0, %i;
        ld.local.u32 %r0, [%rd0];"
    );
    assert_eq!(value(&gpu, "", &body, [0, 16], false), 0);
    assert_eq!(value(&gpu, "", &body, [0, 16], true), SEEN);
    for far in [1 << 20, (1_u64 << 20).wrapping_neg()] {
        assert_eq!(value(&gpu, "", &body, [0, far], true), 0);
    }
}

#[test]
fn an_access_that_cannot_be_left_out_does_not_trap_if_it_can_happen() {
    let mut gpu = Gpu::default();
    gpu.set_strict(true);
    let (own, other) = (gpu.alloc(40), gpu.alloc_words(&[SEEN]));
    let body = "add.s64 %rd0, %a, %i; atom.global.cas.b32 %r0, [%rd0], 0, 1;";
    for kind in KINDS {
        let arguments = [own, other.wrapping_sub(own)];
        assert_eq!(value(&gpu, kind, body, arguments, true), SEEN);
    }
}
