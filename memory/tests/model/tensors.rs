//! What a framework's tensors are promised.

use gpusafe_memory::heap::{Borrower, Notice, Plan};
use gpusafe_memory::objects;
use gpusafe_plan::Resolved;
use gpusafe_stacks::StackId;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::framework::Framework;
use crate::gpu::{LEGACY, Use, Work, stream};
use crate::page_tables::MIB;
use crate::{GPU, GUARDS, Rig, TAGS};

/// A process whose first tensors, which have guard pages, are behind it.
fn warmed(expands: bool) -> (Rig, Framework) {
    let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(expands, false));
    for _ in 0..100 {
        let tensor = torch.allocate(&mut rig, 1000);
        torch.free(&mut rig, tensor);
    }
    (rig, torch)
}

#[test]
fn the_first_tensors_end_at_a_guard_page_and_are_unmapped_when_the_gpu_has_passed_their_free() {
    for expands in [false, true] {
        let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(expands, false));
        let tensors =
            [512, 4096, 1536, 3 * MIB + 512].map(|size| (torch.allocate(&mut rig, size), size));
        for (base, size) in tensors {
            assert!(rig.pages.state().translate(base + size).is_none());
            rig.touch(0, base, size);
            torch.free(&mut rig, base);
            assert!(rig.pages.state().translate(base).is_some());
        }
        rig.synchronize();
        assert!(
            tensors
                .iter()
                .all(|&(base, _)| rig.pages.state().translate(base).is_none())
        );
    }
}

#[test]
fn a_tensor_of_another_stream_stays_mapped_only_if_the_next_ones_first_use_waits_for_that() {
    let orders = [
        "none",
        "idle",
        "third",
        "before the free",
        "before the use",
        "legacy",
    ];
    for order in orders {
        let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
        rig.gpu.state().is_blocking = order == "legacy";
        rig.gpu.state().is_prompt = true;
        let [other, base] = [(); 2].map(|()| torch.allocate(&mut rig, 4096));
        let is_mapped = |rig: &Rig| rig.pages.state().translate(base).is_some();
        rig.touch(LEGACY, base, 4096);
        (order == "before the free").then(|| rig.order(LEGACY, 0));
        torch.free(&mut rig, base);
        let (next, user) = (
            torch.allocate(&mut rig, 4096),
            usize::from(order == "third"),
        );
        (!["idle", "legacy"].contains(&order)).then(|| rig.touch(user, other, 4096));
        (order == "before the use").then(|| rig.order(LEGACY, 0));
        rig.heap.poll();
        rig.touch(user, next, 4096);
        assert!(!rig.heap.has_reuses());
        assert_eq!(is_mapped(&rig), order != "idle");
        while rig.step(user) {}
        rig.heap.poll();
        assert_eq!(is_mapped(&rig), !orders[..3].contains(&order));
        is_mapped(&rig).then(|| rig.synchronize());
    }
}

#[test]
fn a_lookup_that_may_be_the_next_tensors_first_use_warns_and_stops_nothing() {
    for order in ["none", "before the lookup", "used", "elsewhere"] {
        let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
        let base = torch.allocate(&mut rig, 4096);
        rig.touch(1, base, 4096);
        torch.free(&mut rig, base);
        let next = torch.allocate(&mut rig, 4096);
        (order == "before the lookup").then(|| rig.order(1, 0));
        (order == "used").then(|| rig.touch(0, next, 4096));
        let lookups = Work::Lookups {
            present: vec![next],
            absent: Vec::new(),
        };
        rig.launch_with_lookups(usize::from(order == "elsewhere"), lookups);
        let is_told = |notice: &Notice| matches!(notice, Notice::Shortfall(text) if text.contains("record_stream"));
        assert_eq!(rig.heap.take_notices().iter().any(is_told), order == "none");
        (order != "used").then(|| rig.synchronize());
    }
}

#[test]
fn a_lookup_finds_a_freed_tensor_dead_however_far_behind_the_gpu_is() {
    let fresh = (Rig::new(TAGS), Framework::new(false, false));
    for (mut rig, mut torch) in [fresh, warmed(false), warmed(true)] {
        for is_reused in [false, true, false] {
            let stale = torch.allocate(&mut rig, 5000);
            rig.touch(0, stale, 5000);
            torch.free(&mut rig, stale);
            if is_reused {
                let next = torch.allocate(&mut rig, 5000);
                rig.touch(0, next, 5000);
            }
            rig.launch_with_lookups(0, Work::Dangling(stale));
        }
        rig.synchronize();
    }
}

