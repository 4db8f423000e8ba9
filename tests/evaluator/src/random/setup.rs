//! Draws launches for random kernels, with buffers that only just fit or only just do not.

use std::ops::Range;

use super::Tape;
use crate::memory::to_generic;
use crate::{Call, Gpu, OUT_OF_FUEL, Program, Result, Trace};
use gpusafe_ptx::ir::StateSpace;

/// How far from its pointer a trial run lets a kernel go.
const REACH: i64 = 1 << 18;
/// Bytes around each pointer that hold random data; the rest is zero.
const DATA: Range<i64> = -64..512;
/// Reaches every 32-bit index of four-byte elements, so that wrapping indexes can be legal.
const HUGE: Range<i64> = -(1 << 33)..1 << 34;
const TRIAL_SHARED_BYTES: u32 = 32 << 10;
const TRIAL_FUEL: u64 = 40_000;
/// Each bad access takes the cold path, which is slow to interpret.
const MAX_FLAGGED: usize = 150;

/// One of the buffers `a`, `b` and `c`.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// Its bytes, counted from the pointer that the kernel gets. They need not include that.
    pub extent: Range<i64>,
    /// It is freed before the launch.
    pub freed: bool,
    seed: u32,
}

impl Buffer {
    /// Its size.
    pub fn size(&self) -> u64 {
        self.extent.end.abs_diff(self.extent.start)
    }

    /// The offset of its random bytes, and those. They are small words, to serve as indexes.
    pub fn data(&self) -> (u64, Vec<u8>) {
        let mut tape = Tape::seeded(self.seed.into());
        let bytes = DATA.step_by(4).flat_map(|_| tape.below(40).to_le_bytes());
        let kept = DATA.zip(bytes).filter(|(at, _)| self.extent.contains(at));
        (
            DATA.start
                .max(self.extent.start)
                .abs_diff(self.extent.start),
            kept.map(|(_, byte)| byte).collect(),
        )
    }
}

/// A launch of a random kernel, with no addresses in it yet.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub dynamic_shared: u32,
    /// `n0` to `n3`.
    pub numbers: [i32; 4],
    /// `a`, `b` and `c`.
    pub buffers: [Buffer; 3],
}

impl Setup {
    /// Draws a launch of `kernel`, which was loaded into `gpu`. Gives none if it would run long.
    pub fn generate(
        tape: &mut Tape,
        gpu: &Gpu,
        program: &Program<'_>,
        kernel: &str,
    ) -> Result<Option<Self>> {
        let wild = tape.one_in(4);
        let mut number = || match wild && tape.one_in(2) {
            true => tape.pick(&[
                -1,
                -3,
                i32::MAX,
                i32::MAX - 2,
                i32::MIN,
                i32::MIN + 2,
                1 << 30,
                1 << 16,
                46_341,
            ]),
            false => tape.pick(&[1, 0, 2, 3, 4, 5, 7, 8, 9, 13, 32, 33, 50, 64]),
        };
        let mut setup = Self {
            numbers: std::array::from_fn(|_| number()),
            grid: [tape.pick(&[1, 1, 2, 3]), tape.pick(&[1, 1, 1, 2]), 1],
            block: [
                tape.pick(&[1, 2, 3, 4, 8, 9, 34]),
                tape.pick(&[1, 1, 1, 2]),
                1,
            ],
            dynamic_shared: TRIAL_SHARED_BYTES,
            buffers: std::array::from_fn(|_| Buffer {
                extent: -REACH..REACH,
                freed: false,
                seed: tape.below(1000),
            }),
        };
        let mut trial = gpu.clone();
        let (call, bases) = setup.place(&mut trial, kernel);
        let Some(Trace { accesses, .. }) = run_briefly(&mut trial, program, &call)? else {
            return Ok(None);
        };
        let touched = |origin: u64, reach: Range<i64>| {
            let offsets = accesses.iter().map(|access| {
                (
                    access.address.wrapping_sub(origin).cast_signed(),
                    access.length.cast_signed(),
                )
            });
            let near = offsets
                .filter(|(offset, _)| reach.contains(offset))
                .map(|(offset, length)| offset..offset + length);
            near.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
        };

        let victim = tape.below(8) as usize;
        for (index, (buffer, base)) in setup.buffers.iter_mut().zip(&bases[2..]).enumerate() {
            let Range { start, end } =
                touched(base.wrapping_add_signed(REACH), -REACH..REACH).unwrap_or(0..4);
            // A pointer that lies before its buffer is rare but legal.
            let start = if tape.one_in(4) && start <= 256 {
                start
            } else {
                start.min(0)
            };
            buffer.extent = if wild && tape.one_in(4) {
                HUGE
            } else {
                start - start.rem_euclid(16)..end.max(start + 1).max(-256)
            };
            let Range {
                start: low,
                end: high,
            } = &mut buffer.extent;
            match tape.below(8) {
                _ if index != victim => {}
                0..=3 => *high = (*high - tape.pick(&[1, 4, 16])).max(*low + 1),
                4 | 5 => *low = (start + tape.pick(&[4, 16])).min(*high - 1),
                6 => *high = *low + (*high - *low + 1) / 2,
                _ => buffer.freed = true,
            }
        }
        let dynamic = to_generic(StateSpace::Shared, program.dynamic_shared_start(kernel)?);
        let needed = touched(dynamic, 0..TRIAL_SHARED_BYTES.into()).map_or(0, |range| range.end);
        setup.dynamic_shared = u32::try_from(needed - i64::from(victim == 3)).unwrap_or(0);
        Ok(Some(setup))
    }

