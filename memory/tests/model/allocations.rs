//! What the program's own allocations are promised.

use gpusafe_memory::heap::{PoolUsage, When};
use gpusafe_memory::objects::Source;
use gpusafe_mmu::Error;
use gpusafe_plan::{Neighbours, Resolved};
use gpusafe_uapi::device::Tables;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::gpu::{Use, stream};
use crate::page_tables::{GIB, MIB};
use crate::{GUARDS, POOL, Rig, STREAMS, TAGS};

#[test]
fn small_blocks_take_what_cuda_would_and_all_have_exact_bounds() {
    const COUNT: u64 = 300_000;
    let mut rig = Rig::new(TAGS);
    let blocks = Vec::from_iter((0..COUNT).map(|_| rig.allocate(256, None)));
    assert!(rig.physical_bytes() <= COUNT * 512 + 4 * MIB);
    for &base in blocks.iter().step_by(997) {
        let resolved = rig.resolve(base + 256);
        assert_eq!(resolved.among(Neighbours::Any), Resolved::live(base, 256));
        // The first has guard pages, and so lies at random.
        let is_chunk = matches!(resolved.neighbours(), Neighbours::Chunks(_));
        assert_eq!(is_chunk, base != blocks[0]);
        assert!(
            rig.is_allowed(base + 255)
                && !rig.is_allowed(base + 256)
                && !rig.is_allowed(base + 512)
        );
    }
    assert!(rig.heap.take_notices().is_empty());
}

#[test]
fn scratch_is_reused_in_its_stream_at_once_and_in_another_after_an_event() {
    for (settings, giver) in [(TAGS, 0), (TAGS, 1), (GUARDS, 0)] {
        let mut rig = Rig::new(settings);
        for _ in 0..40 {
            let scratch = rig.allocate(GIB, Some(0));
            rig.order(0, giver);
            rig.touch(giver, scratch, GIB);
            rig.free(scratch, Some(giver));
            rig.order(giver, 0);
        }
        assert_eq!(rig.physical_bytes(), GIB);
        rig.synchronize();
        assert!(rig.physical_bytes() <= 32 * MIB);
        rig.finish();
    }
}

#[test]
fn blocks_of_an_odd_size_fill_the_gpu_and_then_wait_for_another_streams_frees() {
    let mut rig = Rig::new(TAGS);
    rig.pages.state().capacity = Some(GIB);
    let blocks = Vec::from_iter(std::iter::from_fn(|| {
        rig.try_allocate(5_000_000, Some(0)).ok()
    }));
    assert!(blocks.len() as u64 >= GIB / 5_000_000 - 1);
    for base in blocks {
        rig.touch(0, base, 5_000_000);
        rig.free(base, Some(0));
    }
    let whole = rig.allocate(GIB, Some(1));
    rig.touch(1, whole, GIB);
    assert!(!rig.step(1));
    rig.free(whole, Some(1));
    rig.finish();
}

#[test]
fn a_full_gpu_serves_blocks_of_any_size_from_frees_that_are_still_queued() {
    const TOTAL: u64 = 768 * MIB;
    for (sizes, taker) in [
        ([MIB, TOTAL / 2], 0),
        ([TOTAL, MIB], 0),
        ([MIB / 2, TOTAL / 2], 1),
    ] {
        let mut rig = Rig::new(TAGS);
        // The first small ones have pages of their own.
        let first = [(); 256].map(|()| rig.allocate(512, None));
        let capacity = rig.physical_bytes() + TOTAL;
        rig.pages.state().capacity = Some(capacity);
        for (round, size) in sizes.into_iter().chain(sizes).enumerate() {
            let number = taker * round % 2;
            let blocks =
                Vec::from_iter((0..TOTAL / size).map(|_| rig.allocate(size, Some(number))));
            for (stamp, &base) in (1..).zip(&blocks) {
                rig.write_and_read(number, base, size, stamp);
            }
            blocks
                .into_iter()
                .for_each(|base| rig.free(base, Some(number)));
        }
        first.into_iter().for_each(|base| rig.free(base, None));
        rig.finish();
    }
}

#[test]
fn queued_frees_that_lie_apart_make_one_block_again_and_again() {
    let mut rig = Rig::new(TAGS);
    rig.pages.state().capacity = Some(GIB);
    let use_once = |rig: &mut Rig, number, base, size, stamp| {
        rig.write_and_read(number, base, size, stamp);
        rig.free(base, Some(number));
    };
    for round in 0..40 {
        let sizes = [448 * MIB, 64 * MIB, 448 * MIB];
        let [first, between, last] = sizes.map(|size| rig.allocate(size, Some(0)));
        use_once(&mut rig, 0, first, 448 * MIB, 1);
        use_once(&mut rig, 0, last, 448 * MIB, 2);
        let whole = rig.allocate(800 * MIB, Some(round % 2));
        use_once(&mut rig, round % 2, whole, 800 * MIB, 3);
        use_once(&mut rig, 0, between, 64 * MIB, 4);
        if round % 4 == 3 {
            rig.synchronize();
        }
    }
    rig.finish();
}

