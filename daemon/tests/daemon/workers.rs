//! The worker of a client: what it serves, what it refuses, and when it ends.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use gpusafe_uapi::address::{class_of, slot_bytes};
use gpusafe_uapi::protocol::{
    Activity, Batch, Channel, Client, Error, Failure, Greeting, Hello, MAX_OPS, Mode, Need, Op,
};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use nix::unistd::Pid;

use crate::harness::{Daemon, eventually};
use crate::{Program, as_user};

const MIB: u64 = 1 << 20;
const HELLO: Hello = Hello {
    classes: u64::MAX,
    mode: None,
};

fn workers(daemon: &Daemon) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread?.path().join("children")));
    let children = lists.collect::<Vec<_>>().join(" ");
    let pids = children.split_whitespace();
    pids.map(|pid| Pid::from_raw(pid.parse().unwrap()))
        .collect()
}

/// A connection that is another process's by the kernel's word, and stays open when that one ends.
fn connect_as_child(daemon: &Daemon) -> (UnixStream, Child) {
    let flags = SockFlag::SOCK_CLOEXEC;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None).unwrap();
    let (fd, address) = (
        stream.as_raw_fd(),
        UnixAddr::new(&daemon.path("socket")).unwrap(),
    );
    let mut command = Command::new("sleep");
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(socket::connect(fd, &address)?)) };
    let child = command.arg("120").spawn().unwrap();
    (stream.into(), child)
}

#[test]
fn windows_are_drawn_at_random_in_the_smallest_class_that_has_room() {
    let daemon = Daemon::running("");
    let windows = [(); 2].map(|()| {
        let (mut client, welcome) = Client::greet(daemon.connect(), &HELLO, None).unwrap();
        assert!(welcome.no_tables.is_some());
        let draw = [Op::Draw(Need::Alone { bytes: 2 * MIB })];
        [(); 3].map(|()| client.ask(&draw, None).unwrap().unwrap().unwrap())
    });
    assert_ne!(windows[0], windows[1]);
    for window in windows.as_flattened() {
        assert_eq!(class_of(*window).map(slot_bytes), Some(8 * MIB));
    }
}

#[test]
fn the_policy_gives_the_default_mode_and_raises_a_weaker_one() {
    for (setting, asked, given) in [
        ("default_mode = 'guard'", None, Mode::Guard),
        ("default_mode = 'guard'", Some(Mode::Full), Mode::Full),
        ("minimum_mode = 'full'", Some(Mode::Guard), Mode::Full),
    ] {
        let daemon = Daemon::running(&format!("[default]\n{setting}"));
        let hello = Hello {
            mode: asked,
            ..HELLO
        };
        let (_, welcome) = Client::greet(daemon.connect(), &hello, None).unwrap();
        assert_eq!(welcome.mode, given, "{setting}");
    }
}

#[test]
fn a_quota_is_exact_and_a_client_frees_only_its_own() {
    let daemon = Daemon::running("[default]\nmemory_quota = '64 MiB'\nallocation_quota = 3");
    let [mut one, mut other] = [(); 2].map(|()| Program::attach(daemon.connect()).unwrap());
    assert_eq!(one.allocate(1, 64 * MIB), Ok(()));
    assert_eq!(one.allocate(2, 1), Err(Failure::OverQuota));
    assert_eq!(other.0.ask(&[Op::Freed(1)], None).unwrap(), Ok(None));
    assert_eq!(other.allocate(2, 1), Err(Failure::OverQuota));
    one.0.tell(&[Op::Freed(1)]).unwrap();
    for base in 1..=3 {
        eventually(|| other.allocate(base, 1).ok());
    }
    assert_eq!(other.allocate(4, 1), Err(Failure::OverQuota));
}

#[test]
fn status_follows_allocations_and_launches() {
    let daemon = Daemon::running("");
    let mut program = Program::attach(daemon.connect()).unwrap();
    for (base, size) in [(1, 100), (2, 20), (3, 3)] {
        program.allocate(base, size).unwrap();
    }
    let activity = Op::Activity(Activity {
        mode: Mode::Guard,
        launches: 7,
        launches_checked: 5,
        notes: Vec::new(),
    });
    program.0.tell(&[Op::Freed(2), activity]).unwrap();
    let shown = eventually(|| {
        let shown = daemon.status().processes.pop()?.protection;
        ((shown.bytes, shown.allocations, shown.launches) == (103, 2, 7)).then_some(shown)
    });
    assert_eq!(shown.launches_checked, 5);
    assert_eq!(shown.gpus, ["GPU-11111111-1111-1111-1111-111111111111"]);
}

