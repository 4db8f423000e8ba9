//! Which entry a launch gets, of those that are compiled one at a time.

use gpusafe_evaluator::{Call, Gpu, Subject};
use gpusafe_ptx::range::Tier;
use gpusafe_ptx::{Entry, Options};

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