    /// Whether a launch ends soon. Zeroes from suppressed loads can make it differ from its trial.
    pub fn is_quick(gpu: &Gpu, program: &Program<'_>, call: &Call) -> Result<bool> {
        let trace = run_briefly(&mut gpu.clone(), program, call)?;
        Ok(trace.is_some_and(|trace| trace.flagged.len() <= MAX_FLAGGED))
    }

    /// The size of each object: `out`, the table of pointers, `a`, `b` and `c`.
    pub fn sizes(&self) -> [u64; 5] {
        let threads: u32 = self.grid.iter().chain(&self.block).product();
        let [a, b, c] = self.buffers.each_ref().map(Buffer::size);
        [4 * u64::from(threads), 32, a, b, c]
    }

    /// The launch, and the contents of the table, when the objects are at `bases`.
    pub fn call(&self, kernel: &str, bases: [u64; 5]) -> (Call, Vec<u8>) {
        let [a, b, c] = [0, 1, 2]
            .map(|index| bases[index + 2].wrapping_add_signed(-self.buffers[index].extent.start));
        let [n0, n1, n2, n3] = self.numbers.map(|number| number.cast_unsigned().into());
        let mut call = Call::new(kernel, 1, 1, &[bases[0], a, b, bases[1], c, n0, n1, n2]);
        call.args[4].extend(u64::to_le_bytes(n3));
        let table = [a, b, c, a + 16].map(u64::to_le_bytes).concat();
        (
            Call {
                grid: self.grid,
                block: self.block,
                dynamic_shared: self.dynamic_shared,
                ..call
            },
            table,
        )
    }

    /// Makes the objects in `gpu`. Gives the launch, and where the objects are.
    pub fn place(&self, gpu: &mut Gpu, kernel: &str) -> (Call, [u64; 5]) {
        let bases @ [_, table_base, a, b, c] = self.sizes().map(|size| gpu.alloc(size));
        let (call, table) = self.call(kernel, bases);
        gpu.write(table_base, &table);
        for (buffer, base) in self.buffers.iter().zip([a, b, c]) {
            let (offset, data) = buffer.data();
            gpu.write(base + offset, &data);
            if buffer.freed {
                gpu.free(base);
            }
        }
        (call, bases)
    }
}

/// What the oracle says of a launch, unless that runs long.
fn run_briefly(gpu: &mut Gpu, program: &Program<'_>, call: &Call) -> Result<Option<Trace>> {
    let brief = Call {
        fuel: TRIAL_FUEL,
        ..call.clone()
    };
    match program.run_oracle(gpu, &brief) {
        Err(error) if error.0.starts_with(OUT_OF_FUEL) => Ok(None),
        result => result.map(Some),
    }
}