#[test]
fn a_descriptor_of_another_file_is_refused() {
    let daemon = Daemon::running("");
    for path in ["/dev/null".into(), daemon.path("policy.toml")] {
        let file = File::open(path).unwrap();
        let outcome = Client::greet(daemon.connect(), &HELLO, Some(file.as_fd())).map(drop);
        let names_it = matches!(&outcome, Err(Error::Refused(why)) if why.contains("nvidia-uvm"));
        assert!(names_it, "{outcome:?}");
    }
}

#[test]
fn a_client_of_another_release_is_answered_and_one_over_a_limit_is_dropped() {
    let daemon = Daemon::running("");
    let (mut newer, mut answer) = (daemon.connect(), Vec::new());
    newer.write_all(b"GS\xff\x00\x00\x00\x00\x00").unwrap();
    newer.read_to_end(&mut answer).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("protocol 255"));

    let mut greedy = Channel::new(daemon.connect());
    greedy.send(&HELLO, None).unwrap();
    greedy.receive::<Greeting>().unwrap().unwrap();
    let (answered, ops) = (true, vec![Op::Freed(0); MAX_OPS + 1]);
    greedy.send(&Batch { answered, ops }, None).unwrap();
    assert!(matches!(greedy.receive::<()>(), Err(Error::Closed)));
    daemon.log_with("a batch is too long");
}

#[test]
fn a_worker_ends_with_its_client_even_if_the_socket_stays_open_or_it_is_stopped() {
    let daemon = Daemon::running("");
    for signal in [None, Some(Signal::SIGSTOP)] {
        let (stream, mut client) = connect_as_child(&daemon);
        let _program = Program::attach(stream).unwrap();
        kill(workers(&daemon)[0], signal).unwrap();
        client.kill().and_then(|()| client.wait()).unwrap();
        eventually(|| daemon.status().processes.is_empty().then_some(()));
        assert_eq!(workers(&daemon), []);
    }
}

#[test]
fn a_stopped_worker_holds_up_no_other_and_misses_its_clients_deadline() {
    let daemon = Daemon::running("");
    let mut stalled = Program::attach(daemon.connect()).unwrap();
    let worker = workers(&daemon)[0];
    kill(worker, Signal::SIGSTOP).unwrap();
    let stat = || fs::read_to_string(format!("/proc/{worker}/stat")).unwrap();
    eventually(|| stat().find(") T "));
    let served = Program::attach(daemon.connect()).unwrap().allocate(1, 1);
    let late = stalled.report(7);
    drop(stalled);
    kill(worker, Signal::SIGCONT).unwrap();
    assert!(served.is_ok() && matches!(late, Err(Error::Late)));
    daemon.events_counting(1);
}

#[test]
fn workers_end_with_the_daemon() {
    let mut daemon = Daemon::running("");
    let mut program = Program::attach(daemon.connect()).unwrap();
    daemon.stop(Signal::SIGKILL);
    assert!(matches!(
        eventually(|| program.0.check().err()),
        Error::Closed
    ));
}

#[test]
#[ignore = "needs root"]
fn a_worker_has_its_clients_ids_and_nothing_more() {
    let daemon = Daemon::running("");
    let _program = Program::attach(as_user(61001, &[61005], || daemon.connect())).unwrap();
    let folder = format!("/proc/{}", workers(&daemon)[0]);
    let status = fs::read_to_string(format!("{folder}/status")).unwrap();
    for line in [
        "Uid:\t61001\t61001\t61001\t61001",
        "Gid:\t61001\t61001\t61001\t61001",
        "Groups:\t61005 \n",
        "CapPrm:\t0000000000000000",
        "NoNewPrivs:\t1",
    ] {
        assert!(status.contains(line), "{status}");
    }
    assert!(as_user(61001, &[], || fs::read_dir(format!("{folder}/fd"))).is_err());
}

#[test]
#[ignore = "needs root"]
fn a_worker_of_root_has_its_clients_groups_and_no_capability() {
    let daemon = Daemon::running("");
    let _program = Program::attach(as_user(0, &[61005], || daemon.connect())).unwrap();
    let status = fs::read_to_string(format!("/proc/{}/status", workers(&daemon)[0])).unwrap();
    for line in ["Groups:\t61005 \n", "CapPrm:\t0000000000000000"] {
        assert!(status.contains(line), "{status}");
    }
}
