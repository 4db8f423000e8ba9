//! Reads of memory that nothing has written.

use gpusafe_uapi::device::unwritten::PATTERN;
use gpusafe_uapi::device::{Metadata, hit_counter};

use super::*;
use gpusafe_evaluator::{Call, Route, Subject};

const WORDS: usize = 128;

/// What a record says, with its address as a distance from the buffer or the array.
type Read = (Cause, Space, u64, u64);

/// A kernel that runs `body`, with an unwritten buffer at `%a`, and then stores `%r0` at `%out`.
struct Bench {
    gpu: Gpu,
    ptx: String,
    buffer: u64,
    out: u64,
    halt: bool,
    route: Route,
}

impl Bench {
    /// One for each way of checking bounds.
    fn all(body: &str) -> impl Iterator<Item = Self> {
        let ptx = format!(
            ".version 8.0\n.target sm_90a\n.address_size 64
            .extern .func (.param .b64 block) malloc(.param .b64 bytes);
            .extern .shared .align 16 .b8 dynamic[];
            .func (.reg .b32 value) own() {{
                .shared .align 4 .b32 hidden; ld.shared.u32 value, [hidden]; ret;
            }}
            .entry k(.param .u64 a, .param .u64 out) {{
                .shared .align 8 .b8 tile[40];
                .reg .b64 %a, %out, %rd<4>; .reg .b32 %r<6>; .reg .b16 %h<4>; .reg .pred %p;
                ld.param.u64 %a, [a]; ld.param.u64 %out, [out]; mov.u32 %r0, 0;
                {body}
                st.global.u32 [%out], %r0;
                ret;
            }}"
        );
        let ways = [
            (true, Route::Prepared),
            (false, Route::Prepared),
            (false, Route::Named),
        ];
        ways.into_iter().map(move |(halt, route)| {
            let mut gpu = Gpu::default();
            gpu.alloc_heap(1 << 16, 1 << 15);
            Self {
                buffer: gpu.alloc_words(&[PATTERN; WORDS]),
                out: gpu.alloc(4),
                ptx: ptx.clone(),
                gpu,
                halt,
                route,
            }
        })
    }

    /// Launches it, and gives all that is in the log.
    fn run(&mut self, threads: u32) -> Vec<Record> {
        let options = Options {
            uninitialised: true,
            halt: self.halt,
            registers: [("k".to_owned(), 24)].into(),
            ..Options::default()
        };
        let subject = Subject::with_options(&self.ptx, options).unwrap();
        let kernel = &subject.instrumented.plan.kernels[0];
        assert!(!kernel.is_original && kernel.variants.iter().all(|own| !own.is_original));
        let call = Call {
            dynamic_shared: 64,
            quantum: 5,
            ..Call::new("k", 1, threads, &[self.buffer, self.out])
        };
        subject
            .run(&mut self.gpu, &call, self.route)
            .unwrap()
            .records
    }

    fn reads(&mut self, threads: u32) -> Vec<Read> {
        let records = self.run(threads);
        let describe = |record: &Record| {
            let (cause, space, base, _) = finding(record);
            let base = if space == Space::Global {
                self.buffer
            } else {
                base
            };
            (cause, space, record.address - base, record.length)
        };
        records.iter().map(describe).collect()
    }
}

/// Runs one thread of `body`, in which `P` is the pattern.
#[track_caller]
fn assert_reads(body: &str, expected: &[Read]) {
    for mut bench in Bench::all(&body.replace('P', &PATTERN.to_string())) {
        assert_eq!(bench.reads(1), expected, "{body} by {:?}", bench.route);
    }
}

const fn global(offset: u64, length: u64) -> Read {
    (Cause::Unwritten, Space::Global, offset, length)
}

const fn lone(offset: u64, length: u64) -> Read {
    (Cause::UnwrittenWord, Space::Global, offset, length)
}

