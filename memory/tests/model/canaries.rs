//! Canaries in blocks that are reused while the GPU is behind.

use std::ops::Range;

use crate::framework::Framework;
use crate::gpu::{CONTEXT, Work, stream};
use crate::page_tables::MIB;

use crate::{GUARDS, Rig, STREAMS, TAGS};
use gpusafe_memory::objects::State;

/// Makes and frees four objects in turn, and then waits. `launch` gets the round, the object's bytes and the
/// one to write, which in one round lies behind them. Gives that.
fn overrun_one(
    rig: &mut Rig,
    torch: &mut Framework,
    is_tensor: bool,
    launch: impl Fn(&mut Rig, u64, Range<u64>, u64),
) -> Vec<u64> {
    let mut overrun = Vec::new();
    for round in 0..4 {
        let size = 2 * MIB + 1000 + 8 * round;
        let base = match is_tensor {
            true => torch.allocate(rig, size),
            false => rig.allocate(size, Some(0)),
        };
        let end = base + size;
        let last = if round == 2 { end } else { end - 1 };
        overrun.extend((last == end).then_some(end));
        launch(rig, round, base..end, last);
        match is_tensor {
            true => torch.free(rig, base),
            false => rig.free(base, Some(0)),
        }
    }
    rig.synchronize();
    overrun
}

#[test]
fn an_overrun_is_found_once_however_far_the_host_is_ahead() {
    for (settings, is_tensor, waits) in [TAGS, GUARDS].into_iter().flat_map(|settings| {
        [(false, false), (false, true), (true, false), (true, true)].map(|(a, b)| (settings, a, b))
    }) {
        let (mut rig, mut torch) = (Rig::new(settings), Framework::new(false, false));
        let expected = overrun_one(
            &mut rig,
            &mut torch,
            is_tensor,
            |rig, round, bytes, last| {
                rig.write_and_read(0, bytes.start, bytes.end - bytes.start, round);
                for _ in 0..2 {
                    rig.launch_unchecked(0, 0, &[bytes.start], Work::Write(last, vec![1]));
                    waits.then(|| rig.synchronize());
                }
            },
        );
        assert_eq!(rig.damages(), expected, "{settings:?} {is_tensor} {waits}");
        torch.empty(&mut rig);
        rig.finish();
    }
}

#[test]
fn so_it_is_after_many_launches_or_else_the_user_is_told() {
    for (is_tensor, other) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
        for _ in 0..300 {
            rig.launch_unchecked(0, 0, &[], Work::Write(0, Vec::new()));
        }
        let expected = overrun_one(&mut rig, &mut torch, is_tensor, |rig, _, bytes, last| {
            rig.order(0, other);
            rig.launch_unchecked(other, 0, &[bytes.start], Work::Write(last, vec![1]));
            rig.order(other, 0);
        });
        if other == 0 {
            assert_eq!(rig.damages(), expected, "{is_tensor}");
        } else {
            assert_eq!(rig.warnings(), 1, "{is_tensor}");
        }
        torch.empty(&mut rig);
        rig.finish();
    }
}

#[test]
fn launches_in_all_streams_come_after_the_canaries_that_the_first_had_written() {
    let mut rig = Rig::new(TAGS);
    let base = rig.allocate(1000, None);
    rig.launch_unchecked(0, 0, &[], Work::Write(base, vec![1]));
    rig.launch_unchecked(1, 0, &[], Work::Write(base + 1000, vec![1]));
    while rig.step(1) {}
    rig.free(base, None);
    assert_eq!(rig.damages(), [base + 1000]);
    rig.finish();
}

#[test]
fn a_canary_that_a_failed_context_never_wrote_is_no_finding() {
    let mut rig = Rig::new(TAGS);
    let first = rig.allocate(1000, None);
    rig.touch(0, first, 1000);
    let base = rig.allocate(2 * MIB + 1000, Some(0));
    rig.launch_unchecked(0, 0, &[base], Work::Write(base, vec![1]));
    rig.heap.end_work(CONTEXT);
    // Another thread may come in between.
    rig.heap.poll();
    rig.heap
        .context_ended(CONTEXT, State::Destroyed(Default::default()));
    rig.heap.verify_canaries(0);
    assert!(rig.damages().is_empty());
}

