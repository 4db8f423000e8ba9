//! A gpusafed with a socket, a store, a policy and a kernel log of its own.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use gpusafe_control::{Client, Event, Filter, Position, Status};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

/// Above the largest pid, so that no real process is meant.
pub const NO_PID: u32 = 5_000_000;

pub const XID_79: &str = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n";

pub struct Daemon {
    folder: TempDir,
    child: Option<Child>,
}

impl Daemon {
    /// One that is not yet running.
    pub fn new(policy: &str) -> Self {
        let folder = TempDir::with_prefix("gpusafed-").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let this = Self {
            folder,
            child: None,
        };
        fs::write(this.path("policy.toml"), policy).unwrap();
        this.append_to_kernel_log("");
        this
    }

    pub fn running(policy: &str) -> Self {
        let mut this = Self::new(policy);
        this.start(this.command(&[]));
        this
    }

    /// The command that runs it, through `wrapper` if that is not empty.
    pub fn command(&self, wrapper: &[&str]) -> Command {
        let words = [wrapper, &[env!("CARGO_BIN_EXE_gpusafed")]].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.folder);
        command.args([
            "--config=policy.toml",
            "--socket=socket",
            "--state-dir=state",
        ]);
        command.args(["--kernel-log=kernel.log", "--shim=no-shim"]);
        command
            .env_remove("NOTIFY_SOCKET")
            .stderr(self.appender("stderr"));
        command
    }

    pub fn start(&mut self, mut command: Command) {
        self.child = Some(command.spawn().unwrap());
        eventually(|| {
            assert_eq!(
                self.child.as_mut()?.try_wait().unwrap(),
                None,
                "{}",
                self.log()
            );
            self.client().status().ok()
        });
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().try_into().unwrap()), signal).unwrap();
    }

    /// Returns whether it exited with success.
    pub fn stop(&mut self, signal: Signal) -> bool {
        self.signal(signal);
        self.child.take().unwrap().wait().unwrap().success()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("stderr")).unwrap()
    }

    /// The log, once it has `words`.
    #[track_caller]
    pub fn log_with(&self, words: &str) -> String {
        eventually(|| Some(self.log()).filter(|log| log.contains(words)))
    }

    /// Replaces the policy, and waits until the log answers with `words`.
    #[track_caller]
    pub fn reload(&self, policy: &str, words: &str) {
        let before = self.log().len();
        fs::write(self.path("policy.toml"), policy).unwrap();
        self.signal(Signal::SIGHUP);
        eventually(|| self.log()[before..].contains(words).then_some(()));
    }

    pub fn append_to_kernel_log(&self, text: &str) {
        self.append("kernel.log", text);
    }

    pub fn append(&self, name: &str, text: &str) {
        self.appender(name).write_all(text.as_bytes()).unwrap();
    }

    pub fn connect(&self) -> UnixStream {
        UnixStream::connect(self.path("socket")).unwrap()
    }

    /// Connections that say nothing, or start a query and never end it.
    pub fn stalled_connections(&self, count: usize) -> Vec<UnixStream> {
        let (_, files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, files, files).unwrap();
        let stall = |index: usize| {
            let mut stream = self.connect();
            // One that was turned away is closed already.
            let _ = stream.write_all(&b"{"[..index % 2]);
            stream
        };
        (0..count).map(stall).collect()
    }

    pub fn client(&self) -> Client {
        Client::new(self.path("socket"))
    }

    pub fn status(&self) -> Status {
        self.client().status().unwrap()
    }

    pub fn events(&self) -> Vec<Event> {
        let (mut events, mut after) = (Vec::new(), Position::Id(0));
        loop {
            let page = self.client().events(Filter::default(), after).unwrap();
            if page.events.is_empty() {
                return events;
            }
            events.extend(page.events);
            after = page.next;
        }
    }

    /// The events, once their counts add up to `total`. They must not add up to more.
    pub fn events_counting(&self, total: u64) -> Vec<Event> {
        let sum = |events: &Vec<Event>| events.iter().map(|event| event.count).sum::<u64>();
        let events = eventually(|| Some(self.events()).filter(|events| sum(events) >= total));
        assert_eq!(sum(&events), total);
        events
    }

    fn appender(&self, name: &str) -> File {
        let file = File::options()
            .append(true)
            .create(true)
            .open(self.path(name));
        file.unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = (child.kill(), child.wait());
        }
    }
}

/// A line of the kernel log for a memory fault of `pid`.
pub fn xid_31(pid: u32) -> String {
    format!(
        "NVRM: Xid (PCI:0000:3b:00): 31, pid={pid}, name=solver, channel 0x0000000a, intr 00000000. \
         MMU Fault: ENGINE GRAPHICS GPC1 GPCCLIENT_T1_8 faulted @ 0xa06_0729b000. \
         Fault is of type FAULT_PTE ACCESS_TYPE_VIRT_WRITE\n"
    )
}

/// Asks until there is an answer. The limit only turns a hang into a failure.
#[track_caller]
pub fn eventually<T>(mut ask: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "it never happened"
        );
        thread::sleep(Duration::from_millis(10));
    }
}