#[test]
fn a_checked_kernel_in_another_stream_keeps_a_freed_tensor_only_in_the_hosts_tables() {
    for is_checked in [false, true] {
        let fresh = (Rig::new(TAGS), Framework::new(false, false));
        for (mut rig, mut torch) in [fresh, warmed(false), warmed(true)] {
            for _ in 0..2 {
                let stale = torch.allocate(&mut rig, 5000);
                let used = Use {
                    base: stale,
                    size: 5000,
                    stamp: 0,
                    reads: false,
                };
                match is_checked {
                    true => rig.launch(1, used),
                    false => rig.launch_unchecked(1, 0, &[], Work::Unchecked(used)),
                }
                torch.free(&mut rig, stale);
                let later = match is_checked {
                    true => Work::Lookups {
                        present: Vec::new(),
                        absent: vec![stale],
                    },
                    false => Work::Dangling(stale),
                };
                rig.launch_with_lookups(0, later);
                // The other stream still has its memory afterwards.
                while rig.step(0) {}
                rig.heap.poll();
                rig.synchronize();
            }
            assert!(rig.heap.take_notices().is_empty());
        }
    }
}

#[test]
fn a_lookup_finds_a_block_dead_that_a_stream_of_copies_has_yet_to_free() {
    for size in [100, 3 * MIB] {
        let mut rig = Rig::new(TAGS);
        let stale = rig.allocate(size, Some(1));
        let timeline = rig.timeline.clone();
        // Another thread is still in its copy.
        let _copying = timeline.queue(stream(1));
        rig.gpu.state().push(stream(1), Work::Write(stale, vec![1]));
        rig.free(stale, Some(1));
        rig.launch_with_lookups(0, Work::Dangling(stale));
        while rig.step(0) {}
        rig.heap.poll();
        assert!(rig.pages.state().translate(stale).is_some());
        assert!(rig.heap.take_notices().is_empty());
    }
}

#[test]
fn changing_shapes_soon_need_no_call_of_the_driver() {
    for expands in [false, true] {
        let (mut rig, mut torch) = warmed(expands);
        let (mut random, mut calls) = (StdRng::seed_from_u64(1), Vec::new());
        for step in 0..300 {
            let rows = if step < 20 {
                1000
            } else {
                random.random_range(1..1000)
            };
            let tensors = [30_000, 4, 9000, 30_000]
                .map(|width| (torch.allocate(&mut rig, rows * width), rows * width));
            for (base, size) in tensors {
                rig.touch(0, base, size);
                torch.free(&mut rig, base);
            }
            calls.push(rig.pages.state().calls);
        }
        assert_eq!(calls[150], calls[299]);
        rig.synchronize();
        assert!(rig.heap.take_notices().is_empty());
    }
}

#[test]
fn a_stale_pointer_stays_dead_through_seven_reuses_while_the_gpu_is_behind() {
    let (mut rig, mut torch) = warmed(false);
    let mut stale = Vec::new();
    for _ in 0..100 {
        let tensor = torch.allocate(&mut rig, 70_000);
        rig.touch(0, tensor, 70_000);
        for &old in stale.iter().rev().take(7) {
            assert_eq!(rig.resolve(old), Resolved::dead(old));
            assert!(matches!(
                rig.resolve(old + 50_000),
                Resolved::Dead { base: 1.., .. }
            ));
        }
        torch.free(&mut rig, tensor);
        stale.push(tensor);
    }
}

#[test]
fn a_late_finding_gets_the_tensor_that_its_launch_had() {
    let (mut rig, mut torch) = warmed(false);
    let mut launches = Vec::new();
    for _ in 0..100 {
        let tensor = torch.allocate(&mut rig, 4000);
        let id = rig.objects.read().at(tensor).unwrap().id;
        launches.push((rig.timeline.positions().now(), tensor, id));
        rig.touch(0, tensor, 4000);
        torch.free(&mut rig, tensor);
    }
    for (position, base, id) in launches {
        assert_eq!(
            rig.objects
                .read()
                .given_at(position, base, 4000)
                .unwrap()
                .id,
            id
        );
    }
}

#[test]
fn only_tensors_that_a_graph_may_know_make_it_be_checked_again() {
    let (mut rig, mut torch) = warmed(false);
    let older = torch.allocate(&mut rig, 4000);
    rig.objects.write().show_to_graphs(false);
    let (newer, epoch) = (
        torch.allocate(&mut rig, 4000),
        rig.objects.read().bounds_epoch(),
    );
    torch.free(&mut rig, newer);
    assert_eq!(rig.objects.read().bounds_epoch(), epoch);
    torch.free(&mut rig, older);
    assert!(rig.objects.read().bounds_epoch() > epoch);
    for _ in 0..100 {
        let later = torch.allocate(&mut rig, 4000);
        assert_eq!(rig.resolve(older), Resolved::dead(older));
        torch.free(&mut rig, later);
    }
}

