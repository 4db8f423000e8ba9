//! What objects cost in memory and in slow calls.

use crate::Rig;
use crate::model::{KIB, MIB};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

#[test]
fn small_objects_take_only_their_pages() {
    for size in [1, 4 * KIB, 5000, 64 * KIB, MIB] {
        let mut rig = Rig::new();
        rig.place_many(1024, size);
        assert_eq!(
            rig.model.state().physical_bytes(),
            1024 * size.next_multiple_of(4 * KIB),
            "{size}"
        );
    }
}

#[test]
fn mixed_sizes_fill_each_others_gaps() {
    let (mut rig, mut rng) = (Rig::new(), StdRng::seed_from_u64(3));
    for _ in 0..2000 {
        rig.place(rng.random_range(1..=MIB));
    }
    let statistics = rig.allocator.statistics();
    assert!(
        statistics.physical_bytes < statistics.requested_bytes / 100 * 103,
        "{statistics:?}"
    );
}

#[test]
fn allocating_and_freeing_neither_grows_nor_imports() {
    let mut rig = Rig::new();
    let kept = rig.place_many(100, KIB);
    let (pairs, own_windows) = (30_000, kept.len() as u64);
    for _ in 0..pairs {
        let base = rig.place(KIB).base;
        rig.allocator.free(base).unwrap();
        let statistics = rig.allocator.statistics();
        assert!(
            statistics.windows < own_windows + 32 && statistics.physical_bytes == 2 * MIB,
            "{statistics:?}"
        );
    }
    assert_eq!(rig.model.state().exports, 1);
    assert!(rig.model.state().windows_opened < pairs / 12);
    rig.finish(kept);
}

#[test]
fn one_hole_in_a_full_slab_does_not_cost_a_window_each_time() {
    let mut rig = Rig::new();
    rig.place_many(511, KIB);
    let before = rig.model.state().windows_opened;
    for _ in 0..1000 {
        let base = rig.place(KIB).base;
        rig.allocator.free(base).unwrap();
    }
    assert!(rig.model.state().windows_opened - before < 80);
}

#[test]
fn large_objects_need_no_import_and_are_given_back_at_once() {
    let mut rig = Rig::new();
    let base = rig.place(3_000_000).base;
    rig.allocator.free(base).unwrap();
    let state = rig.model.state();
    assert!(state.exports == 0 && state.holds_nothing());
}

#[test]
fn an_emptied_window_keeps_its_page_table_by_one_read_only_page() {
    let mut rig = Rig::new();
    let objects = rig.place_many(2, KIB);
    assert_eq!(rig.model.state().mapped_bytes(), (8 * KIB, 0));
    for object in objects {
        rig.allocator.free(object.base).unwrap();
        assert!(!rig.is_mapped(object.base));
    }
    assert_eq!(rig.model.state().mapped_bytes(), (0, 4 * KIB));
    rig.finish([]);
}

#[test]
fn few_empty_slabs_are_kept() {
    let mut rig = Rig::new();
    for object in rig.place_many(100, MIB) {
        rig.allocator.free(object.base).unwrap();
    }
    assert_eq!(rig.model.state().physical_bytes(), 8 * MIB);
}

#[test]
#[ignore = "slow without optimisation"]
fn a_full_table_refuses_and_a_million_pairs_leave_no_trace() {
    let mut rig = Rig::new();
    let place = || {
        rig.allocator
            .allocate(crate::GPU, gpusafe_mmu::Request::new(1))
            .ok()
    };
    let mut objects: Vec<_> = std::iter::from_fn(place).collect();
    assert_eq!(
        objects.len() as u64,
        gpusafe_uapi::address::SLOT_ENTRIES / 8 * 7
    );
    for object in objects.split_off(100_000) {
        rig.allocator.free(object.base).unwrap();
    }
    let before = rig.allocator.statistics();
    for _ in 0..1_000_000 {
        let base = rig.place(KIB).base;
        rig.allocator.free(base).unwrap();
    }
    let after = rig.allocator.statistics();
    assert!(
        after.physical_bytes <= before.physical_bytes && after.windows < before.windows + 200,
        "{before:?} {after:?}"
    );
    rig.finish(objects);
}
