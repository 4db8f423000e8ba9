//! What a launch with lookups finds in its context's copy of the tables.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use gpusafe_memory::driver::{Stream, StreamInfo};
use gpusafe_memory::heap::When;
use gpusafe_memory::mirror::{BUFFER_BYTES, Target};
use gpusafe_memory::timeline::Waits;

use crate::framework::Framework;
use crate::gpu::{Gpu, Work, stream};
use crate::page_tables::MIB;
use crate::{GUARDS, Rig, STREAMS, TAGS};

/// Queues the copies. [`Rig::step`] makes them.
pub struct Copier {
    pub gpu: Arc<Gpu>,
    /// How many more buffers there are.
    pub buffers: Rc<Cell<usize>>,
}

impl Copier {
    fn push(&self, handle: Stream, work: Work) {
        let own = (0..=STREAMS).map(stream).find(|own| own.handle == handle);
        self.gpu.state().push(own.unwrap(), work);
    }
}

impl Target for Copier {
    type Buffer = Vec<u8>;

    fn new_buffer(&mut self, _: StreamInfo) -> Option<Vec<u8>> {
        self.buffers.set(self.buffers.get().checked_sub(1)?);
        Some(vec![0; BUFFER_BYTES])
    }

    fn copy_bytes(&self, stream: Stream, offset: usize, bytes: &[u8]) {
        let (offsets, from) = (offset..offset + bytes.len(), bytes.as_ptr());
        let from = Some(from.expose_provenance());
        self.push(stream, Work::Refresh { offsets, from });
    }

    fn copy_tables(&self, stream: Stream, offsets: Range<usize>) {
        let from = None;
        self.push(stream, Work::Refresh { offsets, from });
    }
}

fn finding(present: &[u64], absent: &[u64]) -> Work {
    let (present, absent) = (present.to_vec(), absent.to_vec());
    Work::Lookups { present, absent }
}

#[test]
fn a_launch_has_its_own_objects_however_often_their_addresses_are_reused() {
    for settings in [TAGS, GUARDS] {
        let (mut rig, mut torch) = (Rig::new(settings), Framework::new(false, false));
        for round in 0..1500 {
            let size = 60_000 + round * 37 % 11 * 100;
            let base = torch.allocate(&mut rig, size);
            let last = base + size - 1;
            rig.launch_with_lookups(0, finding(&[base, last], &[base - 1, last + 1]));
            torch.free(&mut rig, base);
            // CUDA's queues are only so long.
            while rig.gpu.state().queued(stream(0)) > 400 && rig.step(0) {}
        }
        rig.synchronize();
        assert_eq!(rig.warnings(), 0);
    }
}

#[test]
fn it_lacks_what_is_made_later_or_freed_beside_a_kernel_without_lookups() {
    let mut rig = Rig::new(TAGS);
    let blocks = Vec::from_iter((0..600).map(|_| rig.allocate(256, Some(0))));
    let (guarded, tagged, own) = (blocks[0], blocks[500], blocks[599]);
    rig.launch_with_lookups(0, finding(&[guarded, tagged], &[]));
    rig.touch(1, own, 256);
    for base in [guarded, tagged] {
        rig.end(base, |_| When::Settled);
    }
    let neighbours = Vec::from_iter((0..64).map(|step| own + (step + 1) * 512));
    let absent = [&neighbours[..], &[guarded, tagged]].concat();
    rig.launch_with_lookups(0, finding(&[own], &absent));
    let later = Vec::from_iter((0..64).map(|_| rig.allocate(256, Some(0))));
    assert!(later.iter().any(|base| neighbours.contains(base)));
    while rig.step(0) {}
    assert!(rig.objects.read().has_kept_freed(0));
    assert_eq!(rig.warnings(), 0);
}

#[test]
fn a_queued_snapshot_does_not_undo_what_another_stream_has_copied() {
    let mut rig = Rig::new(TAGS);
    let first = (0..600).map(|_| rig.allocate(256, None)).last().unwrap();
    rig.launch_with_lookups(0, finding(&[first], &[]));
    let later = Vec::from_iter((0..64).map(|_| rig.allocate(256, None)));
    rig.launch_with_lookups(1, finding(&later, &[]));
    while rig.gpu.state().queued(stream(1)) > 1 && rig.step(1) {}
    while rig.step(0) {}
    rig.synchronize();
    // The first launch could have strayed into those.
    assert_eq!(rig.warnings(), 1);
}