#[test]
fn a_graphs_tensors_keep_their_bounds_until_too_many_overlap_and_that_is_told_once() {
    let (mut rig, mut pool) = (Rig::new(TAGS), Framework::new(false, true));
    let mut capture = |rig: &mut Rig, size| {
        let base = pool.allocate(rig, size);
        pool.free(rig, base);
        base
    };
    let bases = Vec::from_iter((1..=32).map(|step| capture(&mut rig, step * 1000)));
    for (base, size) in bases.into_iter().zip((1000..).step_by(1000)) {
        assert_eq!(
            (capture(&mut rig, size), rig.resolve(base)),
            (base, Resolved::live(base, size))
        );
    }
    assert!(rig.heap.take_notices().is_empty());
    for size in (33..100).map(|step| step * 1000) {
        let base = capture(&mut rig, size);
        assert!(rig.objects.read().owner(base).unwrap().holds(base, size));
    }
    assert!(matches!(
        rig.heap.take_notices()[..],
        [Notice::Shortfall(_)]
    ));
    pool.empty(&mut rig);
    rig.finish();
}

#[test]
fn without_checks_every_tensor_has_guard_pages_and_a_loop_keeps_its_views() {
    let (mut rig, mut torch) = (Rig::new(GUARDS), Framework::default());
    let mut calls = Vec::new();
    for _ in 0..600 {
        let base = torch.allocate(&mut rig, 8192);
        assert!(rig.pages.state().translate(base + 8192).is_none());
        rig.touch(0, base, 8192);
        torch.free(&mut rig, base);
        calls.push(rig.pages.state().calls);
    }
    assert_eq!(calls[300], calls[599]);
    torch.empty(&mut rig);
    rig.finish();
}

/// One of CuPy's arrays, in a block of the heap's.
fn array(rig: &mut Rig, start: u64, size: u64, guarded: bool) -> u64 {
    let plan = Plan {
        bytes: size,
        wants_stream: false,
        guarded,
    };
    let borrower = Borrower {
        framework: objects::Framework::CuPy,
        size,
        stack: StackId::default(),
        permanent: false,
        stream: None,
    };
    rig.heap.lend(start, GPU.ordinal, plan, borrower).unwrap()
}

#[test]
fn arrays_in_a_small_block_have_tags_and_the_block_outlasts_queued_work() {
    let mut rig = Rig::new(TAGS);
    assert_eq!(rig.heap.take_for_framework(GPU, MIB + 1), None);
    let start = rig.heap.take_for_framework(GPU, 2048).unwrap();
    let [stale, neighbour] = [0, 1024].map(|offset| array(&mut rig, start + offset, 1024, false));
    assert!(!rig.is_allowed(stale + 1024));
    rig.heap.take_back_unless_graphed(stale, StackId::default());
    let later = array(&mut rig, start, 1024, false);
    assert!(matches!(rig.resolve(stale), Resolved::Dead { .. }));
    assert_eq!(rig.resolve(later), Resolved::live(later, 1024));
    rig.touch(0, later, 1024);
    for address in [later, neighbour] {
        rig.heap
            .take_back_unless_graphed(address, StackId::default());
    }
    rig.heap.return_from_framework(start, 2048);
    rig.heap.reclaim();
    assert_eq!(rig.physical_bytes(), 2 * MIB);
    rig.finish();
}

#[test]
fn an_array_that_a_graph_may_hold_lasts_until_its_bytes_go_to_another() {
    for guarded in [false, true] {
        let mut rig = Rig::new(TAGS);
        let start = rig.heap.take_for_framework(GPU, 4096).unwrap();
        let mut earlier = None;
        for _ in 0..20 {
            let held = array(&mut rig, start, 4096, guarded);
            assert_eq!(rig.resolve(held), Resolved::live(held, 4096));
            let earlier = earlier.replace(held).map(|address| rig.resolve(address));
            assert!(matches!(earlier, None | Some(Resolved::Dead { .. })));
            rig.objects.write().show_to_graphs(false);
            rig.heap.take_back_unless_graphed(held, StackId::default());
            rig.synchronize();
            rig.touch(0, held, 4096);
        }
        assert!(rig.heap.take_notices().is_empty());
        rig.heap.return_from_framework(start, 4096);
        rig.finish();
    }
}

#[test]
fn the_canary_of_an_array_that_a_graph_may_hold_is_read_before_its_block_goes_back() {
    let (mut rig, mut cupy) = (Rig::new(TAGS), Framework::new(false, false));
    let (base, held) = (rig.allocate(4096, None), cupy.allocate(&mut rig, 1000));
    rig.objects.write().show_to_graphs(false);
    rig.launch_unchecked(1, 1, &[base], Work::Write(held + 1000, vec![1]));
    while rig.step(1) {}
    rig.heap.take_back_unless_graphed(held, StackId::default());
    assert_eq!(rig.damages(), [held + 1000]);
}