#[test]
fn each_form_of_load_is_recorded() {
    for (body, read) in [
        ("ld.global.u32 %r0, [%a+4];", global(4, 4)),
        ("ld.volatile.u32 %r0, [%a+4];", global(4, 4)),
        ("ld.global.nc.s8 %r0, [%a+5];", global(5, 1)),
        (
            "ld.global.u16 %h0, [%a+6]; cvt.u32.u16 %r0, %h0;",
            global(6, 2),
        ),
        (
            "ld.global.v2.u8 {%h0, %h1}, [%a+2]; cvt.u32.u16 %r0, %h0;",
            global(2, 2),
        ),
        (
            "ld.global.v4.u16 {%h0, %h1, %h2, %h3}, [%a]; cvt.u32.u16 %r0, %h3;",
            global(4, 4),
        ),
        (
            "ld.global.u64 %a, [%a+8]; cvt.u32.u64 %r0, %a;",
            global(8, 8),
        ),
        (
            "st.global.u32 [%a], 1; ld.global.u64 %rd0, [%a]; cvt.u32.u64 %r0, %rd0;",
            lone(4, 4),
        ),
        (
            "ld.global.u32 %r0, [%a]; st.global.v2.u32 [%a], {1, 2};",
            global(0, 4),
        ),
        (
            "ld.global.u8 %r0, [%a]; st.global.u8 [%a+1], 0;",
            global(0, 1),
        ),
        ("atom.global.add.u32 %r0, [%a+8], 1;", global(8, 4)),
        ("red.global.add.f32 [%a+8], 0f3F800000;", global(8, 4)),
        ("atom.global.max.u64 %rd0, [%a+8], 1;", global(8, 8)),
        ("atom.global.exch.b32 %r0, [%a], 1;", global(0, 4)),
    ] {
        assert_reads(body, &[read]);
    }
}

#[test]
fn what_is_not_read_is_not_recorded() {
    for body in [
        "setp.eq.u64 %p, %a, 0; mov.u32 %r0, P; @%p ld.global.u32 %r0, [%a];",
        "st.global.u32 [%a], 1; ld.global.v2.u32 {%r0, %r1}, [%a];",
        "atom.global.exch.b32 %r1, [%a], 1;",
        "{ .local .b32 own; cvta.local.u64 %rd0, own; st.volatile.u64 [%a], %rd0; }
            ld.volatile.u64 %rd1, [%a]; st.u32 [%rd1], P; ld.u32 %r0, [%rd1];",
    ] {
        assert_reads(body, &[]);
    }
}

#[test]
fn the_pattern_is_no_finding_where_the_program_wrote_it() {
    for write in [
        "st.global.u32 [%a], P;",
        "st.volatile.v2.u32 [%a], {P, 0};",
        "mov.u64 %rd0, P; st.global.u64 [%a], %rd0;",
        "st.global.u8 [%a+1], 0x7f;",
        "st.global.u32 [%a], 0x7ff60000; st.global.u16 [%a], 0x7fb9;",
        "mov.b32 {%h0, %h1}, P; st.global.v2.u16 [%a], {%h0, %h1};",
        "st.global.u32 [%a], P-5; red.global.add.u32 [%a], 5;",
        "st.global.u32 [%a], P-5; mov.u32 %r1, 5; atom.global.add.u32 %r1, [%a], %r1;",
        "st.global.u64 [%a], P-5; red.global.add.u64 [%a], 5;",
        "st.global.u32 [%a], P-1; red.global.inc.u32 [%a], -1;",
        "st.global.u32 [%a], 0; red.global.dec.u32 [%a], P;",
        "st.global.u32 [%a], P+1; red.global.dec.u32 [%a], -1;",
        "st.global.u32 [%a], P-1; red.global.xor.b32 [%a], 1;",
        "st.global.u32 [%a], 0; red.global.max.u32 [%a], P;",
        "st.global.u32 [%a], 0; atom.global.cas.b32 %r1, [%a], 0, P;",
        "atom.global.exch.b32 %r1, [%a], P;",
    ] {
        // The mark covers its own 128 bytes only.
        let reads =
            "ld.global.u32 %r0, [%a]; ld.global.u8 %r1, [%a+1]; ld.global.u32 %r2, [%a+128];";
        let body =
            format!("{write} {reads} add.u32 %r1, %r1, %r2;  setp.eq.u32 %p, %r1, 0; @%p trap;");
        for mut bench in Bench::all(&body.replace('P', &PATTERN.to_string())) {
            assert_eq!(bench.reads(1), [global(128, 4)], "{write}");
            assert_eq!(bench.gpu.read_u32(bench.out), PATTERN, "{write}");
        }
    }
}

#[test]
fn a_byte_of_the_pattern_is_no_finding_in_a_written_word() {
    let body = "st.global.u8 [%a+3], 0; st.global.u8 [%a], 0xb9; ld.global.u8 %r0, [%a];
        ld.global.u32 %r1, [%a+8]; add.u32 %r0, %r0, %r1;";
    assert_reads(body, &[global(8, 4)]);
}

#[test]
fn a_site_records_once_until_the_host_sets_its_count_back() {
    for mut bench in Bench::all("ld.global.u32 %r0, [%a];") {
        let [record] = bench.run(40)[..] else {
            panic!("not one record");
        };
        let launch = match bench.route {
            Route::Prepared => Subject::LAUNCH_NUMBER,
            _ => Record::UNKNOWN_LAUNCH,
        };
        assert_eq!(record.launch, launch);
        assert_eq!(bench.gpu.read_u32(bench.out), PATTERN);
        assert_eq!(bench.run(40).len(), 1);
        let hits = Gpu::METADATA + offset_of!(Metadata, log.hits) as u64;
        let counter = 4 * hit_counter(record.module, record.site) as u64;
        bench.gpu.write_words(hits + counter, &[0]);
        assert_eq!(bench.run(40).len(), 2);
    }
}

