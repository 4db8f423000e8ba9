//! The runtime as a client, against a stand-in for the daemon.

use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use gpusafe_uapi::protocol::{Answer, Batch, Channel, Failure, Greeting, Hello, Mode, Op, Welcome};
use tempfile::TempDir;

use crate::run;

struct Daemon {
    /// The `socket` option that leads to it.
    option: String,
    heard: JoinHandle<Vec<(Hello, Vec<Op>)>>,
    _folder: TempDir,
}

fn welcome(mode: Mode) -> Greeting {
    let no_tables = Some("there is no GPU".into());
    Ok(Welcome { mode, no_tables })
}

/// Takes one connection for each greeting. It hangs up where `answer` gives nothing.
fn daemon(greetings: Vec<Greeting>, answer: fn(&Op) -> Option<Answer>) -> Daemon {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    let serve = move |greeting| {
        let mut channel = Channel::new(listener.accept().unwrap().0);
        let (hello, mut ops) = (channel.receive().unwrap(), Vec::new());
        channel.send(&greeting, None).unwrap();
        while let Ok(batch) = channel.receive::<Batch>() {
            ops.extend(batch.ops);
            match ops.last().and_then(answer) {
                Some(answer) if batch.answered => channel.send(&answer, None).unwrap(),
                Some(_) => {}
                None => break,
            }
        }
        (hello, ops)
    };
    Daemon {
        option: format!("stats=on:socket={}", path.display()),
        heard: thread::spawn(|| greetings.into_iter().map(serve).collect()),
        _folder: folder,
    }
}

fn agree(_: &Op) -> Option<Answer> {
    Some(Ok(None))
}

fn sizes(ops: &[Op]) -> Vec<u64> {
    let size = |op: &Op| match op {
        Op::Allocated(allocation) => Some(allocation.size),
        _ => None,
    };
    ops.iter().filter_map(size).collect()
}

#[test]
fn a_finding_reaches_the_daemon_before_it_stops_the_process() {
    let daemon = daemon(vec![welcome(Mode::Full)], agree);
    run("1", &daemon.option, "double").ends(86, &["double-free"]);
    let (hello, ops) = &daemon.heard.join().unwrap()[0];
    assert_eq!((hello.mode, sizes(ops)), (None, vec![100]));
    assert!(ops.iter().any(|op| matches!(op, Op::Freed(_))));
    let is_it = |op: &Op| matches!(op, Op::Finding(json) if json.contains("double-free"));
    assert_eq!(ops.iter().filter(|op| is_it(op)).count(), 1);
}

#[test]
fn over_the_quota_the_error_is_cudas_own() {
    let daemon = daemon(vec![welcome(Mode::Full)], |op| match op {
        Op::Admit { bytes: 101.. } => Some(Err(Failure::OverQuota)),
        _ => agree(op),
    });
    assert_eq!(run("1", &daemon.option, "grow").ends(3, &[]).out, "2 2 0\n");
    assert_eq!(sizes(&daemon.heard.join().unwrap()[0].1), [100, 50]);
}

/// The sizes of the allocations that the daemon counts after `ops`.
fn held(ops: &[Op]) -> Vec<u64> {
    let mut held = std::collections::BTreeMap::new();
    for op in ops {
        match op {
            Op::Allocated(allocation) => _ = held.insert(allocation.base, allocation.size),
            Op::Freed(base) => _ = held.remove(base),
            _ => {}
        }
    }
    held.into_values().collect()
}

#[test]
fn a_pitched_allocation_that_cuda_serves_is_counted_and_said_to_have_no_guards() {
    let daemon = daemon(vec![welcome(Mode::Full)], agree);
    let run = run("1", &daemon.option, "pitched");
    let (_, ops) = &daemon.heard.join().unwrap()[0];
    assert_eq!((sizes(ops), held(ops)), (vec![100, 2 << 30], vec![100]));
    assert!(
        run.ends(3, &[]).err.contains("no guard pages"),
        "{}",
        run.err
    );
}

#[test]
fn a_refused_free_leaves_its_allocation_on_the_quota() {
    let daemon = daemon(vec![welcome(Mode::Full)], agree);
    let options = format!("{}:on_error=continue", daemon.option);
    assert_eq!(run("1", &options, "wrong-family").status, 86);
    assert_eq!(held(&daemon.heard.join().unwrap()[0].1), [100, 2 << 30]);
}

#[test]
fn the_policy_can_raise_the_mode_and_the_user_is_told() {
    let daemon = daemon(vec![welcome(Mode::Full)], agree);
    let run = run("guard", &daemon.option, "nothing");
    assert!(run.err.contains("raised the mode"), "{}", run.err);
    assert_eq!(daemon.heard.join().unwrap()[0].0.mode, Some(Mode::Guard));
}

#[test]
fn refused_or_with_no_one_listening_it_is_protected_and_says_why() {
    let daemon = daemon(vec![Err("not on the list".into())], agree);
    let absent = format!("{}.absent", daemon.option);
    for (option, why) in [
        (&daemon.option, "not on the list"),
        (&absent, "No such file"),
    ] {
        let run = run("1", option, "double");
        let said = &run.ends(86, &["double-free"]).err;
        assert!(
            said.contains("without gpusafed") && said.contains(why),
            "{said}"
        );
    }
}

#[test]
fn after_losing_the_daemon_it_carries_on_and_attaches_again() {
    static HAS_FINDING: AtomicBool = AtomicBool::new(false);
    let daemon = daemon(vec![welcome(Mode::Full); 2], |op| match op {
        Op::Admit { bytes: 200 } => None,
        // Refusing this ends the program, so it waits for the finding from the time between.
        Op::Admit { bytes: 400 } if HAS_FINDING.load(Relaxed) => Some(Err(Failure::OverQuota)),
        Op::Finding(_) => {
            HAS_FINDING.store(true, Relaxed);
            agree(op)
        }
        _ => agree(op),
    });
    let run = run(
        "1",
        &format!("{}:on_error=continue", daemon.option),
        "outlast",
    );
    assert!(
        run.ends(86, &["invalid-free"])
            .err
            .contains("lost gpusafed")
    );
    let (_, ops) = &daemon.heard.join().unwrap()[1];
    assert!([100, 200, 300].iter().all(|size| sizes(ops).contains(size)));
}

#[test]
fn forked_children_leave_the_connection_alone() {
    let daemon = daemon(vec![welcome(Mode::Full)], agree);
    let run = run("1", &daemon.option, "fork");
    assert!(!run.ends(3, &[]).err.contains("gpusafed"), "{}", run.err);
    assert_eq!(sizes(&daemon.heard.join().unwrap()[0].1).len(), 901);
}

#[test]
fn under_mps_it_attaches_with_coarse_guards_and_says_so() {
    let daemon = daemon(vec![welcome(Mode::Full)], agree);
    let run = run("1", &daemon.option, "mps");
    assert!(
        run.ends(3, &[]).err.contains("a client of MPS"),
        "{}",
        run.err
    );
    assert_eq!(sizes(&daemon.heard.join().unwrap()[0].1), [100]);
}
