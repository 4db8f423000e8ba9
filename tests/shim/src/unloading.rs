//! Unloading under load. The guest's kernel stops at the first sign of damage.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use gpusafe_uapi::shim::{DEVICE, Service};
use nix::errno::Errno;

use crate::machine::*;

/// Reads until both sources of the storm have been heard, and accounts for every event.
fn follow_storm() {
    let service = serve();
    assert_eq!(unload("gpusafe"), Err(Errno::EAGAIN));
    let (mut next, mut from_task, mut from_interrupt) = (0, false, false);
    eventually("the storm", || {
        let (events, lost) = read(&service);
        next += events.len() as u64 + lost;
        assert!(events.last().is_none_or(|last| last.sequence + 1 == next));
        for event in events {
            match (event.xid, &*event.message) {
                (31, "from a task") => from_task = true,
                (13, "from an interrupt") => from_interrupt = true,
                torn => panic!("{torn:?}"),
            }
        }
        from_task && from_interrupt
    });
}

pub fn in_a_storm_through_the_tracepoint() {
    load_driver("tracepoint");
    control("storm", 1);
    for _ in 0..10 {
        load_shim();
        follow_storm();
        unload("gpusafe").unwrap();
    }
}

/// The driver cannot safely lose its callback during an Xid, so unloading waits for calm.
pub fn in_a_storm_through_the_callback() {
    load_driver("callback");
    for _ in 0..3 {
        control("storm", 1);
        load_shim();
        follow_storm();
        for _ in 0..100 {
            assert_eq!(unload("gpusafe"), Err(Errno::EAGAIN));
        }
        control("storm", 0);
        eventually("calm", || unload("gpusafe").is_ok());
        emit(100, 31, "to no one");
    }
    // The slot is free again.
    control("rival", 1);
}

pub fn while_callers_connect() {
    load_shim();
    let service = serve();
    let mut near = UnixStream::from(connect().unwrap());
    let mut far = UnixStream::from(service.accept().unwrap().unwrap());
    drop(service);

    // Whether a call finds the shim and a server is chance. It must only do no harm.
    let done = AtomicBool::new(false);
    let repeat = |call: fn()| {
        while !done.load(Ordering::Relaxed) {
            call();
            thread::sleep(Duration::from_millis(2));
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| repeat(|| drop(connect())));
        scope.spawn(|| repeat(|| drop(Service::open(DEVICE).and_then(|service| service.accept()))));
        let reloads = scope.spawn(|| {
            for _ in 0..10 {
                eventually("a moment with no caller", || unload("gpusafe").is_ok());
                load_shim();
                thread::sleep(Duration::from_millis(50));
            }
        });
        let reloaded = reloads.join();
        done.store(true, Ordering::Relaxed);
        reloaded.unwrap();
    });

    // A connection does not depend on the module that made it.
    unload("gpusafe").unwrap();
    near.write_all(b"!").unwrap();
    assert_eq!(far.read(&mut [0; 8]).unwrap(), 1);
}
