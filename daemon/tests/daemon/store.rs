//! A store that is old, copied, removed, damaged or out of reach.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use gpusafe_control::Event;
use nix::sys::signal::Signal;

use crate::Program;
use crate::harness::{Daemon, NO_PID, XID_79, eventually, xid_31};
use crate::observers::{ANY_PORT, metric};

/// One that has stored an event for each of `count` processes.
fn filled(count: u32) -> Daemon {
    let daemon = Daemon::running(ANY_PORT);
    let lines = (0..count).map(|index| xid_31(NO_PID + index));
    daemon.append_to_kernel_log(&lines.collect::<String>());
    daemon.events_counting(count.into());
    daemon
}

fn restart(daemon: &mut Daemon) {
    fs::remove_file(daemon.path("stderr")).unwrap();
    daemon.start(daemon.command(&[]));
}

/// The files are as the first release left them at a stop, with all events in the write-ahead log.
fn with_released_store() -> Daemon {
    let old = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/daemon/schema-1");
    let daemon = Daemon::new("retention.days = 'unlimited'");
    fs::create_dir(daemon.path("state")).unwrap();
    for name in ["events.db", "events.db-wal"] {
        fs::copy(old.join(name), daemon.path("state").join(name)).unwrap();
    }
    daemon
}

#[test]
fn a_released_store_of_schema_1_opens_whole_and_goes_on() {
    let mut daemon = with_released_store();
    daemon.start(daemon.command(&[]));

    let lines = include_str!("schema-1/events.jsonl").lines();
    let expected: Vec<Event> = lines.map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!((daemon.events(), expected.len()), (expected, 6));
    let mut program = Program::attach(daemon.connect()).unwrap();
    program.report(0).unwrap().unwrap();
    assert_eq!(daemon.events().last().unwrap().id, 7);
    assert!(daemon.status().store_set_aside.is_empty());
}

#[test]
fn the_cursor_of_a_released_store_neither_misses_nor_doubles_an_xid() {
    let mut daemon = with_released_store();
    // What that release had read. A copy has another inode, so it takes a rotated file's name.
    let gpu = "NVRM: GPU at PCI:0000:3b:00: GPU-11111111-2222-3333-4444-555555555555\n";
    let read = [gpu, &xid_31(NO_PID).repeat(3), XID_79].concat();
    daemon.append("kernel.log.1", &(read + &xid_31(NO_PID + 1)));
    daemon.append_to_kernel_log(&xid_31(NO_PID + 2));
    daemon.start(daemon.command(&[]));

    let new = daemon.events_counting(10).split_off(6).into_iter();
    let pids = Vec::from_iter(new.map(|event| event.actor.pid));
    assert_eq!(pids, [Some(NO_PID + 1), Some(NO_PID + 2)]);
    assert_eq!(daemon.status().xids.lost_by_kernel_log, 0);
}

#[test]
fn after_a_stop_the_file_alone_holds_every_event() {
    let (mut daemon, mut other) = (filled(20), Daemon::new(""));
    daemon.append_to_kernel_log(XID_79);
    assert!(daemon.stop(Signal::SIGTERM));
    fs::create_dir(other.path("state")).unwrap();
    fs::copy(
        daemon.path("state/events.db"),
        other.path("state/events.db"),
    )
    .unwrap();
    other.start(other.command(&[]));
    assert_eq!(other.events().len(), 21);
}

#[test]
fn a_removed_folder_comes_back_with_its_events() {
    let mut daemon = filled(3);
    let mut program = Program::attach(daemon.connect()).unwrap();
    let remove = |name| fs::rename(daemon.path("state"), daemon.path(name)).unwrap();
    remove("first");
    fs::remove_dir_all(daemon.path("first")).unwrap();
    daemon.log_with("was removed or replaced; 3 of 3 events were copied");
    remove("second");
    program.report(0).unwrap().unwrap();
    daemon.stop(Signal::SIGKILL);
    restart(&mut daemon);
    assert_eq!(daemon.events().len(), 4);
}

#[test]
fn a_damaged_file_is_kept_and_named_and_the_rest_of_it_is_served() {
    let mut daemon = filled(200);
    daemon.stop(Signal::SIGTERM);
    let mut file = fs::read(daemon.path("state/events.db")).unwrap();
    let mark = format!("\"pid\":{}", NO_PID + 100);
    let at = file
        .windows(mark.len())
        .position(|it| it == mark.as_bytes());
    file[at.unwrap() / 4096 * 4096..][..4096].fill(0xff);
    fs::write(daemon.path("state/events.db"), file).unwrap();
    restart(&mut daemon);

    // No one has asked for the events of that page yet.
    assert_eq!(metric(&daemon, "store_files_set_aside", 1), 1);
    let events = daemon.events();
    assert!((190..200).contains(&events.len()) && events.last().unwrap().id == 200);
    let kept = daemon.status().store_set_aside.remove(0);
    assert!(daemon.path(&kept).exists());
    daemon.log_with(&format!(
        "is damaged; {} of 200 events were copied",
        events.len()
    ));

    daemon.append_to_kernel_log(XID_79);
    assert_eq!(
        daemon
            .events_counting(events.len() as u64 + 1)
            .last()
            .unwrap()
            .id,
        201
    );
}

#[test]
fn xids_are_logged_and_counted_without_a_store_and_stored_once_when_it_is_back() {
    let mut daemon = filled(2);
    daemon.stop(Signal::SIGTERM);
    let (file, away) = (daemon.path("state/events.db"), daemon.path("away"));
    fs::rename(&file, &away).unwrap();
    symlink("/", &file).unwrap();
    daemon.append_to_kernel_log(&xid_31(NO_PID + 1));
    restart(&mut daemon);
    daemon.append_to_kernel_log(XID_79);

    daemon.log_with("Xid 79");
    assert_eq!(metric(&daemon, "xids_total{blame=\"hardware\"}", 1), 1);
    assert_eq!(metric(&daemon, "store_up", 0), 0);

    fs::rename(&away, &file).unwrap();
    eventually(|| daemon.status().store_problem.is_none().then_some(()));
    let pids = daemon.events_counting(4).into_iter().map(|it| it.actor.pid);
    assert_eq!(
        Vec::from_iter(pids),
        [Some(NO_PID), Some(NO_PID + 1), Some(NO_PID + 1), None]
    );
}
