//! The timeline is never early.

use std::time::Duration;

use gpusafe_memory::driver::Driver;

use gpusafe_memory::timeline::Waits;

use crate::gpu::{CONTEXT, LEGACY, Work, stream};
use crate::{Rig, TAGS};

#[test]
fn a_wait_does_not_cover_work_whose_call_has_not_returned() {
    let rig = Rig::new(TAGS);
    let timeline = &rig.timeline;
    let earlier = timeline.queue(stream(0)).point();
    let queuing = timeline.queue(stream(0));
    let later = timeline.queue(stream(0)).point();
    timeline.wait_for_stream(stream(0).id, || true);
    timeline.wait_for_context(CONTEXT, || true);
    timeline.poll();
    assert!(timeline.has_passed(earlier) && !timeline.has_passed(queuing.point()));
    assert_eq!(timeline.positions().settled(), queuing.position());
    drop(queuing);
    timeline.poll();
    assert!(timeline.has_passed(later));
}

#[test]
fn a_wait_does_not_cover_work_that_came_during_it() {
    let (rig, mut during) = (Rig::new(TAGS), None);
    let before = rig.timeline.queue(stream(0)).point();
    rig.timeline.wait_for_context(CONTEXT, || {
        during = Some(rig.timeline.queue(stream(0)).point());
        true
    });
    assert!(rig.timeline.has_passed(before) && !rig.timeline.has_passed(during.unwrap()));
}

#[test]
fn an_event_stands_for_its_last_recording() {
    let rig = Rig::new(TAGS);
    let (timeline, event) = (&rig.timeline, rig.gpu.record(stream(0), None).unwrap());
    let points = [0, 1].map(|number| {
        let point = timeline.queue(stream(number)).point();
        timeline.record(event, Some(stream(number).id), || true);
        point
    });
    timeline.order_after(stream(2).id, event, || true);
    assert_eq!(
        points.map(|point| timeline.precedes(point, stream(2).id)),
        [false, true]
    );
    timeline.wait_for_event(event, || true);
    assert_eq!(
        points.map(|point| timeline.has_passed(point)),
        [false, true]
    );
}

#[test]
fn an_event_that_a_graph_or_another_process_may_record_stands_for_nothing() {
    for is_shared in [false, true] {
        let rig = Rig::new(TAGS);
        let (timeline, event) = (&rig.timeline, rig.gpu.record(stream(0), None).unwrap());
        let point = timeline.queue(stream(0)).point();
        timeline.share_event(event, is_shared);
        timeline.record(event, Some(stream(0).id), || true);
        (!is_shared).then(|| timeline.forget_events());
        timeline.wait_for_event(event, || true);
        assert!(!timeline.has_passed(point));
    }
}

#[test]
fn frees_follow_what_the_legacy_stream_orders_them_after_and_share_one_event() {
    for [user, freer] in [[0, LEGACY], [LEGACY, 0]] {
        let mut rig = Rig::new(TAGS);
        rig.gpu.state().is_blocking = true;
        let base = rig.allocate(8, None);
        rig.touch(user, base, 8);
        let free = |rig: &Rig| rig.timeline.queue_unseen(stream(freer)).point();
        let (first, queued) = (free(&rig), rig.gpu.state().queued(stream(freer)));
        assert!(!rig.timeline.has_passed_now(first));
        let later = [(); 100].map(|()| free(&rig));
        assert_eq!(rig.gpu.state().queued(stream(freer)), queued);
        while rig.step(user) | rig.step(freer) {}
        assert!(rig.timeline.has_passed_now(later[99]));
    }
}

#[test]
fn a_stream_that_is_never_idle_or_is_destroyed_is_seen_to_move() {
    let mut rig = Rig::new(TAGS);
    let base = rig.allocate(8, None);
    for _ in 0..1000 {
        rig.touch(0, base, 8);
        while rig.gpu.state().queued(stream(0)) > 10 && rig.step(0) {}
    }
    assert!((700..1000).contains(&rig.timeline.positions().settled()));
    rig.timeline.stream_ends(stream(0).handle);
    while rig.step(0) {}
    rig.timeline.poll();
    assert_eq!(rig.timeline.positions().settled(), 1000);
}

#[test]
fn the_earlier_work_of_a_stream_that_is_destroyed_in_a_capture_is_seen_to_end() {
    let mut rig = Rig::new(TAGS);
    let (base, handle) = (rig.allocate(8, None), stream(0).handle);
    rig.touch(0, base, 8);
    (rig.timeline).may_capture(handle, || rig.gpu.state().is_capturing = true);
    rig.timeline.stream_ends(handle);
    rig.timeline.poll();
    assert_eq!(rig.timeline.positions().settled(), 0);
    while rig.step(0) {}
    rig.timeline.poll();
    assert_eq!(rig.timeline.positions().settled(), 1);
}

#[test]
fn a_wait_gives_up_early_only_behind_work_that_may_wait_for_the_program() {
    for may_wait in [false, true] {
        let (rig, mut rounds) = (Rig::new(TAGS), 0);
        let mut queuing = rig.timeline.queue(stream(0));
        rig.gpu.state().push(
            stream(0),
            Work::Store {
                offset: 0,
                value: 0,
            },
        );
        if may_wait {
            queuing.waits(Waits::Likely);
        }
        drop(queuing);
        let is_done = || {
            rounds += 1;
            rounds == 20
        };
        let limits = [Duration::ZERO, Duration::MAX, Duration::MAX];
        assert_eq!(
            rig.timeline.await_unless_stalled(limits, is_done),
            !may_wait
        );
    }
}
