//! `status`, `events` and `doctor`, with no daemon and with a stand-in that gives set answers.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Installation, Outcome};

struct Server {
    installation: Installation,
    /// The installation's own path may be too long for a socket.
    folder: TempDir,
}

impl Server {
    fn new() -> Self {
        Self {
            installation: Installation::new(),
            folder: TempDir::new().unwrap(),
        }
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    /// Gives each of `replies` to one connection, and returns the requests. Null hangs up.
    fn answer(&self, replies: Vec<Value>) -> JoinHandle<Vec<Value>> {
        let listener = UnixListener::bind(self.socket()).unwrap();
        let serve = move |reply: Value| {
            let (mut stream, _) = listener.accept().unwrap();
            let request = BufReader::new(&stream).lines().next().unwrap().unwrap();
            if !reply.is_null() {
                stream.write_all(format!("{reply}\n").as_bytes()).unwrap();
            }
            serde_json::from_str::<Value>(&request).unwrap()["request"].take()
        };
        thread::spawn(|| replies.into_iter().map(serve).collect())
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.installation.gpusafectl(arguments);
        command
            .env("GPUSAFE_SOCKET", self.socket())
            .env("TZ", "UTC0");
        command
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }
}

fn xid(id: u64) -> Value {
    json!({
        "id": id, "time_ms": 1_772_548_200_000_u64, "last_time_ms": 1_772_548_260_000_u64, "count": 3,
        "pid": 7, "user": "alice", "command": "a\u{1b}[2Jb", "slurm_job": 42,
        "type": "xid", "xid": 79, "pci": "0000:3b:00", "message": "gone", "title": "it fell off",
        "blame": "hardware", "advice": "Reseat it.", "source": "shim",
    })
}

fn page(ids: &[u64], next: Value) -> Value {
    json!({ "events": { "events": Vec::from_iter(ids.iter().copied().map(xid)), "next": next } })
}

fn status() -> Value {
    json!({ "status": {
        "version": env!("CARGO_PKG_VERSION"), "pid": 5, "privileged": true, "started_ms": 0,
        "sees_all": false, "may_attach": true, "connections": 2, "policy_problems": [],
        "store_problem": "the disk is full", "recent": [xid(1)],
        "store_set_aside": ["events.db.kept-1"], "log_lines_dropped": 4,
        "xids": {
            "shim": false, "kernel_log": true, "problems": [], "logged": 3,
            "lost_by_shim": 0, "lost_by_kernel_log": 0,
        },
        "processes": [{
            "pid": 7, "user": "alice", "command": "a\nb", "mode": "full", "gpus": [], "bytes": 3 << 20,
            "allocations": 2, "launches": 1000, "launches_checked": 999, "notes": ["under MPS"],
        }],
    }})
}

#[test]
fn with_no_daemon_status_works_and_the_others_say_so() {
    let server = Server::new();
    server.run(&["status"]).expect(0, "Daemon   not running");
    server
        .run(&["status", "--json"])
        .expect(0, r#""daemon":null"#);
    server.run(&["events"]).expect(1, "gpusafed is not running");
    server.run(&["doctor"]).expect(1, "fix: start gpusafed");
    server
        .run(&["events", "--since", "03/02"])
        .expect(2, "expected a time such as");
}

#[test]
fn status_and_doctor_show_what_the_daemon_says() {
    let server = Server::new();
    server.answer(vec![json!({ "busy": "later" }), status(), status()]);
    (server.run(&["status"]))
        .expect(0, "7    alice  full  3.0 MiB  2            99% of 1000 launches  a\\nb\n")
        .expect(0, "note on 7: under MPS")
        .expect(0, "Problem  the disk is full")
        .expect(0, "Problem  the store was rebuilt, and may lack events of events.db.kept-1")
        .expect(0, "1  2026-03-03 14:30:00  Xid 79 on 0000:3b:00: it fell off (hardware), 3 times; user alice");

    let outcome = server.run(&["doctor", "--json"]).expect(1, r#""ok":false"#);
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let mut checks = report["checks"].as_array().unwrap().iter();
    let store = checks.find(|check| check["name"] == "store").unwrap();
    assert!(store["verdict"] == "problem" && store["fix"].is_string());
    assert_eq!(
        checks.find(|check| check["name"] == "store").unwrap()["verdict"],
        "problem"
    );
    assert!(outcome.stdout.contains("its own log was read too slowly"));
}

#[test]
fn events_are_filtered_paged_and_printed_one_object_a_line() {
    let server = Server::new();
    let pages = [(&[1, 2][..], 2), (&[5], 5), (&[], 5)];
    let requests = server.answer(pages.map(|(ids, id)| page(ids, json!({ "id": id }))).into());
    let outcome = server.run(&["events", "--json", "--user", "root", "--since", "@9"]);

    let id = |line| serde_json::from_str::<Value>(line).unwrap()["id"].take();
    assert_eq!(Vec::from_iter(outcome.stdout.lines().map(id)), [1, 2, 5]);
    let expected = json!({ "filter": { "since_ms": 9000, "uid": 0 }, "after": { "id": 2 } });
    assert_eq!(requests.join().unwrap()[1]["events"], expected);
}

#[test]
fn one_event_is_shown_in_full() {
    let server = Server::new();
    server.answer(vec![
        page(&[4], json!({ "id": 4 })),
        page(&[], json!({ "id": 9 })),
    ]);
    (server.run(&["events", "4"]))
        .expect(0, "Slurm job   42\ncommand     a\\u{1b}[2Jb\n")
        .expect(0, "points to   hardware\nwhat to do  Reseat it.\n");
    server
        .run(&["events", "9"])
        .expect(1, "there is no event 9");
}

#[test]
fn following_outlasts_the_daemon_and_ends_with_its_reader() {
    let server = Server::new();
    let after = |change: u64| json!({ "change": change });
    let replies = vec![
        page(&[1], after(3)),
        page(&[], after(4)),
        Value::Null,
        page(&[2], after(5)),
    ];
    let requests = server.answer(replies);
    let mut command = server.command(&["events", "--follow"]);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();

    let second = BufReader::new(child.stdout.take().unwrap()).lines().nth(1);
    assert!(second.unwrap().unwrap().starts_with("2  "));
    assert!(child.wait().unwrap().success());
    assert_eq!(requests.join().unwrap()[3]["events"]["after"], after(4));
}
