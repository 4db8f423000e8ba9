//! The optimiser against the addresses that the evaluator really forms.

mod limits;
mod loops;
mod products;
mod random;
mod shapes;

use std::ops::Range;

use gpusafe_evaluator::{Call, Gpu, Program, Result, Route, Subject};
use gpusafe_ptx::analysis::Analysis;
use gpusafe_ptx::range::{Ranges, Verdict};
use gpusafe_ptx::{Launch, Operation, Resolved, ir};

/// Bytes up to which a buffer is really allocated.
const SMALL_BUFFER: i64 = 1 << 16;
/// What threads load into `%x`, by their index.
const DATA: [u32; 8] = [3, 0, u32::MAX, 70, 1 << 31, 9, 255, i32::MAX as u32];

/// A kernel around `body`, which writes to `%out` with `st.global` or with the line `STORE %r`.
///
/// `%a`, `%b` and `%c` are its arguments, `%t` the thread in the block, `%i` in the grid, `%n` the
/// block's size, `%all` the grid's, and `%x` is loaded.
fn kernel(body: &str) -> String {
    let line = |line: &str| match line.trim().strip_prefix("STORE ") {
        Some(index) => format!("mad.wide.s32 %at, {index}, 4, %out; st.global.u32 [%at], 1;\n"),
        None => format!("{line}\n"),
    };
    let body: String = body.lines().map(line).collect();
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64
        .entry k(.param .u64 out, .param .u64 data, .param .u32 a, .param .u32 b, .param .u32 c) {{
            .reg .b32 %r<16>, %a, %b, %c, %t, %i, %n, %all, %x;
            .reg .b64 %d<4>, %out, %data, %at; .reg .b16 %h; .reg .pred %p<4>;
            ld.param.u64 %out, [out]; ld.param.u64 %data, [data];
            ld.param.u32 %a, [a]; ld.param.u32 %b, [b]; ld.param.u32 %c, [c];
            mov.u32 %t, %tid.x; mov.u32 %n, %ntid.x;
            mov.u32 %i, %ctaid.x; mad.lo.s32 %i, %i, %n, %t;
            mov.u32 %all, %nctaid.x; mul.lo.s32 %all, %all, %n;
            and.b32 %x, %t, 7; mad.wide.u32 %at, %x, 4, %data; ld.global.u32 %x, [%at];
            {body}
            END: ret;
        }}"
    )
}

/// Blocks, threads in each, and the three arguments.
type Sizes = (u32, u32, [i32; 3]);

fn call(gpu: &mut Gpu, out: u64, (blocks, threads, arguments): Sizes) -> Call {
    let [a, b, c] = arguments.map(|argument| argument.cast_unsigned().into());
    let data = gpu.alloc_words(&DATA);
    Call::new("k", blocks, threads, &[out, data, a, b, c])
}

/// The bytes that a launch writes, as distances from `out`, and whether all writes are aligned.
/// `None` if it writes nothing or does not end.
fn written(ptx: &str, sizes: Sizes) -> Option<(Range<i64>, bool)> {
    let mut gpu = Gpu::default();
    let out = gpu.alloc(4);
    let call = Call {
        fuel: 30_000,
        ..call(&mut gpu, out, sizes)
    };
    let trace = Program::load(&mut gpu, ptx)
        .unwrap()
        .run_oracle(&mut gpu, &call)
        .ok()?;
    let writes = || {
        trace
            .accesses
            .iter()
            .chain(&trace.flagged)
            .filter(|access| access.operation == Operation::Write)
    };
    let offset = |address: u64| address.wrapping_sub(out).cast_signed();
    let first = writes().map(|write| offset(write.address)).min()?;
    let end = writes()
        .map(|write| offset(write.address).saturating_add_unsigned(write.length))
        .max()?;
    Some((
        first..end,
        writes().all(|write| write.address % write.length == 0),
    ))
}

/// What the optimiser makes of a kernel.
struct Optimised {
    ranges: Ranges,
    /// The verdict on each write.
    writes: Vec<Verdict>,
}

impl Optimised {
    fn new(ptx: &str) -> Self {
        let module = ir::parse(ptx).unwrap();
        let analysis = Analysis::new(&module, module.function("k").unwrap()).unwrap();
        let ranges = Ranges::new(&analysis);
        let writes = analysis
            .accesses
            .iter()
            .filter(|(_, access)| access.operation == Operation::Write);
        Self {
            writes: writes.map(|(id, _)| ranges.of(id)).collect(),
            ranges,
        }
    }

    /// Whether no write is checked if the buffer has just these bytes, as distances from `out`.
    fn proves(&self, (blocks, threads, arguments): Sizes, bytes: Range<i64>) -> bool {
        const OUT: u64 = 1 << 46;
        const DATA_ADDRESS: u64 = 1 << 45;
        let pointers = [OUT, DATA_ADDRESS].map(u64::to_le_bytes).concat();
        let params = &[pointers, arguments.map(i32::to_le_bytes).concat()].concat();
        let launch = Launch {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            dynamic_shared: 0,
            params,
            meets_unknown: false,
        };
        let mut resolve = |pointer| match pointer {
            OUT => Resolved::live(
                OUT.wrapping_add_signed(bytes.start),
                bytes.end.abs_diff(bytes.start),
            ),
            base => Resolved::live(base, size_of_val(&DATA) as u64),
        };
        let best = self
            .ranges
            .proof
            .as_ref()
            .and_then(|proof| proof.best(&launch, &mut resolve));
        self.writes.iter().all(|&verdict| match verdict {
            Verdict::Unproved => false,
            Verdict::Safe => true,
            Verdict::Provable(tier) => Some(tier) <= best,
        })
    }
}

/// Buffers that each lack one edge of `bytes`, and reach far beyond the other.
fn too_short(bytes: &Range<i64>) -> [Range<i64>; 2] {
    const FAR: i64 = 1 << 44;
    [
        (bytes.start + 1).min(FAR)..FAR,
        -FAR..(bytes.end - 1).max(-FAR),
    ]
}

/// Holds a launch against the oracle with buffers that lack one edge of `bytes`, if they are small.
fn compare_short(subject: &Subject<'_>, sizes: Sizes, bytes: &Range<i64>) -> Result<()> {
    for short in [
        bytes.start + 4..bytes.end.max(4),
        bytes.start.min(0)..bytes.end - 4,
    ] {
        if short.contains(&0) && -SMALL_BUFFER < short.start && short.end < SMALL_BUFFER {
            let mut gpu = Gpu::default();
            let out = gpu
                .alloc(short.end.abs_diff(short.start))
                .wrapping_add_signed(-short.start);
            let call = call(&mut gpu, out, sizes);
            subject.compare_routes(&gpu, &call, &[Route::Prepared])?;
        }
    }
    Ok(())
}
