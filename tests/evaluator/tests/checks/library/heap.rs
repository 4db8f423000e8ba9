//! The device heap.

use gpusafe_uapi::heap::Heap;

use super::verdict::looked_up;
use super::*;
use gpusafe_evaluator::{Call, Program};

const LIMIT: u64 = 64 << 10;
/// Stands in for CUDA's own heap: gives this, and frees nothing.
const NATIVE: u64 = 0x7f00_0000_0000;

/// A heap, and a kernel in which each thread frees one pointer and then allocates one block.
struct Bench {
    gpu: Gpu,
    ptx: String,
    slots: u64,
}

impl Bench {
    const NO_BLOCK: u64 = u64::MAX;

    fn new() -> Self {
        let ptx = module(|library, out| {
            out.push_str("mov.u32 %r0, %tid.x; mad.wide.u32 %a0, %r0, 16, %a0;");
            out.push_str("ld.global.v2.u64 {%rd0, %rd1}, [%a0];");
            library.heap_call(out, None, "%rd0", 0);
            library.heap_call(out, Some("%rd0"), "%rd1", 0);
            out.push_str("st.global.u64 [%a0], %rd0;");
        });
        let malloc = format!(
            ".func (.param .b64 block) malloc(.param .b64 bytes) {{ st.param.b64 [block], {NATIVE}; ret; }}"
        );
        let ptx = ptx
            .replace(
                ".extern .func (.param .b64 block) malloc(.param .b64 bytes);",
                &malloc,
            )
            .replace(
                ".extern .func free(.param .b64 block);",
                ".func free(.param .b64 block) { ret; }",
            );
        let mut gpu = Gpu::default();
        gpu.alloc_heap(LIMIT / 4 * 7, LIMIT);
        let slots = gpu.alloc(16 << 10);
        Self { gpu, ptx, slots }
    }

    /// Runs a thread for each pair of a pointer to free and a size, finely interleaved.
    fn exchange(&mut self, work: &[(u64, u64)]) -> Vec<u64> {
        let bytes: Vec<_> = work
            .iter()
            .flat_map(|&(old, size)| [old, size])
            .flat_map(u64::to_le_bytes)
            .collect();
        self.gpu.write(self.slots, &bytes);
        let program = Program::load(&mut self.gpu, &self.ptx).unwrap();
        point_at_heap(&mut self.gpu);
        let threads = u32::try_from(work.len()).unwrap();
        let call = Call {
            quantum: 3,
            ..Call::new("k", 1, threads, &[self.slots, 0, 0, 0])
        };
        program.run(&mut self.gpu, &call).unwrap();
        (0..u64::from(threads))
            .map(|thread| self.gpu.read_u64(self.slots + 16 * thread))
            .collect()
    }

    fn malloc(&mut self, size: u64) -> u64 {
        self.exchange(&[(0, size)])[0]
    }

    fn free(&mut self, pointers: &[u64]) {
        self.exchange(
            &pointers
                .iter()
                .map(|&old| (old, Self::NO_BLOCK))
                .collect::<Vec<_>>(),
        );
    }

    /// What freeing `pointer` would report.
    fn bad_free(&self, pointer: u64) -> Option<Cause> {
        let mut copy = Self {
            gpu: self.gpu.clone(),
            ptx: self.ptx.clone(),
            slots: self.slots,
        };
        copy.free(&[pointer]);
        only_finding(&copy.gpu).map(|(cause, ..)| cause)
    }

    fn charged(&self) -> [u64; 2] {
        [offset_of!(Heap, asked), offset_of!(Heap, granted)]
            .map(|at| self.gpu.read_u64(self.gpu.heap + at as u64))
    }
}

#[test]
fn blocks_have_exact_bounds_from_any_interior_pointer() {
    let mut bench = Bench::new();
    for size in [4, 16, 102, 9000, 48] {
        let base = bench.malloc(size);
        assert_eq!(base % 16, 0);
        let last = base + size / 4 * 4 - 4;
        for pointer in [base, base + size - 1] {
            assert_eq!(looked_up(&bench.gpu, pointer, base), None);
            assert_eq!(looked_up(&bench.gpu, pointer, last), None);
            for bad in [base - 4, base - 32, last + 4] {
                assert_eq!(
                    looked_up(&bench.gpu, pointer, bad),
                    Some((Cause::Bounds, Space::Heap, base, size))
                );
            }
        }
        assert_eq!(looked_up(&bench.gpu, base - 4, base), None);
        assert_eq!(looked_up(&bench.gpu, base + size, last), None);
    }
}

#[test]
fn a_freed_block_stays_dead_while_others_come_and_go() {
    let mut bench = Bench::new();
    let base = bench.malloc(64);
    let mut others = vec![base];
    others.resize(100, 0);
    for _ in 0..5 {
        others = bench.exchange(&others.iter().map(|&old| (old, 64)).collect::<Vec<_>>());
        assert_eq!(
            looked_up(&bench.gpu, base + 8, base + 8),
            Some((Cause::UseAfterFree, Space::Heap, base, 64))
        );
    }
    assert_eq!(bench.bad_free(base), Some(Cause::DoubleFree));
}

