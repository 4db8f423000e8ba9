//! What Prometheus and systemd are told.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command, Stdio};

use gpusafe_control::Event;
use nix::sys::signal::Signal;

use crate::harness::{Daemon, NO_PID, XID_79, eventually, xid_31};
use crate::{Program, with_own_mounts};

pub const ANY_PORT: &str = "metrics.listen = 0";

fn metrics_address(daemon: &Daemon) -> String {
    let log = daemon.log_with("/metrics");
    let (_, rest) = log.split_once("http://").unwrap();
    rest.split_once('/').unwrap().0.to_owned()
}

fn get(address: &str, target: &str) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {target} HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut response).ok()?;
    Some(response)
}

/// The value of one series, once it is at least `least`.
#[track_caller]
pub fn metric(daemon: &Daemon, series: &str, least: u64) -> u64 {
    let (address, start) = (metrics_address(daemon), format!("\ngpusafe_{series} "));
    eventually(|| {
        let page = get(&address, "/metrics")?;
        let value = page.split_once(&start)?.1.lines().next()?.parse().ok();
        value.filter(|value| *value >= least)
    })
}

/// Logs far more lines than a pipe and the queue hold, and sees that the work goes on.
fn work_without_a_reader(daemon: &Daemon) {
    let mut program = Program::attach(daemon.connect()).unwrap();
    // An hour apart, so that each is an event of its own.
    let now = jiff::Timestamp::now();
    let line = |hours| {
        format!(
            "{} {}",
            now - jiff::SignedDuration::from_hours(hours),
            xid_31(NO_PID)
        )
    };
    daemon.append_to_kernel_log(&(1..=10_000).rev().map(line).collect::<String>());
    daemon.append_to_kernel_log(XID_79);
    let is_last = |event: &Event| event.incident.to_string().starts_with("Xid 79");
    eventually(|| daemon.status().recent.pop().filter(is_last));
    program.report(0).unwrap().unwrap();
    eventually(|| (daemon.status().log_lines_dropped > 0).then_some(()));
}

#[test]
fn a_log_that_no_one_reads_holds_up_neither_the_work_nor_a_stop() {
    let (mut daemon, (_reader, writer)) = (Daemon::new(""), std::io::pipe().unwrap());
    let mut command = daemon.command(&[]);
    command.stderr(writer);
    daemon.start(command);
    work_without_a_reader(&daemon);
    assert!(daemon.stop(Signal::SIGTERM));
}

#[test]
fn a_log_that_is_read_again_says_what_it_lacks() {
    let (mut daemon, (reader, writer)) = (Daemon::new(""), std::io::pipe().unwrap());
    let mut command = daemon.command(&[]);
    command.stderr(writer);
    daemon.start(command);
    work_without_a_reader(&daemon);
    let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("this log was read too slowly, and lacks")));
}

#[test]
fn counters_are_served_on_loopback_while_the_policy_says_so() {
    let daemon = Daemon::running(ANY_PORT);
    let address = metrics_address(&daemon);
    assert!(address.starts_with("127.0.0.1:"));
    let _silent = TcpStream::connect(&address).unwrap();
    let mut program = Program::attach(daemon.connect()).unwrap();
    program.report(0).unwrap().unwrap();

    let page = get(&address, "/metrics").unwrap();
    for line in [
        "gpusafe_findings_total{kind=\"use-after-free\"} 1",
        "gpusafe_xids_total{blame=\"hardware\"} 0",
        "gpusafe_protected_processes 1",
    ] {
        assert!(page.lines().any(|it| it == line), "{page}");
    }
    assert!(get(&address, "/").unwrap().starts_with("HTTP/1.1 404"));

    daemon.reload("", "reloaded");
    TcpListener::bind(address).unwrap();
}

struct Prometheus(Child);

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_scrapes_the_counters() {
    let daemon = Daemon::running(ANY_PORT);
    let target = metrics_address(&daemon);
    daemon.append_to_kernel_log(&xid_31(NO_PID).repeat(7));
    daemon.events_counting(7);

    let page = get(&target, "/metrics").unwrap();
    fs::write(daemon.path("page"), page.split_once("\r\n\r\n").unwrap().1).unwrap();
    let mut lint = Command::new("promtool");
    lint.args(["check", "metrics"])
        .stdin(fs::File::open(daemon.path("page")).unwrap());
    assert!(lint.status().unwrap().success());

    let job = format!(
        "{{job_name: gpusafe, scrape_interval: 1s, static_configs: [targets: ['{target}']]}}"
    );
    fs::write(
        daemon.path("prometheus.yml"),
        format!("scrape_configs: [{job}]"),
    )
    .unwrap();
    let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
    let address = free.unwrap().to_string();
    let mut command = Command::new("prometheus");
    command.current_dir(daemon.path("")).stderr(Stdio::null());
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    let _prometheus = Prometheus(
        command
            .args(["--web.listen-address", &address])
            .spawn()
            .unwrap(),
    );

    let query = "/api/v1/query?query=gpusafe_gpu_xids_total";
    let answer = eventually(|| get(&address, query).filter(|it| it.contains(r#""value""#)));
    for words in [r#""xid":"31""#, r#""pci":"0000:3b:00""#, r#","7"]"#] {
        assert!(answer.contains(words), "{answer}");
    }
}

#[test]
#[ignore = "needs root"]
fn under_systemd_it_says_when_it_is_ready_and_logs_fields_to_a_journal_that_may_stall() {
    let mut daemon = Daemon::new("");
    let [journal, notify] = ["journal", "notify"].map(|name| {
        let socket = UnixDatagram::bind(daemon.path(name)).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    });
    let script = r#"mount -t tmpfs run /run; mkdir -p /run/systemd/journal
        ln -s "$PWD/journal" /run/systemd/journal/socket; exec "$@""#;
    let mut command = daemon.command(&with_own_mounts(script));
    let stream = fs::metadata(daemon.path("stderr")).unwrap();
    command.env(
        "JOURNAL_STREAM",
        format!("{}:{}", stream.dev(), stream.ino()),
    );
    command.env("NOTIFY_SOCKET", daemon.path("notify"));
    daemon.start(command);
    daemon.append_to_kernel_log(&xid_31(NO_PID));

    let receive = |socket: &UnixDatagram, words: &str| {
        let mut buffer = [0; 4096];
        eventually(|| {
            let length = socket.recv(&mut buffer).ok()?;
            Some(String::from_utf8_lossy(&buffer[..length]).into_owned())
                .filter(|it| it.contains(words))
        })
    };
    assert_eq!(receive(&notify, ""), "READY=1");
    let entry = receive(&journal, "Xid 31");
    for field in ["PRIORITY", "GPUSAFE_XID", "GPUSAFE_PID", "GPUSAFE_BLAME"] {
        assert!(entry.contains(field), "{entry:?}");
    }
    work_without_a_reader(&daemon);
    assert!(daemon.stop(Signal::SIGTERM));
    assert_eq!(daemon.log(), "");
}
