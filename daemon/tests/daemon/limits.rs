//! Clients that are slow, many or mistaken.

use std::io::{BufRead, BufReader, Write};

use crate::harness::{Daemon, eventually};
use crate::{Program, as_user};

#[test]
fn a_thousand_stalled_connections_hold_up_no_one() {
    let daemon = Daemon::running("");
    let stalled = daemon.stalled_connections(1000);
    assert!(daemon.status().connections > 1000);
    Program::attach(daemon.connect())
        .unwrap()
        .allocate(1 << 41, 1)
        .unwrap();
    drop(stalled);
    eventually(|| (daemon.status().connections == 1).then_some(()));
}

#[test]
#[ignore = "needs root"]
fn a_user_at_the_limit_is_told_so_and_others_are_served() {
    let daemon = Daemon::running("");
    let stalled = as_user(60_001, &[], || daemon.stalled_connections(1400));
    let mut answer = BufReader::new(&stalled[1398]).lines();
    assert_eq!(
        answer.next().unwrap().unwrap(),
        r#"{"busy":"too many connections are open"}"#
    );
    assert!(answer.next().is_none());
    assert!(daemon.status().connections < 1030);
}

#[test]
fn a_bad_query_gets_an_error_that_names_the_cause() {
    let daemon = Daemon::running("");
    let deep = format!("{{\"version\":1,\"request\":{}", "[".repeat(4000));
    for (request, words) in [
        ("{oops", "malformed"),
        (r#"{"version":1,"request":"reboot"}"#, "unknown variant"),
        (r#"{"version":9,"request":"reboot"}"#, "version 9, not 1"),
        (&deep, "malformed"),
        (&"{".repeat(5000), "at most 4096 bytes"),
    ] {
        let mut stream = daemon.connect();
        stream.write_all(format!("{request}\n").as_bytes()).unwrap();
        let answer = BufReader::new(stream).lines().next().unwrap().unwrap();
        assert!(
            answer.starts_with(r#"{"error":"#) && answer.contains(words),
            "{answer}"
        );
    }
}
