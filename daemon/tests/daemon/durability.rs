//! What survives a kill, and a full disk.

use std::collections::BTreeSet;
use std::fs;
use std::thread;
use std::time::Duration;

use gpusafe_control::Incident;
use nix::sys::signal::Signal;

use crate::harness::{Daemon, NO_PID, eventually, xid_31};
use crate::{Program, with_own_mounts};

#[test]
fn nothing_acknowledged_is_lost_and_no_xid_is_missed_or_doubled_over_100_kills() {
    const ROUNDS: u32 = 100;
    const XIDS_PER_ROUND: usize = 20;
    let mut daemon = Daemon::running("");
    let mut acknowledged = BTreeSet::new();
    for round in 0..ROUNDS {
        let mut program = Program::attach(daemon.connect()).unwrap();
        let reporter = thread::spawn(move || {
            let addresses = u64::from(round) << 32..;
            Vec::from_iter(addresses.take_while(|it| matches!(program.report(*it), Ok(Ok(())))))
        });
        let lines = xid_31(NO_PID + round).repeat(XIDS_PER_ROUND / 2);
        daemon.append_to_kernel_log(&lines);
        // The kill falls before, during and after the write of these.
        thread::sleep(Duration::from_micros(u64::from(round) * 1200));
        daemon.stop(Signal::SIGKILL);
        acknowledged.extend(reporter.join().unwrap());
        daemon.append_to_kernel_log(&lines);
        daemon.start(daemon.command(&[]));
    }

    let last = NO_PID + ROUNDS;
    daemon.append_to_kernel_log(&xid_31(last));
    eventually(|| {
        daemon
            .status()
            .recent
            .pop()
            .filter(|it| it.actor.pid == Some(last))
    });
    let (mut stored, mut xids) = (BTreeSet::new(), [0; ROUNDS as usize + 1]);
    for event in daemon.events() {
        match event.incident {
            Incident::Finding { finding } => assert!(stored.insert(finding.address.unwrap())),
            Incident::Xid(_) => xids[(event.actor.pid.unwrap() - NO_PID) as usize] += event.count,
        }
    }
    assert!(!acknowledged.is_empty() && acknowledged.is_subset(&stored));
    assert_eq!(
        xids[..ROUNDS as usize],
        [XIDS_PER_ROUND as u64; ROUNDS as usize]
    );
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_named_and_allocations_go_on() {
    let mount = "mkdir state; mount -t tmpfs -o size=2m full state";
    for fill_first in ["", "cat /dev/zero > state/ballast || true"] {
        let mut daemon = Daemon::new("");
        let script = format!("{mount}\n{fill_first}\nexec \"$@\"");
        daemon.start(daemon.command(&with_own_mounts(&script)));
        let ballast = format!("/proc/{}/cwd/state/ballast", daemon.pid());
        if fill_first.is_empty() {
            fs::write(&ballast, vec![1; 4 << 20]).unwrap_err();
        }

        let mut program = Program::attach(daemon.connect()).unwrap();
        let refusal = program.report(1).unwrap().unwrap_err().to_string();
        for words in [
            refusal,
            daemon.status().store_problem.unwrap(),
            daemon.log_with("the disk is full"),
        ] {
            assert!(words.contains("events.db: the disk is full"), "{words}");
        }
        program.allocate(1 << 41, 4096).unwrap();
        daemon.append_to_kernel_log(&xid_31(NO_PID));
        daemon.log_with("Xid 31");

        fs::remove_file(ballast).unwrap();
        program.report(2).unwrap().unwrap();
        daemon.events_counting(2);
        assert_eq!(daemon.status().store_problem, None);
    }
}

#[test]
#[ignore = "needs root"]
fn a_store_that_has_filled_its_disk_shrinks_to_a_lower_retention() {
    let script = "mkdir state; mount -t tmpfs -o size=12m full state; exec \"$@\"";
    let mut daemon = Daemon::new("");
    daemon.start(daemon.command(&with_own_mounts(script)));
    let mut program = Program::attach(daemon.connect()).unwrap();
    let note = "x".repeat(60_000);
    let mut report = |address| program.report_with(address, &note).unwrap().is_ok();
    let stored = (0..400).take_while(|address| report(*address)).count() as u64;
    assert!(
        daemon
            .log_with("the disk is full")
            .contains("lower `[retention]`")
    );

    daemon.reload("retention.events = 10", "reloaded");
    let ids = daemon.events().into_iter().map(|event| event.id);
    assert!(ids.eq(stored - 9..=stored));
    let file = fs::metadata(format!("/proc/{}/cwd/state/events.db", daemon.pid()));
    assert!(file.unwrap().len() < 1 << 20);
    assert!(report(0));
}

#[test]
fn a_second_daemon_leaves_the_first_alone_and_a_stop_is_clean() {
    let (mut first, second) = (Daemon::running(""), Daemon::new(""));
    assert!(!first.command(&[]).status().unwrap().success());
    assert!(first.log().contains("another gpusafed uses it"));

    fs::hard_link(first.path("socket"), second.path("socket")).unwrap();
    assert!(!second.command(&[]).status().unwrap().success());
    assert!(second.log().contains("another daemon listens there"));

    assert_eq!(first.status().pid, first.pid());
    assert!(first.stop(Signal::SIGTERM) && !first.path("socket").exists());
}