#[test]
fn one_that_was_written_outlasts_the_context() {
    let mut rig = Rig::new(TAGS);
    let base = rig.allocate(1000, Some(0));
    rig.launch_unchecked(0, 0, &[], Work::Write(base, vec![1]));
    rig.synchronize();
    rig.heap.verify_canaries(0);
    rig.heap.end_work(CONTEXT);
    (rig.heap).context_ended(CONTEXT, State::Destroyed(Default::default()));
    rig.launch_unchecked(0, 0, &[], Work::Write(base + 1000, vec![1]));
    rig.free(base, None);
    assert_eq!(rig.damages(), [base + 1000]);
}

#[test]
fn a_stream_that_was_not_given_a_tensor_leaves_its_block_alone() {
    for is_behind in [true, false] {
        let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
        let other = rig.allocate(4096, None);
        is_behind.then(|| rig.touch(0, other, 4096));
        let first = torch.allocate(&mut rig, 1000);
        rig.launch_unchecked(0, 0, &[other], Work::Write(other, vec![1]));
        torch.free(&mut rig, first);
        let next = torch.allocate(&mut rig, 16384);
        rig.launch_unchecked(1, 0, &[], Work::Write(next, vec![1; 16384]));
        while rig.step(1) {}
        rig.synchronize();
        assert!((next..next + 16384).all(|at| rig.gpu.load(at) == 1));
        assert!(rig.damages().is_empty());
    }
}

#[test]
fn a_free_reads_a_canary_whose_watched_launch_has_ended_unseen() {
    let (mut rig, size) = (Rig::new(TAGS), 2 * MIB + 1000);
    let base = rig.allocate(size, Some(0));
    rig.launch_unchecked(0, 0, &[base], Work::Write(base, vec![1]));
    rig.launch_unchecked(0, 0, &[], Work::Write(base + size, vec![1]));
    while rig.step(0) {}
    rig.free(base, Some(0));
    assert_eq!(rig.damages(), [base + size]);
}

#[test]
fn watches_do_not_fill_the_queue_of_a_stream_that_is_held() {
    let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
    for _ in 0..300 {
        rig.launch_unchecked(0, 0, &[], Work::Write(0, Vec::new()));
    }
    rig.synchronize();
    let tensors = Vec::from_iter((0..60).map(|_| torch.allocate(&mut rig, 1000)));
    for given in tensors.chunks(3).cycle().take(320) {
        rig.launch_unchecked(0, 0, given, Work::Write(0, Vec::new()));
    }
    assert!(rig.gpu.state().queued(stream(0)) < 320 + 256);
}

/// An object of each kind is overrun and then freed, while another stream stays busy. Gives the bytes behind them.
fn overrun_beside_work(rig: &mut Rig) -> Vec<u64> {
    let (mut torch, other) = (Framework::new(false, false), rig.allocate(4096, None));
    let objects = [
        (rig.allocate(1000, Some(0)), 1000),
        (rig.allocate(2 * MIB + 1000, Some(0)), 2 * MIB + 1000),
        (rig.allocate(2 * MIB + 1000, None), 2 * MIB + 1000),
        (torch.allocate(rig, 1000), 1000),
    ];
    rig.touch(1, other, 4096);
    let ends = Vec::from_iter(objects.map(|(base, size)| base + size));
    for &end in &ends {
        rig.launch_unchecked(0, 0, &[], Work::Write(end, vec![1]));
    }
    while rig.step(STREAMS) | rig.step(0) {}
    (objects[..3].iter()).for_each(|&(base, _)| rig.free(base, Some(0)));
    torch.free(rig, objects[3].0);
    while rig.step(0) {}
    rig.heap.poll();
    ends
}

#[test]
fn the_host_reads_and_writes_them_beside_queued_work() {
    let mut rig = Rig::new(TAGS);
    let (mut expected, mut found) = (overrun_beside_work(&mut rig), rig.damages());
    expected.sort_unstable();
    found.sort_unstable();
    assert_eq!(found, expected);
}

#[test]
fn without_an_aperture_it_reads_them_on_an_idle_gpu_or_else_the_user_is_told() {
    let mut rig = Rig::new(TAGS);
    rig.pages.state().refused = Some("map for the host");
    overrun_beside_work(&mut rig);
    assert_eq!(rig.warnings(), 1);
    let base = rig.allocate(1000, Some(0));
    rig.launch_unchecked(0, 0, &[], Work::Write(base + 1000, vec![1]));
    rig.free(base, Some(0));
    rig.synchronize();
    assert_eq!(rig.damages(), [base + 1000]);
}
