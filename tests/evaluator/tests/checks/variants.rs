//! Which entry a launch gets, of those that are compiled one at a time.

use gpusafe_evaluator::{Call, Gpu, Subject};
use gpusafe_plan::Neighbours;
use gpusafe_ptx::range::Tier;
use gpusafe_ptx::{Entries, Entry, Launch, Options, Resolved};

/// `out[thread] = table[first + out[thread]]`. Only the accesses to `out` can be proved.
const GATHER: &str = ".version 8.0\n.target sm_90\n.address_size 64
.entry k(.param .u64 out, .param .u64 table, .param .u32 first) {
    .reg .b64 %out, %table; .reg .b32 %thread, %first, %word;
    ld.param.u64 %out, [out]; ld.param.u64 %table, [table]; ld.param.u32 %first, [first];
    mov.u32 %thread, %tid.x; mad.wide.u32 %out, %thread, 4, %out;
    ld.global.u32 %word, [%out]; add.s32 %word, %word, %first;
    mad.wide.s32 %table, %word, 4, %table;
    ld.global.u32 %word, [%table]; st.global.u32 [%out], %word;
}";

#[test]
fn a_pointer_into_the_middle_of_an_object_keeps_the_proof_and_the_hosts_bounds() {
    let options = Options {
        halt: true,
        ..Options::default()
    };
    let subject = Subject::with_options(GATHER, options).unwrap();
    let mut gpu = Gpu::default();
    let [out, table] = [128, 400].map(|size| gpu.alloc(size));
    gpu.write_words(out, &Vec::from_iter(0..32));
    for is_alone in [true, false] {
        if !is_alone {
            gpu.alloc_at(table + (1 << 30), 400);
        }
        for (offset, first, is_bug) in
            [(0, 68, false), (0, 69, true), (8, 66, false), (8, 67, true)]
        {
            let call = Call::new("k", 1, 32, &[out, table + offset, first]);
            let expected = Entry::Variant {
                tier: Some(Tier::Certain),
                vouched: offset == 0 || is_alone,
            };
            assert_eq!(subject.compare_apart(&gpu, &call).unwrap(), Some(expected));
            let records = subject.compare(&gpu, &call).unwrap().records;
            assert_eq!(!records.is_empty(), is_bug, "{offset} {first}");
        }
    }
}

#[test]
fn a_kernel_that_cannot_leave_its_module_has_its_variants_there() {
    let options = Options {
        halt: true,
        entries: Entries::Lookups,
        tied: ["k".to_owned()].into(),
        ..Options::default()
    };
    let plan = gpusafe_ptx::plan(GATHER, &options).unwrap();
    let variants = plan.kernels[0].variants.iter();
    let names = Vec::from_iter(variants.map(|own| own.name.as_str()));
    assert_eq!(names, ["_Z001k", "_Z01k", "_Z0001k"]);
    let subject = Subject::with_options(GATHER, options).unwrap();
    let mut gpu = Gpu::default();
    let [out, table] = [128, 400].map(|size| gpu.alloc(size));
    gpu.write_words(out, &Vec::from_iter(0..32));
    for (first, is_bug) in [(68, false), (69, true)] {
        let outcome = subject.compare(&gpu, &Call::new("k", 1, 32, &[out, table, first]));
        assert_eq!(!outcome.unwrap().records.is_empty(), is_bug);
    }
}

