//! A kernel log that is rotated, while the daemon runs and while it is down.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::{Daemon, NO_PID, eventually, xid_31};

fn write(daemon: &Daemon, name: &str, number: u32) {
    daemon.append(name, &xid_31(NO_PID + number));
}

fn rename(daemon: &Daemon, from: &str, to: &str) {
    fs::rename(daemon.path(from), daemon.path(to)).unwrap();
}

/// One that has stored line 0, and was killed.
fn killed() -> Daemon {
    let mut daemon = Daemon::running("");
    write(&daemon, "kernel.log", 0);
    daemon.events_counting(1);
    daemon.stop(Signal::SIGKILL);
    daemon
}

#[track_caller]
fn assert_stored(daemon: &Daemon, expected: &[u32], gaps: u64) {
    let last = Some(NO_PID + expected.last().unwrap());
    eventually(|| daemon.events().pop().filter(|it| it.actor.pid == last));
    let events = daemon.events_counting(expected.len() as u64).into_iter();
    let numbers = events.map(|event| event.actor.pid.unwrap() - NO_PID);
    assert_eq!(Vec::from_iter(numbers), expected);
    let lost = || Some(daemon.status().xids.lost_by_kernel_log).filter(|lost| *lost >= gaps);
    assert_eq!(eventually(lost), gaps);
}

#[test]
fn late_lines_of_a_renamed_file_are_read_also_across_a_restart() {
    let mut daemon = Daemon::running("");
    write(&daemon, "kernel.log", 0);
    assert_stored(&daemon, &[0], 0);
    rename(&daemon, "kernel.log", "kernel.log.1");
    write(&daemon, "kernel.log", 1);
    assert_stored(&daemon, &[0, 1], 0);
    write(&daemon, "kernel.log.1", 2);
    assert_stored(&daemon, &[0, 1, 2], 0);

    daemon.stop(Signal::SIGKILL);
    write(&daemon, "kernel.log.1", 3);
    write(&daemon, "kernel.log", 4);
    daemon.start(daemon.command(&[]));
    assert_stored(&daemon, &[0, 1, 2, 3, 4], 0);
}

#[test]
fn rotations_while_the_daemon_is_down_are_followed_in_order() {
    let mut daemon = killed();
    write(&daemon, "kernel.log", 1);
    rename(&daemon, "kernel.log", "kernel.log.2");
    write(&daemon, "kernel.log.1", 2);
    write(&daemon, "kernel.log", 3);
    write(&daemon, "other.log.1", 9);
    daemon.start(daemon.command(&[]));
    assert_stored(&daemon, &[0, 1, 2, 3], 0);
}

#[test]
fn a_log_that_had_no_xid_yet_is_followed_too() {
    let mut daemon = Daemon::running("");
    assert!(daemon.stop(Signal::SIGTERM));
    write(&daemon, "kernel.log", 0);
    rename(&daemon, "kernel.log", "kernel.old");
    write(&daemon, "kernel.log", 1);
    daemon.start(daemon.command(&[]));
    assert_stored(&daemon, &[0, 1], 0);
}

#[test]
fn a_log_that_was_copied_and_emptied_is_finished_in_its_copy() {
    let mut daemon = killed();
    write(&daemon, "kernel.log", 1);
    fs::copy(daemon.path("kernel.log"), daemon.path("kernel.log.1")).unwrap();
    fs::write(daemon.path("kernel.log"), xid_31(NO_PID + 2)).unwrap();
    daemon.start(daemon.command(&[]));
    assert_stored(&daemon, &[0, 1, 2], 0);
}

#[test]
fn each_file_that_can_no_longer_be_read_is_counted() {
    let mut daemon = killed();
    fs::remove_file(daemon.path("kernel.log")).unwrap();
    daemon.append("kernel.log.2.gz", "\u{1f}");
    write(&daemon, "kernel.log.1", 1);
    write(&daemon, "kernel.log", 2);
    daemon.start(daemon.command(&[]));
    assert_stored(&daemon, &[0, 1, 2], 2);
    daemon.log_with("kernel.log.2.gz was compressed");
}
