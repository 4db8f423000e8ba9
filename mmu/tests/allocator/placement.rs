//! Where objects go, and what is mapped around them.

use crate::model::{GIB, KIB, MIB, Model};
use crate::{GPU, OTHER_GPU, Rig, any_size};
use gpusafe_mmu::{Granularity, Guard, Placement, Policy, Request};
use gpusafe_uapi::address::{PAGE_BYTES, class_of, slot_bytes, table_index};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::HashSet;

fn slot_of(address: u64) -> u64 {
    address - address % slot_bytes(class_of(address).unwrap())
}

fn assert_guarded(rig: &Rig, object: &Placement) {
    let mapped = &object.mapped;
    assert!(mapped.start <= object.base && object.base + object.size <= mapped.end);
    assert!(mapped.clone().step_by(4096).all(|page| rig.is_mapped(page)));
    for guard in [mapped.start - PAGE_BYTES, mapped.end] {
        assert!(!rig.is_mapped(guard), "{object:x?}");
        assert_eq!(slot_of(guard), slot_of(object.base), "{object:x?}");
    }
}

fn assert_apart(rig: &Rig, objects: &[Placement]) {
    let state = rig.model.state();
    let mut physical: Vec<_> = objects
        .iter()
        .map(|object| {
            (
                state.translate(object.mapped.start).unwrap(),
                object.mapped.end - object.mapped.start,
            )
        })
        .collect();
    physical.sort_unstable();
    for pair in physical.windows(2) {
        let [((handle, offset), bytes), (next, _)] = pair else {
            unreachable!()
        };
        assert!((*handle, offset + bytes) <= *next, "objects share memory");
    }
    let own_bytes: u64 = physical.iter().map(|(_, bytes)| bytes).sum();
    assert_eq!(
        state.mapped_bytes().0,
        own_bytes,
        "a page of no object is writable"
    );
    let entries: HashSet<_> = objects
        .iter()
        .map(|object| table_index(object.base))
        .collect();
    assert_eq!(entries.len(), objects.len(), "objects share a table entry");
}

#[test]
fn random_use_keeps_objects_guarded_apart_and_fresh() {
    let mut rng = StdRng::seed_from_u64(2);
    let mut rig = Rig::new();
    let (mut live, mut slots) = (Vec::<Placement>::new(), HashSet::new());
    for step in 0..6000 {
        if live.len() > 50 && rng.random_ratio(if step < 3000 { 2 } else { 3 }, 5) {
            let object = live.swap_remove(rng.random_range(0..live.len()));
            assert_guarded(&rig, &object);
            rig.allocator.free(object.base).unwrap();
            assert!(!object.mapped.step_by(4096).any(|page| rig.is_mapped(page)));
            continue;
        }
        let request = Request {
            size: any_size(&mut rng, 22),
            alignment: [1, 16, 512, 512, 512, 8 * KIB, 2 * MIB][rng.random_range(0..7)],
            guard: if rng.random() {
                Guard::End
            } else {
                Guard::Start
            },
            exclusive: rng.random_ratio(1, 20),
        };
        let gpu = if rng.random() { GPU } else { OTHER_GPU };
        let object = rig.allocator.allocate(gpu, request).unwrap();
        assert_guarded(&rig, &object);
        assert!(object.base.is_multiple_of(request.alignment));
        assert_eq!(rig.model.state().device_of(object.base), gpu.ordinal);
        match request.guard {
            Guard::End => {
                assert!(object.mapped.end - object.base - object.size < request.alignment)
            }
            Guard::Start => assert_eq!(object.base, object.mapped.start),
        }
        assert!(slots.insert(slot_of(object.base)), "a slot was used twice");
        live.push(object);
        if step % 50 == 0 {
            assert_apart(&rig, &live);
        }
    }
    assert_eq!(rig.allocator.granularity(), Granularity::Page);
    rig.finish(live);
}

#[test]
fn a_wrapped_index_lands_in_the_unmapped_part_of_its_own_slot() {
    let mut rig = Rig::new();
    for (elements, element_bytes) in [(2 * GIB + 1, 1), (3 * GIB, 2), (4 * GIB, 4), (5 * GIB, 8)] {
        for object in rig.place_many(8, elements * element_bytes) {
            let lowest = object.base - 2 * GIB * element_bytes;
            assert_eq!(slot_of(lowest), slot_of(object.base));
            assert!(!rig.is_mapped(lowest));
        }
    }
}

