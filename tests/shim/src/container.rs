//! An unprivileged caller in its own user, pid, mount, network, IPC and UTS namespaces, whose whole
//! file system is two device nodes.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, ChildStdout, Command, ExitCode, Stdio};

use gpusafe_uapi::protocol::{Allocation, Client, Failure, Hello, Need, Op};
use gpusafe_uapi::shim::{DEVICE, Service};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, chdir, chroot, fork, getuid};

use crate::machine::{UVM, connect, errno, make_node};

pub const USER: u32 = 1500;
pub const GROUP: u32 = 1600;
/// What [`Role::Allocator`] allocates.
pub const BYTES: u64 = 2 << 20;
/// A quota that has room for one such allocation.
pub const QUOTA: &str = "3 MiB";

const ROOT: &str = "/tmp/container";

/// What the caller does once it is connected.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// Says who it believes it is.
    Greeter,
    /// Allocates from gpusafed, and prints the address.
    Allocator,
}

impl Role {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Greeter, Self::Allocator]
            .into_iter()
            .find(|role| format!("{role:?}") == name)
    }
}

/// The caller, from outside. It lives until [`Self::finish`].
pub struct Container {
    /// In the initial namespace.
    pub pid: i32,
    parent: Child,
    output: BufReader<ChildStdout>,
}

impl Container {
    pub fn start(role: Role) -> Self {
        fs::create_dir_all(format!("{ROOT}/dev")).unwrap();
        for node in [DEVICE, UVM] {
            make_node(&format!("{ROOT}{node}"), fs::metadata(node).unwrap().rdev());
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(format!("{role:?}")).uid(USER).gid(GROUP);
        let mut parent = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(parent.stdout.take().unwrap());
        let mut container = Self {
            pid: 0,
            parent,
            output,
        };
        container.pid = container.line().parse().unwrap();
        container
            .parent
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b"go\n")
            .unwrap();
        container
    }

    /// The next line that it prints.
    pub fn line(&mut self) -> String {
        (&mut self.output)
            .lines()
            .next()
            .expect("the container has ended")
            .unwrap()
    }

    pub fn finish(mut self) {
        // Waiting closes its input.
        assert!(self.parent.wait().unwrap().success());
    }
}

/// Makes the namespaces, and plays `role` as their first process.
pub fn main(role: Role) -> ExitCode {
    let namespaces = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    unshare(namespaces).unwrap();
    fs::write("/proc/self/uid_map", format!("0 {USER} 1")).unwrap();
    chroot(ROOT).unwrap();
    chdir("/").unwrap();
    // SAFETY: this process has one thread.
    if let ForkResult::Parent { child } = unsafe { fork() }.unwrap() {
        println!("{child}");
        let passed = waitpid(child, None) == Ok(WaitStatus::Exited(child, 0));
        return ExitCode::from(u8::from(!passed));
    }

    let mut input = io::stdin().lines();
    input.next();
    // To be root of a namespace is not enough.
    assert_eq!(errno(Service::open(DEVICE)), Errno::EPERM);
    let mut stream = UnixStream::from(connect().unwrap());
    match role {
        Role::Greeter => write!(stream, "I am pid {}, uid {}", process::id(), getuid()).unwrap(),
        Role::Allocator => {
            let _client = allocate(stream);
            input.next();
        }
    }
    ExitCode::SUCCESS
}

fn allocate(stream: UnixStream) -> Client {
    let hello = Hello {
        classes: u64::MAX,
        mode: None,
    };
    let uvm = File::open(UVM).unwrap();
    let (mut client, _) = Client::greet(stream, &hello, Some(uvm.as_fd())).unwrap();
    let request = [
        Op::Admit { bytes: BYTES },
        Op::Draw(Need::Alone { bytes: BYTES }),
    ];
    let base = client.ask(&request, None).unwrap().unwrap().unwrap();
    let allocation = Allocation {
        gpu: [1; 16],
        base,
        size: BYTES,
    };
    client
        .ask(&[Op::Allocated(allocation)], None)
        .unwrap()
        .unwrap();
    assert_eq!(client.ask(&request, None).unwrap(), Err(Failure::OverQuota));
    println!("{base}");
    client
}
