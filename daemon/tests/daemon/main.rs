//! gpusafed from the outside. Nothing here needs a GPU.
//!
//! The tests that need root or Prometheus run with `-- --ignored`.

mod durability;
mod harness;
mod limits;
mod observers;
mod policy;
mod rotation;
mod store;
mod workers;
mod xids;

use std::os::unix::net::UnixStream;
use std::thread;

use gpusafe_report::{Detector, Finding, Kind};
use gpusafe_uapi::protocol::{Allocation, Client, Error, Failure, Hello, Op, Welcome};

/// A protected process, as far as one can be without a GPU.
struct Program(Client, Welcome);

impl Program {
    fn attach(stream: UnixStream) -> Result<Self, Error> {
        let hello = Hello {
            classes: !1 >> 28,
            mode: None,
        };
        Client::greet(stream, &hello, None).map(|(client, welcome)| Self(client, welcome))
    }

    fn allocate(&mut self, base: u64, size: u64) -> Result<(), Failure> {
        let allocated = Op::Allocated(Allocation {
            gpu: [0x11; 16],
            base,
            size,
        });
        let answer = self.0.ask(&[Op::Admit { bytes: size }, allocated], None);
        answer.unwrap().map(drop)
    }

    /// Reports a finding that `address` tells from others. The inner `Ok` acknowledges it.
    fn report(&mut self, address: u64) -> Result<Result<(), Failure>, Error> {
        self.report_with(address, "")
    }

    fn report_with(&mut self, address: u64, note: &str) -> Result<Result<(), Failure>, Error> {
        let finding = Finding {
            notes: vec![note.to_owned()],
            address: Some(address),
            pid: 1,
            ..Finding::new(Kind::UseAfterFree, Detector::ExactCheck)
        };
        let op = Op::Finding(serde_json::to_string(&finding).unwrap());
        Ok(self.0.ask(&[op], None)?.map(drop))
    }
}

/// Runs `work` on a thread that is the user `uid`, in `groups` besides the group of that number.
fn as_user<T: Send>(uid: u32, groups: &[u32], work: impl FnOnce() -> T + Send) -> T {
    let switch_and_work = || {
        // SAFETY: `groups` is valid for its length. Unlike libc's, these calls change one thread.
        let results = unsafe {
            [
                libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()),
                libc::syscall(libc::SYS_setresgid, uid, uid, uid),
                libc::syscall(libc::SYS_setresuid, uid, uid, uid),
            ]
        };
        assert_eq!(results, [0; 3], "this test needs root");
        work()
    };
    thread::scope(|scope| scope.spawn(switch_and_work).join().unwrap())
}

/// A wrapper under which `script` changes mounts that only the daemon sees. It ends in `exec "$@"`.
fn with_own_mounts(script: &str) -> [&str; 6] {
    ["unshare", "--mount", "sh", "-ec", script, "sh"]
}