#[test]
fn a_stray_index_rarely_finds_a_neighbour() {
    let mut rig = Rig::new();
    let objects = rig.place_many(2000, 4000);
    let hits = |distance| {
        objects
            .iter()
            .filter(|object| rig.is_mapped(object.base + distance))
            .count()
    };
    let total: usize = (1..=256).map(|pages| hits(pages * PAGE_BYTES)).sum();
    assert!(total < 256 * objects.len() / 16, "{total}");
    assert_eq!(hits(PAGE_BYTES) + hits(2 * PAGE_BYTES), 0);
}

#[test]
fn the_first_small_objects_have_no_neighbours() {
    let mut rig = Rig::new();
    let objects = [4000, 20_000, 64 * KIB, 300_000].map(|size| rig.place_many(128, size));
    let objects = objects.concat();
    let windows: HashSet<_> = objects
        .iter()
        .map(|object| object.base / (2 * MIB))
        .collect();
    assert_eq!(windows.len(), objects.len());
}

#[test]
fn a_class_that_runs_out_reuses_its_oldest_slot_but_no_live_one() {
    let mut rig = Rig::new();
    let kept = rig.place(20 * GIB);
    let slots: Vec<u64> = (0..62)
        .map(|_| {
            let base = rig.place(20 * GIB).base;
            rig.allocator.free(base).unwrap();
            slot_of(base)
        })
        .collect();
    assert_eq!(slots.iter().collect::<HashSet<_>>().len(), 31);
    assert_eq!(slots[..31], slots[31..]);
    assert!(!slots.contains(&slot_of(kept.base)));
}

#[test]
fn objects_of_a_taken_region_go_to_a_larger_class() {
    let model = Model::default();
    model.state().taken_classes = (1..=7).chain([11]).collect();
    let mut rig = Rig::on(model, Policy::default());
    assert_eq!(rig.allocator.owned_classes(), 0x3fff_f700);
    let objects = [rig.place_many(20, 100), rig.place_many(2, 2 * MIB)].concat();
    objects
        .iter()
        .for_each(|object| assert_guarded(&rig, object));
    rig.finish(objects);
}

#[test]
fn small_pages_are_used_only_at_the_edges() {
    let mut rig = Rig::new();
    for object in rig.place_many(20, 300_000) {
        let inner = object.mapped.start + 60 * KIB..object.mapped.end - 60 * KIB;
        assert!(
            inner
                .step_by(4096)
                .all(|page| rig.model.state().page_bytes(page) >= Some(64 * KIB))
        );
    }
    let large = rig.place(3_000_000);
    assert_eq!(rig.model.state().page_bytes(large.base), Some(2 * MIB));
}

#[test]
fn an_exclusive_object_shares_its_handle_with_no_other() {
    let mut rig = Rig::new();
    let alone = rig
        .allocator
        .allocate(
            GPU,
            Request {
                exclusive: true,
                ..Request::new(100)
            },
        )
        .unwrap();
    let others = rig.place_many(2, 100);
    let [alone_backing, first, second] =
        [&alone, &others[0], &others[1]].map(|object| rig.allocator.backing(object.base).unwrap());
    assert!(alone_backing.exclusive && !first.exclusive);
    assert!(alone_backing.piece != first.piece && first.piece == second.piece);
    let offset = others[1].base - second.start;
    assert_eq!(
        rig.model.state().translate(others[1].base),
        Some((second.piece.handle.0, offset))
    );
}

#[test]
fn peers_reach_present_and_future_windows() {
    let mut rig = Rig::new();
    let all_have = |rig: &Rig, devices: &[i32]| {
        rig.model
            .state()
            .windows
            .values()
            .all(|window| window.devices.iter().eq(devices))
    };
    let before = rig.place(100);
    rig.allocator.set_peer_access(0, 1, true).unwrap();
    rig.place(3 * MIB);
    assert!(all_have(&rig, &[0, 1]));
    assert_guarded(&rig, &before);
    rig.allocator.set_peer_access(0, 1, false).unwrap();
    rig.place(3 * MIB);
    assert!(all_have(&rig, &[0]));
}
