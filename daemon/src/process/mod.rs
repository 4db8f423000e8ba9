//! From a pid to the person and job behind it.

mod cgroup;
mod roster;

use std::fs::{self, File};
use std::io::Read;
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use gpusafe_control::Actor;
use nix::unistd::{Uid, User};

pub use roster::Roster;

use crate::accounts::Counter;

const MAX_COMMAND_BYTES: usize = 512;
const COMMAND_TIME: Duration = Duration::from_millis(250);
const MAX_COMMAND_READS: usize = 64;
/// `USER_HZ` is 100 wherever NVIDIA's driver runs.
const TICK_MS: u64 = 10;

/// A process at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Without the user's name, which may take a trip over the network.
    pub actor: Actor,
    /// Since boot. With the pid, it tells one process from all others.
    started_ms: u64,
    /// False for one that is exiting, and has given up its command line and cgroups.
    whole: bool,
}

/// The process or thread `pid`, unless it is gone.
pub fn inspect(pid: u32) -> Option<Snapshot> {
    let read = |name| {
        let bytes = fs::read(format!("/proc/{pid}/{name}")).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    let stat = read("stat")?;
    let (name, started_ms) = name_and_start(&stat)?;
    let status = read("status")?;
    let numbers = |key: &str| -> Vec<u32> {
        let line = status.lines().find_map(|line| line.strip_prefix(key));
        let words = line.unwrap_or_default().split_whitespace();
        words.flat_map(str::parse).collect()
    };
    let place = cgroup::parse(&read("cgroup").unwrap_or_default());
    let command = command_line(pid);
    // The files are all of one process only if the pid has not passed to another meanwhile.
    (name_and_start(&read("stat")?)?.1 == started_ms).then(|| Snapshot {
        started_ms,
        whole: command.is_some(),
        actor: Actor {
            pid: Some(pid),
            namespace_pid: numbers("NStgid:").into_iter().skip(1).next_back(),
            // The effective one, as a socket gives it.
            uid: numbers("Uid:").get(1).copied(),
            command: command.or_else(|| Some(name.to_owned())),
            ..place
        },
    })
}

pub fn with_user_name(actor: Actor) -> Actor {
    let user = actor.uid.map(|uid| User::from_uid(Uid::from_raw(uid)));
    Actor {
        user: user.and_then(|found| Some(found.ok()??.name)),
        ..actor
    }
}

/// `bytes` as text, cut to `limit` with a mark if they are more.
pub fn shorten(bytes: &[u8], limit: usize) -> String {
    if bytes.len() <= limit {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    // Leaves room for the mark, and for the stand-in of a character that is cut.
    format!("{}...", String::from_utf8_lossy(&bytes[..limit - 6]))
}

/// The name stands in brackets and may hold anything, brackets included.
fn name_and_start(stat: &str) -> Option<(&str, u64)> {
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let ticks: u64 = rest.split_whitespace().nth(19)?.parse().ok()?;
    Some((name, ticks * TICK_MS))
}

/// This is read from the process's own memory, so the process can make the read hang.
fn command_line(pid: u32) -> Option<String> {
    static READS: LazyLock<Counter> = LazyLock::new(Counter::default);
    let slot = READS.take(MAX_COMMAND_READS)?;
    let (sender, receiver) = mpsc::channel();
    let read = move || {
        let (_slot, mut bytes) = (slot, Vec::new());
        let file = File::open(format!("/proc/{pid}/cmdline")).ok()?;
        (file
            .take(MAX_COMMAND_BYTES as u64 + 1)
            .read_to_end(&mut bytes))
        .ok()?;
        sender.send(bytes).ok()
    };
    thread::Builder::new().spawn(read).ok()?;
    let line = shorten(
        &receiver.recv_timeout(COMMAND_TIME).ok()?,
        MAX_COMMAND_BYTES,
    );
    Some(line.trim_end_matches('\0').replace('\0', " ")).filter(|line| !line.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        let stat = "5 (a) R 1 (b) S 1 1 1 0 -1 4 0 0 0 0 0 0 0 0 20 0 1 0 77 9";
        assert_eq!(name_and_start(stat), Some(("a) R 1 (b", 770)));
    }
}
