//! Bad requests, full GPUs, drivers that refuse, and forks.

use crate::model::{GIB, KIB, MIB, Model};
use crate::{GPU, Rig};
use gpusafe_mmu::{Allocator, DriverError, Error, Granularity, Policy, Request};
use gpusafe_uapi::address::CLASSES;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rand::SeedableRng;
use rand::rngs::StdRng;

#[test]
fn impossible_requests_are_left_to_cuda() {
    let mut rig = Rig::new();
    let aligned = |alignment| Request {
        alignment,
        ..Request::new(1)
    };
    let sized = [0, 2040 * GIB, u64::MAX].map(Request::new);
    for request in sized.into_iter().chain([0, 3, 4 * MIB].map(aligned)) {
        let result = rig.allocator.allocate(GPU, request);
        assert!(
            matches!(result, Err(Error::Unplaceable(_))),
            "{request:?}: {result:?}"
        );
    }
    rig.finish([]);
}

#[test]
fn with_no_region_nothing_is_placed() {
    let model = Model::default();
    model.state().taken_classes = CLASSES.collect();
    let mut rig = Rig::on(model, Policy::default());
    for size in [1, 3 * MIB] {
        assert!(matches!(
            rig.allocator.allocate(GPU, Request::new(size)),
            Err(Error::Unplaceable(_))
        ));
    }
    rig.finish([]);
}

#[test]
fn only_the_base_of_a_live_object_can_be_freed() {
    let mut rig = Rig::new();
    let base = rig.place(100).base;
    assert!(matches!(
        rig.allocator.free(base + 1),
        Err(Error::UnknownObject)
    ));
    rig.allocator.free(base).unwrap();
    assert!(matches!(
        rig.allocator.free(base),
        Err(Error::UnknownObject)
    ));
}

#[test]
fn spare_slabs_and_holes_are_used_up_before_memory_runs_out() {
    let mut rig = Rig::new();
    rig.model.state().capacity = Some(8 * MIB);
    for object in rig.place_many(8, MIB) {
        rig.allocator.free(object.base).unwrap();
    }
    let mut objects = [rig.place_many(1, 6 * MIB), rig.place_many(512, KIB)].concat();
    assert!(matches!(
        rig.allocator.allocate(GPU, Request::new(1)),
        Err(Error::OutOfMemory)
    ));
    rig.allocator.free(objects.swap_remove(7).base).unwrap();
    objects.push(rig.place(1));
    rig.finish(objects);
}

#[test]
fn a_failure_at_any_call_is_retried_and_leaks_nothing() {
    let work = |rig: &mut Rig| {
        [
            rig.place_many(20, 1),
            rig.place_many(9, 300_000),
            rig.place_many(2, 3_000_000),
        ]
        .concat()
    };
    let mut undisturbed = Rig::new();
    work(&mut undisturbed);
    for call in 1..=undisturbed.model.state().calls {
        let mut rig = Rig::new();
        rig.model.state().failing_call = Some(call);
        let objects = work(&mut rig);
        assert!(
            objects
                .iter()
                .all(|object| rig.is_mapped(object.base) && !rig.is_mapped(object.mapped.end))
        );
        rig.finish(objects);
    }
}

fn assert_coarse(mut rig: Rig, cause: &str) {
    let objects = [rig.place_many(100, 100), rig.place_many(1, 3_000_000)].concat();
    assert!(objects.iter().all(|object| rig.is_mapped(object.base)));
    assert!(!rig.is_mapped(objects[100].mapped.end));
    assert_eq!(rig.model.state().physical_bytes(), 6 * MIB);
    let granularity = rig.allocator.granularity();
    assert!(
        matches!(&granularity, Granularity::Coarse(why) if why.contains(cause)),
        "{granularity:?}"
    );
    rig.finish(objects);
}

#[test]
fn a_refused_call_makes_guards_coarse() {
    for (call, cause) in [
        ("export", "801"),
        ("import", "import"),
        ("unmap pages", "unmap pages"),
        ("map pages", "map pages"),
    ] {
        let rig = Rig::new();
        rig.model.state().refused = Some(call);
        assert_coarse(rig, cause);
    }
}

#[test]
fn an_unknown_driver_makes_guards_coarse() {
    let model = Model::default();
    let tables = Err(DriverError::UnknownVersion("600.1".to_owned()));
    let allocator = Allocator::with_page_tables(
        model.clone(),
        Policy::default(),
        tables,
        StdRng::seed_from_u64(1),
    );
    assert_coarse(Rig { allocator, model }, "600.1");
}

#[test]
fn a_forked_child_leaves_the_page_tables_alone() {
    let mut rig = Rig::new();
    let base = rig.place(100).base;
    // SAFETY: the child neither allocates nor takes a lock that another thread can hold.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let refused = rig.allocator.free(base).is_err()
                && rig.allocator.allocate(GPU, Request::new(1)).is_err();
            // SAFETY: ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(i32::from(!(refused && rig.is_mapped(base)))) }
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)))
        }
    }
}
