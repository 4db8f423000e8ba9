//! The allocator with a worker that refuses, dies, and comes back.

use crate::model::{KIB, MIB, Model};
use crate::{GPU, Rig, any_size};
use gpusafe_mmu::{Allocator, Error, Granularity, Link, Placement, Placer, Policy, Request};
use gpusafe_uapi::protocol::{
    Answer, Batch, Channel, Client, Failure, Greeting, Hello, Mode, Need, Op, Pages, Welcome,
};
use rand::SeedableRng;
use rand::rngs::StdRng;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

/// What a worker was asked to do, and the windows that it drew.
#[derive(Default)]
struct Record {
    ops: Vec<Op>,
    drawn: Vec<u64>,
}

/// A rig whose own page tables tell when they are first used.
fn linked() -> (Rig, Link, Arc<AtomicBool>) {
    let (model, link, alone) = (Model::default(), Link::default(), Arc::default());
    let (tables, opened): (_, Arc<AtomicBool>) = (model.clone(), Arc::clone(&alone));
    let allocator = Allocator::linked(model.clone(), Policy::default(), &link, move || {
        opened.store(true, Ordering::Relaxed);
        Ok(Box::new(tables.clone()))
    });
    (Rig { allocator, model }, link, alone)
}

/// Attaches a worker that admits sizes up to `quota`, and dies at its operation number `life`.
fn attach(rig: &Rig, link: &Link, quota: u64, life: usize) -> JoinHandle<Record> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let model = rig.model.clone();
    let worker = thread::spawn(move || {
        let (mut channel, mut record) = (Channel::taking_descriptors(theirs), Record::default());
        let hello: Hello = channel.receive().unwrap();
        let mut placer = Placer::new(hello.classes, Some(Box::new(model)));
        let (mode, no_tables) = (Mode::Full, None);
        (channel.send(&Greeting::Ok(Welcome { mode, no_tables }), None)).unwrap();
        while let Ok(batch) = channel.receive::<Batch>() {
            let mut answer: Answer = Ok(None);
            for op in batch.ops {
                if record.ops.len() == life || matches!(op, Op::Finding(_)) {
                    return record;
                }
                answer = answer.and_then(|_| match op {
                    Op::Admit { bytes } if bytes > quota => Err(Failure::OverQuota),
                    _ => placer.apply(&op, || channel.take_descriptor()),
                });
                record.drawn.extend(answer.iter().flatten());
                record.ops.push(op);
            }
            if batch.answered {
                channel.send(&answer, None).unwrap();
            }
        }
        record
    });
    let (classes, mode) = (rig.allocator.owned_classes(), None);
    let (client, welcome) = Client::greet(ours, &Hello { classes, mode }, None).unwrap();
    link.attach(client, welcome.no_tables);
    worker
}

fn kill(link: &Link, worker: JoinHandle<Record>) -> Record {
    assert_eq!(link.ask(Op::Finding(String::new())), None);
    worker.join().unwrap()
}

fn assert_guarded(rig: &Rig, objects: &[Placement]) {
    assert_eq!(rig.allocator.granularity(), Granularity::Page);
    for Placement { mapped, .. } in objects {
        let edges = [mapped.start, mapped.end - 1, mapped.end];
        assert_eq!(edges.map(|at| rig.is_mapped(at)), [true, true, false]);
    }
}

#[test]
fn the_worker_draws_every_window_and_edits_every_page() {
    let (mut rig, link, alone) = linked();
    let worker = attach(&rig, &link, u64::MAX, usize::MAX);
    let mut rng = StdRng::seed_from_u64(3);
    let objects: Vec<_> = (0..100)
        .map(|_| rig.place(any_size(&mut rng, 23)))
        .collect();
    assert_guarded(&rig, &objects);
    let window = |object: &Placement| rig.allocator.backing(object.base).unwrap().start;
    let windows: Vec<_> = objects.iter().map(window).collect();
    rig.finish(objects);
    let Record { drawn, .. } = kill(&link, worker);
    assert!(windows.iter().all(|window| drawn.contains(window)));
    assert!(!alone.load(Ordering::Relaxed));
}

