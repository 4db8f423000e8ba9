//! From the driver to the ring.

use std::time::Duration;
use std::{fs, thread};

use gpusafe_uapi::shim::Source;
use gpusafe_uapi::shim::generated::{GPUSAFE_MESSAGE_BYTES, GPUSAFE_RING_EVENTS as RING};
use nix::errno::Errno;
use nix::poll::{PollFlags, PollTimeout};

use crate::machine::*;

pub fn each_kind_of_driver_is_heard() {
    for (variant, source) in [
        ("callback", Source::Callback),
        ("old-names", Source::Callback),
        ("tracepoint", Source::Tracepoint),
    ] {
        load_both(variant);
        assert_eq!(status().source, source, "{variant}");
        let service = serve();
        assert_eq!(readiness(&service, PollTimeout::ZERO), PollFlags::empty());
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(100));
                emit(1, 31, "100% %s");
            });
            assert_eq!(readiness(&service, PollTimeout::NONE), PollFlags::POLLIN);
        });
        let (events, lost) = read(&service);
        let [event] = &events[..] else {
            panic!("{variant}: {events:?}")
        };
        assert_eq!(
            (event.sequence, event.xid, &*event.message, lost),
            (0, 31, "100% %s", 0)
        );
        assert_eq!(
            (event.pci_domain, event.pci_bus, event.pci_device),
            (0, 0, 1)
        );
        assert_eq!(readiness(&service, PollTimeout::ZERO), PollFlags::empty());
        drop(service);
        reset();
    }
}

pub fn overflow_keeps_the_newest_and_counts_the_rest() {
    load_both("tracepoint");
    let service = serve();
    emit(5, 13, "read in time");
    assert_eq!(read(&service).0.len(), 5);
    emit(RING + 300, 31, "too many");
    assert_eq!(status().lost, 300);
    let (events, lost) = read(&service);
    assert_eq!(lost, 300);
    assert!(
        events
            .iter()
            .map(|event| event.sequence)
            .eq(305..305 + u64::from(RING))
    );
    assert!(events.is_sorted_by_key(|event| event.boot_ns));

    // A daemon that died before it had stored them gets them again.
    drop(service);
    let service = serve();
    service.seek(400).unwrap();
    assert_eq!(read(&service), (events[95..].to_vec(), 0));
    assert_eq!(status().lost, 300);
    assert_eq!(errno(service.seek(status().heard + 1)), Errno::EINVAL);
}

pub fn a_long_message_is_cut() {
    load_both("tracepoint");
    emit(1, 119, &"x".repeat(2000));
    assert_eq!(
        read(&serve()).0[0].message,
        "x".repeat(GPUSAFE_MESSAGE_BYTES as usize - 1)
    );
}

pub fn a_taken_callback_is_left_to_its_holder() {
    for (variant, source, heard) in [
        ("callback", Source::CallbackTaken, 0),
        ("tracepoint", Source::Tracepoint, 1),
    ] {
        load_driver(variant);
        control("rival", 1);
        load_shim();
        emit(1, 31, "while loaded");
        assert_eq!((status().source, status().heard), (source, heard));
        let service = serve();
        connect().unwrap();
        drop(service);
        unload("gpusafe").unwrap();
        emit(1, 31, "afterwards");
        let calls = fs::read_to_string("/sys/module/nvidia/parameters/rival_calls").unwrap();
        assert_eq!(calls.trim(), "2");

        control("rival", 0);
        load_shim();
        assert!(status().source.hears());
        reset();
    }
}

pub fn built_alone_it_has_only_the_tracepoint() {
    for (variant, source) in [
        ("callback", Source::NoDriver),
        ("tracepoint", Source::Tracepoint),
    ] {
        load_driver(variant);
        load("gpusafe-alone").unwrap();
        assert_eq!(status().source, source);
        reset();
    }
}

pub fn a_driver_with_the_tracepoint_may_come_and_go() {
    load_shim();
    for round in 1..=2 {
        assert_eq!(status().source, Source::NoDriver);
        load_driver("tracepoint");
        emit(1, 31, "late");
        assert_eq!(
            (status().source, status().heard),
            (Source::Tracepoint, round)
        );
        unload("nvidia").unwrap();
    }
}

/// The kernel does not link a module that uses GPL-only symbols to a proprietary one.
pub fn a_proprietary_driver_is_not_heard() {
    load_both("proprietary");
    assert_eq!(status().source, Source::NoDriver);
    let _service = serve();
    connect().unwrap();
}