#[test]
fn each_load_of_a_long_block_has_its_own_record() {
    let load = |index| {
        format!(
            "ld.global.u32 %r1, [%a+{}]; add.u32 %r0, %r0, %r1;",
            4 * index
        )
    };
    let expected = Vec::from_iter((0..40).map(|index| global(4 * index, 4)));
    assert_reads(&String::from_iter((0..40).map(load)), &expected);
}

#[test]
fn an_access_that_is_left_out_is_not_read_again() {
    let body = "st.global.u8 [%a+0x1000000], 0xb9; ld.global.u8 %r0, [%a+0x1000000];
        cp.async.ca.shared.global [tile], [%a+0x1000000], 4;";
    for mut bench in Bench::all(body).filter(|bench| !bench.halt) {
        let causes = bench.reads(1).into_iter().map(|read| read.0);
        assert_eq!(Vec::from_iter(causes), [Cause::Bounds; 3]);
    }
}

#[test]
fn shared_memory_starts_unwritten() {
    let shared = |offset| (Cause::Unwritten, Space::Shared, offset, 4);
    assert_reads("ld.shared.u32 %r0, [tile+36];", &[shared(36)]);
    assert_reads("ld.shared.u32 %r0, [dynamic+60];", &[shared(60)]);
    assert_reads(
        "cvta.shared.u64 %rd0, tile; ld.u32 %r0, [%rd0+8];",
        &[shared(8)],
    );
    assert_reads("st.shared.u32 [tile], P; ld.shared.u32 %r0, [tile];", &[]);
    for mut bench in Bench::all("call (%r0), own, ();") {
        let (_, space, _, size) = finding(&bench.run(1)[0]);
        assert_eq!((space, size), (Space::Shared, 4));
    }
}

#[test]
fn the_fill_does_not_overwrite_what_a_fast_thread_stores() {
    let body = "mov.u32 %r1, %tid.x; mov.u32 %r2, dynamic; mad.lo.u32 %r3, %r1, 4, %r2;
        st.shared.u32 [%r3], 7; bar.sync 0; ld.shared.u32 %r0, [%r2+8];";
    for mut bench in Bench::all(body) {
        assert_eq!(bench.reads(3), []);
        assert_eq!(bench.gpu.read_u32(bench.out), 7);
        assert_eq!(bench.reads(2), [(Cause::Unwritten, Space::Shared, 8, 4)]);
    }
}

#[test]
fn a_copy_is_recorded_at_its_source_only() {
    let copy = |rest| {
        format!(
            "mov.u32 %r1, 6; cp.async.ca.shared.global [dynamic], [%a], 16{rest};
            cp.async.wait_all; ld.shared.u32 %r0, [dynamic+8];"
        )
    };
    let written = "st.global.v2.u32 [%a], {0, 0};";
    assert_reads(&copy(""), &[global(0, 16)]);
    assert_reads(&format!("{written} {}", copy("")), &[global(8, 8)]);
    for shorter in [", %r1", ", 8", ", 0"] {
        assert_reads(&format!("{written} {}", copy(shorter)), &[]);
    }
}

#[test]
fn a_heap_block_starts_unwritten() {
    let body = "{ .param .b64 size; .param .b64 block; st.param.b64 [size], 21;
        call (block), malloc, (size); ld.param.b64 %rd0, [block]; }
        st.u32 [%rd0], 1; ld.u32 %r0, [%rd0]; ld.u8 %r1, [%rd0+20]; add.u32 %r0, %r0, %r1;";
    for mut bench in Bench::all(body) {
        assert_eq!(bench.reads(1), [(Cause::Unwritten, Space::Heap, 20, 1)]);
        assert_eq!(bench.gpu.records()[0].object_size, 21);
    }
}

#[test]
fn a_kernel_with_products_finds_the_same_without_a_call() {
    let body = "ld.global.u32 %r0, [%a+4]; bra END; wgmma.fence.sync.aligned; END:";
    for mut bench in Bench::all(body) {
        assert_eq!(bench.reads(1), [global(4, 4)]);
        let options = Options {
            uninitialised: true,
            ..options()
        };
        let checked = gpusafe_ptx::instrument(&bench.ptx, &options).unwrap().ptx;
        let module = gpusafe_ptx::ir::parse(&checked).unwrap();
        assert!(!module.function("k").unwrap().has("call"));
    }
}