#[test]
fn a_launch_without_a_snapshot_is_told_of_once_if_frees_are_queued() {
    for (other, buffers, waits) in [(1, 64, false), (0, 0, false), (1, 64, true), (0, 0, true)] {
        let mut rig = Rig::new(TAGS);
        rig.buffers.set(buffers);
        for round in 0..60 {
            let number = round % 2 * other;
            let base = rig.allocate(2 * MIB, Some(number));
            rig.launch_with_lookups(number, finding(&[base], &[]));
            rig.free(base, Some(number));
            waits.then(|| rig.synchronize());
        }
        assert_eq!(rig.warnings(), usize::from(!waits));
        rig.finish();
    }
}

/// Whether the host's tables have had later objects for the launches from `position` on, and freed ones.
fn lenient(rig: &Rig, position: u64) -> [bool; 2] {
    let objects = rig.objects.read();
    [
        objects.has_gained_later(position),
        objects.has_kept_freed(position),
    ]
}

#[test]
fn only_objects_that_a_launch_cannot_know_make_the_hosts_tables_lenient() {
    let mut rig = Rig::new(TAGS);
    let base = (0..600).map(|_| rig.allocate(256, None)).last().unwrap();
    rig.touch(0, base, 256);
    assert_eq!(lenient(&rig, 0), [false, false]);
    let later = rig.allocate(256, None);
    assert_eq!(lenient(&rig, 0), [true, false]);
    rig.free(later, None);
    assert_eq!(
        (lenient(&rig, 0), lenient(&rig, 1)),
        ([true; 2], [false; 2])
    );
}

#[test]
fn streams_that_overlap_copy_nothing_while_nothing_changes() {
    let mut rig = Rig::new(TAGS);
    let all = Vec::from_iter((0..100).map(|_| rig.allocate(2 * MIB, None)));
    for round in 0..3 {
        for number in [0, 1] {
            rig.launch_with_lookups(number, finding(&all, &[]));
            assert!(round == 0 || rig.gpu.state().queued(stream(number)) == 1);
        }
        rig.synchronize();
    }
}

#[test]
fn of_launches_that_overlap_the_user_is_told_only_if_an_object_is_made_behind_one() {
    for made_after in [0, 1, 2, 3] {
        let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
        rig.launch_with_lookups(0, finding(&[], &[]));
        rig.synchronize();
        let own = [0, 1].map(|_| torch.allocate(&mut rig, 1000));
        for step in 0..4 {
            (step == made_after).then(|| torch.allocate(&mut rig, 5000));
            match step {
                0 | 1 => rig.launch_with_lookups(step, finding(&[own[step]], &[])),
                2 => torch.free(&mut rig, own[0]),
                _ => {}
            }
            (step >= 2).then(|| rig.synchronize());
        }
        assert_eq!(rig.warnings(), usize::from(matches!(made_after, 1 | 2)));
    }
}

#[test]
fn work_that_waits_for_the_program_holds_only_the_launches_behind_it() {
    let mut rig = Rig::new(TAGS);
    let base = rig.allocate(256, None);
    rig.touch(0, base, 256);
    rig.timeline.queue(stream(1)).waits(Waits::Likely);
    rig.touch(0, base, 256);
    assert_eq!(
        [0, 1].map(|from| rig.timeline.are_held(from)),
        [false, true]
    );
}

#[test]
fn a_list_that_grows_behind_a_snapshot_is_never_copied_in_part() {
    let (mut rig, mut torch) = (Rig::new(TAGS), Framework::new(false, false));
    let mut allocate =
        |rig: &mut Rig, count| Vec::from_iter((0..count).map(|_| torch.allocate(rig, 512)));
    let [_, low, high] = [80, 2500, 16].map(|count| allocate(&mut rig, count));
    low.into_iter().for_each(|base| torch.free(&mut rig, base));
    for (number, more) in [(0, 0), (0, 16), (1, 2000)] {
        (number == 0).then(|| rig.synchronize());
        (0..more).for_each(|_| _ = torch.allocate(&mut rig, 512));
        let (present, absent) = (high.clone(), Vec::new());
        rig.launch_with_lookups(number, Work::Lookups { present, absent });
    }
    while rig.step(0) {}
    rig.synchronize();
}
