//! Kernels that no table can tell of a free while the GPU is behind.

use gpusafe_memory::heap::When;
use gpusafe_memory::objects::{Object, Source};

use gpusafe_memory::timeline::Waits;

use crate::framework::Framework;
use crate::gpu::{Work, stream};
use crate::page_tables::MIB;
use crate::{GUARDS, Rig, TAGS};

#[test]
fn it_faults_and_the_earlier_kernels_do_not() {
    for settings in [TAGS, GUARDS] {
        for size in [1000, 4096, 3 * MIB + 8, 70 * MIB] {
            let (mut rig, mut torch) = (Rig::new(settings), Framework::new(true, false));
            let tensor = torch.allocate(&mut rig, size);
            let [ordered, unsettled] = [Some(0), None].map(|stream| rig.allocate(size, stream));
            for base in [tensor, ordered, unsettled] {
                rig.write_and_read(0, base, size, base);
            }
            torch.free(&mut rig, tensor);
            rig.free(ordered, Some(0));
            rig.end(unsettled, |_| When::Settled);
            rig.order(0, 1);
            for base in [tensor, ordered, unsettled] {
                let inside = base + size / 2;
                for stream in [1, 1] {
                    rig.launch_unchecked(stream, 0, &[inside], Work::Faulting(base + size - 1));
                }
            }
            assert_eq!(rig.gpu.state().functions.len(), 3);
            assert_eq!(rig.warnings(), 0);
            rig.synchronize();
            torch.empty(&mut rig);
            rig.finish();
        }
    }
}

#[test]
fn its_canary_is_read_before_its_pages_go() {
    let mut rig = Rig::new(TAGS);
    let base = rig.allocate(1000, Some(0));
    rig.launch_unchecked(0, 0, &[], Work::Write(base + 1000, vec![1]));
    rig.free(base, Some(0));
    rig.launch_unchecked(0, 0, &[base], Work::Faulting(base));
    while rig.step(0) {
        rig.heap.poll();
    }
    rig.synchronize();
    assert_eq!(rig.damages(), [base + 1000]);
    rig.finish();
}

#[test]
fn a_late_stream_takes_no_pages_from_a_later_object() {
    let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
    let tensor = torch.allocate(&mut rig, 4096);
    rig.touch(0, tensor, 4096);
    torch.free(&mut rig, tensor);
    rig.order(0, 1);
    rig.launch_unchecked(1, 0, &[tensor], Work::Faulting(tensor));
    while rig.step(0) {}
    rig.heap.poll();
    // The stand-in panics at a call for addresses that have been given up.
    assert!(!rig.heap.has_pending());
    torch.empty(&mut rig);
    rig.finish();
}

#[test]
fn beside_another_stream_that_may_use_it_the_user_is_told_once() {
    let mut rig = Rig::new(TAGS);
    let base = rig.allocate(1000, Some(0));
    rig.write_and_read(0, base, 1000, 5);
    rig.free(base, Some(0));
    for stream in [1, 2] {
        rig.launch_unchecked(stream, 0, &[base], Work::Write(0, Vec::new()));
        while rig.step(stream) {}
    }
    assert_eq!(rig.warnings(), 1);
    rig.finish();
}

#[test]
fn no_host_function_is_added_beside_one_that_may_be_waiting_for_the_program() {
    for (waiting, expected) in [(0, (1, 0)), (1, (0, 1))] {
        let mut rig = Rig::new(TAGS);
        let base = rig.allocate(1000, Some(0));
        rig.touch(0, base, 1000);
        rig.free(base, Some(0));
        let timeline = rig.timeline.clone();
        timeline.queue(stream(waiting)).waits(Waits::Likely);
        (rig.gpu.state()).push(stream(waiting), Work::Write(0, Vec::new()));
        assert!(timeline.queue(stream(0)).may_be_held());
        rig.launch_unchecked(0, 0, &[base], Work::Write(0, Vec::new()));
        let functions = rig.gpu.state().functions.len();
        assert_eq!((functions, rig.warnings()), expected);
        rig.synchronize();
        assert!(!timeline.queue(stream(0)).may_be_held());
        rig.finish();
    }
}

#[test]
fn a_lookup_behind_a_queued_free_of_managed_memory_is_told_of() {
    let (mut rig, managed) = (Rig::new(TAGS), 0x7f00_0000_0000);
    let base = rig.allocate(1000, None);
    let object = Object::new(managed, 1000, Source::Managed, Default::default());
    rig.objects.write().insert(object);
    rig.touch(0, base, 1000);
    rig.end(managed, |_| When::Settled);
    rig.launch_with_lookups(0, Work::Write(base, Vec::new()));
    assert_eq!(rig.warnings(), 1);
}