#[test]
fn streams_share_a_full_gpu_in_any_order() {
    for seed in 0..12 {
        let (mut rig, mut random) = (Rig::new(TAGS), StdRng::seed_from_u64(seed));
        rig.pages.state().capacity = Some(512 * MIB);
        let mut live: Vec<(usize, Use)> = Vec::new();
        let mut served = 0;
        for stamp in 1..1500 {
            let number = random.random_range(0..STREAMS);
            match random.random_range(0..10) {
                0..4 => {
                    let (count, most) =
                        [(1, 300 * MIB), (1, 40 * MIB), (8, MIB)][random.random_range(0..3)];
                    for size in
                        Vec::from_iter((0..count).map(|_| random.random_range(most / 2..=most)))
                    {
                        let Ok(base) = rig.try_allocate(size, Some(number)) else {
                            continue;
                        };
                        let used = Use {
                            base,
                            size,
                            stamp: stamp << 32 | served,
                            reads: false,
                        };
                        rig.launch(number, used);
                        live.push((number, used));
                        served += 1;
                    }
                }
                4..8 => {
                    for (own, used) in live.split_off(random.random_range(0..=live.len())) {
                        rig.launch(
                            own,
                            Use {
                                reads: true,
                                ..used
                            },
                        );
                        rig.free(used.base, Some(own));
                    }
                }
                _ => (0..random.random_range(0..30)).for_each(|_| _ = rig.step(number)),
            }
        }
        assert!(served > 1500, "{served}");
        live.into_iter()
            .for_each(|(own, used)| rig.free(used.base, Some(own)));
        rig.finish();
    }
}

#[test]
fn a_request_that_cannot_fit_makes_nothing_wait() {
    let mut rig = Rig::new(TAGS);
    rig.pages.state().capacity = Some(GIB);
    for size in [1024, GIB / 2] {
        let base = rig.allocate(size, Some(0));
        rig.touch(0, base, size);
        rig.free(base, Some(0));
    }
    assert!(matches!(
        rig.try_allocate(2 * GIB, Some(1)),
        Err(Error::OutOfMemory)
    ));
    assert_eq!(rig.gpu.state().queued(stream(1)), 0);
    assert!(!rig.heap.holds_back(&Source::StreamOrdered(POOL), 2 * GIB));
    rig.finish();
}

#[test]
fn many_frees_of_blocks_with_guard_pages_are_worth_a_wait() {
    let mut rig = Rig::new(GUARDS);
    for _ in 0..65 {
        let base = rig.allocate(MIB, Some(0));
        rig.free(base, Some(0));
    }
    assert!(rig.heap.holds_back(&Source::Device, MIB));
    rig.finish();
}

#[test]
fn a_pool_serves_its_limit_to_the_byte() {
    let mut rig = Rig::new(TAGS);
    rig.heap.add_pool(
        POOL,
        PoolUsage {
            limit: 64 * MIB,
            ..PoolUsage::default()
        },
    );
    let blocks = [(); 64].map(|()| rig.allocate(MIB, Some(0)));
    assert!(matches!(
        rig.try_allocate(1, Some(0)),
        Err(Error::OverQuota)
    ));
    rig.free(blocks[0], Some(0));
    rig.allocate(MIB, Some(0));
}

#[test]
fn frees_behind_a_running_kernel_take_little_room_in_its_queue() {
    for settings in [TAGS, GUARDS] {
        let mut rig = Rig::new(settings);
        for _ in 0..3000 {
            let base = rig.allocate(1024, Some(0));
            rig.free(base, Some(0));
        }
        assert!(rig.gpu.state().queued(stream(0)) < 600);
        rig.finish();
    }
}

#[test]
fn a_free_that_cannot_wait_is_finished_when_the_streams_are_seen_to_be_done() {
    let mut rig = Rig::new(TAGS);
    rig.pages.state().capacity = Some(GIB);
    for _ in 0..5 {
        let base = rig.allocate(GIB, None);
        rig.touch(1, base, GIB);
        rig.end(base, |_| When::Settled);
        assert!(matches!(
            rig.try_allocate(GIB, None),
            Err(Error::OutOfMemory)
        ));
        assert!(rig.heap.holds_back(&Source::Device, GIB) && rig.step(1));
    }
    rig.finish();
}

#[test]
fn queued_kernels_find_the_nodes_of_a_graph_that_has_been_destroyed() {
    let mut rig = Rig::new(TAGS);
    let node = 0x7f00_0000_0000..0x7f00_0000_0400;
    let entries = |rig: &Rig| {
        // SAFETY: the tables are those of `rig`, and nothing writes them during this call.
        unsafe { rig.tables.cast::<Tables>().as_ref() }
            .header
            .foreign_count
    };
    rig.objects.write().add_node(node.clone(), None);
    drop(rig.timeline.queue(stream(0)));
    rig.objects.write().remove_node(&node);
    rig.heap.after_wait();
    assert_eq!(entries(&rig), 1);
    rig.synchronize();
    assert_eq!(entries(&rig), 0);
}