#[test]
fn an_old_block_is_not_reused_just_because_the_cursor_is_near() {
    let mut bench = Bench::new();
    let old = bench.malloc(4000);
    for _ in 0..5 {
        let block = bench.malloc(20_000);
        bench.free(&[block]);
    }
    bench.free(&[old]);
    for _ in 0..3 {
        let block = bench.malloc(20_000);
        bench.free(&[block]);
        assert_eq!(
            looked_up(&bench.gpu, old, old),
            Some((Cause::UseAfterFree, Space::Heap, old, 4000))
        );
    }
}

#[test]
fn the_host_can_leave_new_blocks_to_cuda_and_old_ones_are_still_freed() {
    let mut bench = Bench::new();
    let old = bench.malloc(64);
    let flag = offset_of!(gpusafe_uapi::device::Metadata, log.native_malloc) as u64;
    bench.gpu.write_words(Gpu::METADATA + flag, &[1]);
    assert_eq!(bench.exchange(&[(old, 64)]), [NATIVE]);
    assert_eq!(bench.bad_free(old), Some(Cause::DoubleFree));
}

#[test]
fn bad_frees_are_told_apart() {
    let mut bench = Bench::new();
    let (base, host, untracked) = (
        bench.malloc(64),
        bench.gpu.alloc(64),
        bench.gpu.alloc_untracked(64),
    );
    for legal in [0, base, untracked, bench.malloc(0)] {
        assert_eq!(bench.bad_free(legal), None);
    }
    for invalid in [base + 16, base - 16, base + 4096, host, 8] {
        assert_eq!(
            bench.bad_free(invalid),
            Some(Cause::InvalidFree),
            "{invalid:#x}"
        );
    }
    bench.gpu.write(base - 16, &[65]);
    assert_eq!(bench.bad_free(base), Some(Cause::CorruptHeader));
}

#[test]
fn of_threads_that_free_one_block_all_but_one_are_reported() {
    let mut bench = Bench::new();
    let base = bench.malloc(64);
    bench.free(&[base; 8]);
    assert_eq!(
        bench
            .gpu
            .read_u32(bench.gpu.symbol("__gpusafe_hits_7").unwrap()),
        7
    );
    assert_eq!(bench.charged(), [0, 0]);
}

#[test]
fn the_limit_is_honoured_in_phases_of_any_size() {
    let mut bench = Bench::new();
    for size in [1024, LIMIT, 256, 5000, LIMIT / 2] {
        let fit = usize::try_from(LIMIT / size).unwrap();
        let blocks = bench.exchange(&vec![(0, size); fit + 5]);
        assert_eq!(
            blocks.iter().filter(|&&block| block != 0).count(),
            fit,
            "{size}"
        );
        bench.free(&blocks);
        assert_eq!(bench.charged(), [0, 0]);
    }
    assert_eq!(bench.malloc(LIMIT + 1), 0);
    assert_ne!(bench.malloc(LIMIT), NATIVE);
}

#[test]
fn a_fragmented_ring_falls_back_on_cuda() {
    let mut bench = Bench::new();
    for _ in 0..6 {
        bench.malloc(16);
        let filler = bench.malloc(18_000);
        bench.free(&[filler]);
    }
    assert_eq!(bench.malloc(LIMIT / 2), NATIVE);
    assert_eq!(bench.charged(), [6 * 48; 2]);
}

#[test]
fn racing_threads_never_share_a_byte() {
    let mut bench = Bench::new();
    let mut live = vec![(0, 0); 48];
    let mut random = 1_u64;
    let mut draw = |below: u64| {
        random = random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (random >> 33) % below
    };
    for _ in 0..24 {
        let renewed: Vec<_> = (0..live.len()).filter(|_| draw(3) != 0).collect();
        let work: Vec<_> = renewed
            .iter()
            .map(|&slot| {
                (live[slot].0, {
                    let most = 16 << draw(9);
                    draw(most)
                })
            })
            .collect();
        for ((slot, block), (_, size)) in renewed.into_iter().zip(bench.exchange(&work)).zip(work) {
            assert!(block != 0 && block != NATIVE);
            live[slot] = (block, size);
        }
        let mut sorted: Vec<_> = live.iter().filter(|(block, _)| *block != 0).collect();
        sorted.sort();
        assert!(sorted.is_sorted_by(|(a, size), (b, _)| a + size + 16 <= *b));
    }
    for &(block, size) in live.iter().filter(|(_, size)| *size >= 4) {
        assert_eq!(
            looked_up(&bench.gpu, block + size - 1, block - 4),
            Some((Cause::Bounds, Space::Heap, block, size))
        );
    }
    bench.free(&live.iter().map(|(block, _)| *block).collect::<Vec<_>>());
    assert_eq!((bench.charged(), bench.gpu.records().len()), ([0, 0], 0));
}

#[test]
fn a_one_based_pointer_may_point_into_the_block_before() {
    let mut bench = Bench::new();
    let [before, array, after] = [48, 96, 48].map(|size| bench.malloc(size));
    let overflow = Some((Cause::Bounds, Space::Heap, before, 48));
    assert_eq!(looked_up(&bench.gpu, array - 24, array), None);
    assert_eq!(looked_up(&bench.gpu, array - 24, before), None);
    assert_eq!(looked_up(&bench.gpu, array - 24, after), overflow);
    assert_eq!(looked_up(&bench.gpu, before, array), overflow);
    bench.free(&[before]);
    assert_eq!(looked_up(&bench.gpu, array - 24, array), None);
}
