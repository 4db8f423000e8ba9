//! From lines of the kernel log to events.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use gpusafe_control::{Filter, Incident, Position};
use nix::sys::stat::Mode;
use nix::unistd::{geteuid, mkfifo};

use crate::harness::{Daemon, NO_PID, eventually, xid_31};

#[test]
fn an_xid_is_logged_with_its_gpu_its_process_and_advice() {
    let (daemon, pid) = (Daemon::running(""), std::process::id());
    let uuid = "GPU-11111111-2222-3333-4444-555555555555";
    daemon.append_to_kernel_log(&format!("NVRM: GPU at PCI:0000:3b:00: {uuid}\neth0: up\n"));
    daemon.append_to_kernel_log(&xid_31(pid));
    daemon.append_to_kernel_log(&xid_31(NO_PID).replace("solver", "a\u{1b}[2Jb"));

    let [live, gone] = &daemon.events_counting(2)[..] else {
        panic!()
    };
    assert_eq!(live.gpu.as_deref(), Some(uuid));
    assert_eq!(
        (live.actor.pid, live.actor.uid),
        (Some(pid), Some(geteuid().as_raw()))
    );
    assert!(live.actor.command.as_ref().unwrap().contains("daemon-"));
    let Incident::Xid(exception) = &live.incident else {
        panic!()
    };
    assert_eq!((exception.xid, &*exception.blame), (31, "application"));
    assert_eq!(exception.address.as_deref(), Some("0xa060729b000"));
    assert_eq!(
        (gone.actor.uid, gone.actor.command.as_deref()),
        (None, Some("a\u{1b}[2Jb"))
    );
    daemon.log_with(r"command a\u{1b}[2Jb. Run the");
}

#[test]
#[ignore = "needs root"]
fn a_process_of_another_user_and_pid_namespace_is_known_by_its_host_ids() {
    let daemon = Daemon::running("");
    // `/proc` is still the host's, so it gives the pid that the driver would log.
    let script = "read pid rest < /proc/self/stat; echo $pid; read end";
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--setuid", "65534", "sh", "-c", script]);
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.unwrap();
    let pid = BufReader::new(child.stdout.take().unwrap()).lines().next();
    daemon.append_to_kernel_log(&xid_31(pid.unwrap().unwrap().parse().unwrap()));

    let actor = daemon.events_counting(1).remove(0).actor;
    assert_eq!(
        (actor.user.as_deref(), actor.namespace_pid),
        (Some("nobody"), Some(1))
    );
    child.wait().unwrap();
}

#[test]
fn a_storm_is_one_event_whose_count_a_follower_sees_grow() {
    let daemon = Daemon::running("");
    let mut position = Position::Change(0);
    for total in [10_000, 20_000] {
        daemon.append_to_kernel_log(&xid_31(NO_PID).repeat(10_000));
        eventually(|| {
            let page = daemon.client().events(Filter::default(), position).unwrap();
            position = page.next;
            page.events
                .into_iter()
                .find(|it| (it.id, it.count) == (1, total))
        });
    }
    assert_eq!(daemon.events().len(), 1);
}

#[test]
fn a_storm_from_before_the_start_is_one_event_too() {
    let mut daemon = Daemon::new("");
    let line = format!("[    1.000000] {}", xid_31(NO_PID));
    daemon.append_to_kernel_log(&line.repeat(50_000));
    daemon.start(daemon.command(&[]));
    assert_eq!(daemon.events_counting(50_000).len(), 1);
}

#[test]
fn an_old_syslog_line_keeps_its_date_and_blames_no_one_who_has_its_pid_now() {
    let mut daemon = Daemon::new("retention.days = 'unlimited'");
    let line = xid_31(std::process::id());
    let then = jiff::Timestamp::now().as_second() - 300 * 24 * 3600;
    let stamp = jiff::Timestamp::from_second(then)
        .unwrap()
        .strftime("%b %e %T");
    daemon.append_to_kernel_log(&format!("2020-01-01T01:00:00+01:00 n1 kernel: {line}"));
    daemon.append_to_kernel_log(&format!("{stamp} n1 kernel: [ 5.000000] {line}"));
    let mut command = daemon.command(&[]);
    command.env("TZ", "UTC0");
    daemon.start(command);

    let events = daemon.events_counting(2).into_iter();
    assert_eq!(
        Vec::from_iter(events.map(|it| (it.time_ms / 1000, it.actor.uid))),
        [(1_577_836_800, None), (then.cast_unsigned(), None)]
    );
}

#[test]
fn different_messages_of_one_process_stay_apart_unless_they_are_many() {
    let daemon = Daemon::running("");
    let at = |page| xid_31(NO_PID).replace("0729b000", &format!("{page:05x}000"));
    daemon.append_to_kernel_log(&(0..100).chain([0]).map(at).collect::<String>());
    let counts = daemon.events_counting(101).into_iter().map(|it| it.count);
    assert_eq!(Vec::from_iter(counts), [2, 1, 1, 1, 1, 1, 1, 93]);
}

#[test]
fn a_log_is_followed_through_partial_lines_rotation_and_truncation() {
    let daemon = Daemon::running("");
    let (log, line) = (daemon.path("kernel.log"), xid_31(NO_PID + 1));
    daemon.append_to_kernel_log(&format!(
        "{}\n{}{}",
        "x".repeat(1 << 20),
        xid_31(NO_PID),
        &line[..38]
    ));
    daemon.events_counting(1);
    daemon.append_to_kernel_log(&line[38..]);
    fs::rename(&log, daemon.path("kernel.log.1")).unwrap();
    daemon.append_to_kernel_log(&xid_31(NO_PID + 2));
    daemon.events_counting(3);
    fs::write(&log, xid_31(NO_PID + 3)).unwrap();

    let pids = daemon
        .events_counting(4)
        .into_iter()
        .map(|it| it.actor.pid.unwrap() - NO_PID);
    assert_eq!(Vec::from_iter(pids), [0, 1, 2, 3]);
}

#[test]
fn a_missing_log_is_reported_until_a_pipe_takes_its_place() {
    let mut daemon = Daemon::new("");
    fs::remove_file(daemon.path("kernel.log")).unwrap();
    daemon.start(daemon.command(&[]));
    assert!(daemon.status().xids.problems[0].contains("cannot read Xids from kernel.log"));

    mkfifo(&daemon.path("kernel.log"), Mode::S_IRWXU).unwrap();
    for total in 1..=2 {
        daemon.append_to_kernel_log(&xid_31(NO_PID));
        daemon.events_counting(total);
    }
    assert!(daemon.status().xids.problems.is_empty());
}
