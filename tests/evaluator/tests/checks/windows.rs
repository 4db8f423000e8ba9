//! Pointers among the live and freed objects of a window, while the GPU is behind.

use gpusafe_evaluator::{Call, Gpu, Route, Subject};
use gpusafe_ptx::Options;

const WINDOW: u64 = (10 << 41) + (8 << 20);
const INDEXES: u64 = (9 << 41) + (8 << 20);
const BLOCK: u64 = 512;

/// How the code that stores gets its pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Argument,
    Passed,
    /// From behind the two indexes.
    Loaded,
}

/// Stores to `pointer[indexes[thread]]`, with 32 or 64 `bits` of the index.
fn kernel(bits: u32, way: Way) -> String {
    let product = if bits == 32 { "wide.s32" } else { "lo.s64" };
    let store = format!(
        "mul.{product} %offset, %index, 4; add.s64 %pointer, %pointer, %offset; st.u32 [%pointer], 1;"
    );
    let registers = format!(".reg .b64 %pointer, %at, %offset; .reg .b{bits} %index;");
    let rest = match way {
        Way::Argument => format!("ld.param.u64 %pointer, [pointer]; {store}"),
        Way::Loaded => format!("ld.param.u64 %at, [indexes]; ld.u64 %pointer, [%at+16]; {store}"),
        Way::Passed => format!(
            "ld.param.u64 %pointer, [pointer]; {{ .param .b64 to; .param .b{bits} at;
            st.param.b64 [to], %pointer; st.param.b{bits} [at], %index; call set, (to, at); }}"
        ),
    };
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64
        .func set(.param .b64 to, .param .b{bits} at) {{
            {registers} ld.param.u64 %pointer, [to]; ld.param.b{bits} %index, [at]; {store} ret;
        }}
        .entry k(.param .u64 pointer, .param .u64 indexes) {{
            {registers} .reg .b32 %thread;
            ld.param.u64 %at, [indexes]; mov.u32 %thread, %tid.x; mad.wide.u32 %at, %thread, 8, %at;
            ld.global.u{bits} %index, [%at]; {rest}
        }}"
    )
}

fn with_each_kernel(test: impl Fn(&Subject<'_>, u32, Way)) {
    for way in [Way::Argument, Way::Passed, Way::Loaded] {
        for bits in [32, 64] {
            let options = Options {
                halt: true,
                ..Options::default()
            };
            let ptx = kernel(bits, way);
            test(&Subject::with_options(&ptx, options).unwrap(), bits, way);
        }
    }
}

/// Whether stores through `pointer` to both `addresses` have a finding.
fn is_found(subject: &Subject<'_>, gpu: &Gpu, pointer: u64, addresses: [u64; 2]) -> bool {
    let mut gpu = gpu.clone();
    let [first, last] = addresses.map(|at| at.wrapping_sub(pointer).cast_signed() / 4);
    let words = [first, last, pointer.cast_signed()];
    gpu.write(INDEXES, &words.map(i64::to_le_bytes).concat());
    let call = Call::new("k", 1, 2, &[pointer, INDEXES]);
    let outcome = subject.run(&mut gpu, &call, Route::Prepared).unwrap();
    !outcome.records.is_empty()
}

/// Makes objects of so many bytes at so many blocks into the window, and frees all but the `live` last.
fn history(objects: &[(u64, u64)], live: usize) -> Gpu {
    let mut gpu = Gpu::default();
    gpu.alloc_at(INDEXES, 24);
    gpu.open_window(WINDOW);
    for (index, &(block, size)) in objects.iter().enumerate() {
        let base = gpu.alloc_at(WINDOW + block * BLOCK, size);
        if index + live < objects.len() {
            gpu.free(base);
        }
    }
    gpu
}

#[test]
fn a_biased_pointer_reaches_its_object_from_anywhere() {
    let histories: [(&[(u64, u64)], usize); 4] = [
        (&[(1, 1024), (5, 1024), (3, 1024)], 1),
        (&[(1, 3072), (1, 512), (6, 100), (3, 1000)], 1),
        (&[(1, 4000), (1, 512), (6, 508), (3, 1024)], 3),
        (&[(2, 4), (1, 2000), (5, 4), (3, 4)], 2),
    ];
    let offsets = [0, 4, 16, 28, 32, 252, 256, 260, 272, 288, 508];
    with_each_kernel(|subject, bits, way| {
        for (objects, live) in histories {
            let (gpu, (block, size)) = (history(objects, live), objects[objects.len() - 1]);
            let base = WINDOW + block * BLOCK;
            let places = (0..9).flat_map(|block| offsets.map(|offset| block * BLOCK + offset));
            let is_alarm =
                |&at: &u64| is_found(subject, &gpu, WINDOW + at, [base, base + size - 4]);
            let alarms = Vec::from_iter(places.filter(is_alarm));
            assert!(alarms.is_empty(), "{bits} {way:?} {objects:?}: {alarms:?}");
        }
    });
}

#[test]
fn a_stray_or_stale_argument_is_found_though_the_list_covers_its_address() {
    let gpu = history(&[(1, 8000), (1, 2048), (14, 512), (8, 1000)], 2);
    let [freed, live] = [1, 8].map(|block| WINDOW + block * BLOCK);
    with_each_kernel(|subject, bits, way| {
        let cases = [(freed, 0), (freed + 600, 8), (live, 1000)];
        let far = [(freed, 2000), (live, 2500)];
        let cases = match way {
            Way::Argument => [&cases[..], &far].concat(),
            Way::Passed if bits == 32 => cases.to_vec(),
            _ => Vec::new(),
        };
        for (pointer, offset) in cases {
            let found = is_found(subject, &gpu, pointer, [pointer + offset; 2]);
            assert!(found, "{bits} {way:?} {pointer:#x} {offset}");
        }
    });
}
