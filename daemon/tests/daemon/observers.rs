//! What Prometheus and systemd are told.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;

use crate::harness::{Daemon, NO_PID, eventually, xid_31};
use crate::{Program, with_own_mounts};

const ANY_PORT: &str = "metrics.listen = 0";

fn metrics_address(daemon: &Daemon) -> String {
    let log = daemon.log();
    let (_, rest) = log.split_once("http://").unwrap();
    rest.split_once('/').unwrap().0.to_owned()
}

fn get(address: &str, target: &str) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {target} HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut response).ok()?;
    Some(response)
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

    fs::write(daemon.path("policy.toml"), "").unwrap();
    daemon.signal(Signal::SIGHUP);
    eventually(|| daemon.log().contains("reloaded").then_some(()));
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
fn under_systemd_it_says_when_it_is_ready_and_logs_fields_to_the_journal() {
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
    assert_eq!(daemon.log(), "");
}