#[test]
fn a_pointer_to_the_first_of_a_pools_chunks_is_held_to_it_only_if_it_is_surely_not_biased() {
    const CHUNK: u64 = 5 << 41;
    let is_held = |guard: &str, first: u32| {
        let ptx = format!(
            ".version 8.0\n.target sm_90\n.address_size 64
            .entry k(.param .u64 out, .param .u32 first) {{
                .reg .b64 %out, %at; .reg .b32 %thread, %index, %first, %word; .reg .pred %p, %q;
                ld.param.u64 %out, [out]; ld.param.u32 %first, [first];
                mov.u32 %thread, %tid.x; add.s32 %index, %thread, %first;
                {guard}
                mad.wide.s32 %at, %index, 4, %out; st.global.u32 [%at], %index;
            DONE: ret; }}"
        );
        let options = Options {
            halt: true,
            ..Options::default()
        };
        let plan = gpusafe_ptx::plan(&ptx, &options).unwrap().kernels.remove(0);
        let launch = Launch {
            grid: [1; 3],
            block: [257, 1, 1],
            dynamic_shared: 0,
            params: &[&CHUNK.to_le_bytes()[..], &first.to_le_bytes()].concat(),
            meets_unknown: false,
        };
        let chunk = Resolved::Live {
            base: CHUNK,
            size: 1024,
            neighbours: Neighbours::Pooled(gpusafe_plan::Gaps::both(0)),
        };
        let chosen = plan.prepare(&launch, &mut |_| chunk, &mut Vec::new());
        matches!(plan.variants[chosen.unwrap()].entry(), Entry::Variant { vouched, .. } if vouched)
    };
    let below = "setp.ge.s32 %p, %thread, 300; @%p bra DONE;";
    assert!(is_held("", 0) && is_held(below, 0));
    assert!(!is_held("", 256) && !is_held(below, 256));
    // The first thread may not come that far.
    for guard in [
        "setp.lt.s32 %p, %thread, 256; @%p bra DONE;",
        "ld.global.u32 %word, [64]; setp.gt.s32 %p, %word, 0; @%p bra DONE;",
        "ld.global.u32 %word, [64]; setp.gt.s32 %p, %word, 0; @%p ret;",
    ] {
        assert!(!is_held(guard, 0), "{guard}");
    }
    // Only the launch for the first chunk sets the boundary.
    let boundary = "setp.gt.s32 %p, %index, 0; @%p bra REST; st.global.u32 [%out], 0; REST:";
    assert!(is_held(boundary, 0) && !is_held(boundary, 256));
    // Accesses that show nothing for this launch do not stand in the way of a later one.
    let before = "setp.gt.s32 %p, %index, 0; @%p ld.global.u32 %word, [%out+-4];
        setp.gt.s32 %p, %first, 300; @%p ld.global.u32 %word, [%out];";
    assert!(is_held(before, 0) && !is_held(before, 256));
    // The same under a mask, as Triton writes it. The last store comes only after a guard on data.
    let data = "ld.global.u32 %word, [64]; setp.gt.s32 %q, %word, 0;";
    for (mask, is_sure) in [
        ("", true),
        ("setp.eq.s32 %p, %index, 0;", true),
        ("setp.lt.s32 %q, %thread, 9; and.pred %p, %p, %q;", true),
        ("setp.gt.s32 %q, %thread, 9; and.pred %p, %p, %q;", false),
        ("and.pred %p, %p, %q;", false),
        (
            "not.pred %p, %p; or.pred %p, %p, %p; not.pred %p, %p;",
            true,
        ),
        (
            "not.pred %p, %p; or.pred %p, %p, %q; not.pred %p, %p;",
            false,
        ),
        ("mov.pred %p, 0;", false),
    ] {
        let masked = format!(
            "{data} setp.lt.s32 %p, %index, 1; {mask} @%p st.global.u32 [%out], 0; {data} @%q ret;"
        );
        assert_eq!(
            [0, 256].map(|first| is_held(&masked, first)),
            [is_sure, false],
            "{mask}"
        );
    }
}

#[test]
fn a_wide_offset_is_held_to_the_gaps_of_a_window_unless_later_objects_can_be_meant() {
    const BLOCK: u64 = (5 << 41) + (1 << 20);
    let zones = |offset: &str, meets_unknown| {
        let ptx = format!(
            ".version 8.0\n.target sm_90\n.address_size 64
            .entry k(.param .u64 out, .param .u64 offsets, .param .u64 index) {{
                .reg .b64 %out, %at, %offset; .reg .b32 %wanted; .reg .pred %p;
                ld.param.u64 %out, [out]; cvta.to.global.u64 %out, %out;
                ld.param.u64 %at, [offsets];
                ld.global.u32 %wanted, [%at]; setp.eq.u32 %p, %wanted, 0; @%p ret;
                ld.{offset};
                shl.b64 %offset, %offset, 2; add.s64 %at, %out, %offset; st.global.u32 [%at], 0; }}"
        );
        let options = Options {
            entries: Entries::Lookups,
            tied: ["k".to_owned()].into(),
            ..Options::default()
        };
        let plan = gpusafe_ptx::plan(&ptx, &options).unwrap().kernels.remove(0);
        let launch = Launch {
            grid: [1; 3],
            block: [1; 3],
            dynamic_shared: 0,
            params: &[BLOCK, BLOCK, 1 << 20].map(u64::to_le_bytes).concat(),
            meets_unknown,
        };
        let gaps = Neighbours::Chunks(gpusafe_plan::Gaps::both(9000));
        let (block, mut extra) = (Resolved::live(BLOCK, 1024).among(gaps), Vec::new());
        plan.prepare(&launch, &mut |_| block, &mut extra).unwrap();
        let zone = [BLOCK - 9000, 19_024].map(u64::to_le_bytes).concat();
        let zones = extra.windows(16).filter(|bytes| *bytes == zone);
        (zones.count(), plan.loads_offsets)
    };
    let (loaded, passed) = ("global.u64 %offset, [%at]", "param.u64 %offset, [index]");
    let (without, loads_offsets) = zones(loaded, true);
    assert!(loads_offsets);
    assert_eq!(zones(loaded, false), (without + 1, true));
    assert!(!zones(passed, false).1);
}