#[test]
fn over_the_quota_nothing_is_mapped_and_nothing_leaks() {
    let (mut rig, link, _) = linked();
    attach(&rig, &link, KIB, usize::MAX);
    let kept = [rig.place(KIB)];
    for size in [KIB + 1, 300_000, 5 * MIB] {
        let refused = rig.allocator.allocate(GPU, Request::new(size));
        assert!(matches!(refused, Err(Error::OverQuota)), "{refused:?}");
        assert_eq!(rig.model.state().mapped_bytes().0, 4 * KIB);
    }
    assert_guarded(&rig, &kept);
    rig.finish(kept);
}

#[test]
fn wherever_the_worker_dies_objects_stay_guarded() {
    for life in 0.. {
        let (mut rig, link, _) = linked();
        let worker = attach(&rig, &link, u64::MAX, life);
        let sizes = [1, 300_000, 3 * MIB, 1, 70_000, 1];
        let mut objects = Vec::from(sizes.map(|size| rig.place(size)));
        for freed in objects.split_off(3) {
            rig.allocator.free(freed.base).unwrap();
            assert!(!rig.is_mapped(freed.base), "at operation {life}");
        }
        objects.push(rig.place(1));
        assert_guarded(&rig, &objects);
        if kill(&link, worker).ops.len() < life {
            break;
        }
    }
}

#[test]
fn a_new_worker_learns_what_is_live_and_touches_none_of_it() {
    let (mut rig, link, _) = linked();
    let first = attach(&rig, &link, u64::MAX, usize::MAX);
    let mut objects = vec![rig.place(100), rig.place(3 * MIB)];
    kill(&link, first);
    assert!(link.last_loss().is_some() && !link.is_attached());
    objects.push(rig.place(200));

    let second = attach(&rig, &link, u64::MAX, usize::MAX);
    let fresh = rig.place(300);
    let Record { ops, .. } = kill(&link, second);
    let count = |test: &dyn Fn(&Op) -> bool| ops.iter().filter(|op| test(op)).count();
    let touches = |op: &Op, base| match op {
        Op::Map(_, Pages { addresses, .. }) | Op::Unmap(_, addresses) => addresses.contains(base),
        _ => false,
    };
    for Placement { base, .. } in &objects {
        let told = |op: &Op| matches!(op, Op::Allocated(it) if it.base == *base);
        assert_eq!((count(&told), count(&|op| touches(op, base))), (1, 0));
    }
    assert!(count(&|op| touches(op, &fresh.base)) > 0);
    objects.push(fresh);
    assert_guarded(&rig, &objects);
}

#[test]
fn a_gpu_that_no_one_can_program_gets_coarse_guards() {
    let (mut rig, link, _) = linked();
    attach(&rig, &link, u64::MAX, usize::MAX);
    rig.model.state().refused = Some("import");
    let objects = rig.place_many(2, 100);
    assert!(matches!(
        rig.allocator.granularity(),
        Granularity::Coarse(_)
    ));
    assert!(link.is_attached() && link.no_tables().is_some_and(|why| why.contains("import")));
    rig.finish(objects);
}

#[test]
fn a_placer_refuses_numbers_that_make_no_sense() {
    let mut placer = Placer::new(u64::MAX, Some(Box::new(Model::default())));
    let unknown = Pages {
        addresses: 0..4 * KIB,
        memory: 7,
        offset: 0,
        writable: true,
    };
    let sizes = [0, 1, u64::MAX - 2 * MIB + 1].map(|bytes| Op::Draw(Need::Alone { bytes }));
    let others = [
        Op::Draw(Need::Slab(4 * KIB..4 * KIB)),
        Op::Draw(Need::Slab(0..4 * MIB)),
        Op::Unmap(GPU.uuid, 1..2),
        Op::Map(GPU.uuid, unknown),
        Op::Import(GPU.uuid, 1),
    ];
    for op in sizes.iter().chain(&others) {
        let answer = placer.apply(op, || None);
        assert!(matches!(answer, Err(Failure::Other(_))), "{op:?}");
    }
}
