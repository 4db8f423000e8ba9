//! A memory of recent processes, since the one behind an Xid is often gone by the time it is read.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpusafe_control::Actor;
use gpusafe_uapi::nvidia::CONTROL_DEVICE;
use nix::poll::{PollFd, PollFlags};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use parking_lot::Mutex;

use super::{Snapshot, inspect};
use crate::{clock, deadline, spawn_vital};

const SCAN_INTERVAL: Duration = Duration::from_secs(1);
const SCAN_PAUSE: Duration = Duration::from_millis(50);
/// A younger process may yet change its user, its cgroup or its program.
const SETTLED_MS: u64 = 3000;
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MAX_PROCESSES: usize = 16_384;
/// How far the clock of the kernel log may lag behind that of start times.
const CLOCK_SLACK_MS: u64 = 2000;

#[derive(Default)]
pub struct Roster(Mutex<HashMap<u32, Entry>>);

struct Entry {
    snapshot: Snapshot,
    settled: bool,
    gone: Option<Instant>,
}

impl Roster {
    /// Looks for new processes every second, and whenever one opens the GPU.
    pub fn start() -> Result<Arc<Self>> {
        let roster = Arc::new(Self::default());
        let shared = Arc::clone(&roster);
        let opens = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        spawn_vital("roster", move || {
            loop {
                wait_for_open(opens.as_ref());
                shared.scan();
                thread::sleep(SCAN_PAUSE);
            }
        })?;
        Ok(roster)
    }

    /// The process that had `pid` at `boot_ms`.
    pub fn find(&self, pid: u32, boot_ms: u64) -> Option<Actor> {
        let existed = |it: &Snapshot| it.started_ms <= boot_ms.saturating_add(CLOCK_SLACK_MS);
        let remembered = self.0.lock().get(&pid).map(|it| it.snapshot.clone());
        let best = match (inspect(pid).filter(existed), remembered.filter(existed)) {
            (Some(now), Some(then)) if is_remnant(&now, &then) => Some(then),
            (now, then) => now.or(then),
        };
        best.map(|snapshot| snapshot.actor)
    }

    fn scan(&self) {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let alive: HashSet<u32> = entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        for pid in self.forget_and_choose(&alive) {
            let Some(now) = inspect(pid) else {
                continue;
            };
            let settled = clock::boot_ms() > now.started_ms + SETTLED_MS;
            let mut known = self.0.lock();
            let snapshot = match known.remove(&pid) {
                Some(then) if is_remnant(&now, &then.snapshot) => then.snapshot,
                _ => now,
            };
            known.insert(
                pid,
                Entry {
                    snapshot,
                    settled,
                    gone: None,
                },
            );
        }
    }

    /// Returns the processes that are worth a look, the newest first.
    fn forget_and_choose(&self, alive: &HashSet<u32>) -> Vec<u32> {
        let mut known = self.0.lock();
        let crowded = known.len() >= MAX_PROCESSES;
        known.retain(|pid, entry| {
            alive.contains(pid)
                || !crowded
                    && entry.gone.get_or_insert_with(Instant::now).elapsed() < REMEMBERED_FOR
        });
        let is_current = |entry: &Entry| entry.settled && entry.gone.is_none();
        let stale = alive
            .iter()
            .filter(|pid| !known.get(pid).is_some_and(is_current));
        let mut stale: Vec<_> = stale.copied().collect();
        stale.sort_unstable_by(|a, b| b.cmp(a));
        stale.truncate(MAX_PROCESSES.saturating_sub(known.len()));
        stale
    }
}

/// Whether `now` is what is left of the process that `then` saw.
fn is_remnant(now: &Snapshot, then: &Snapshot) -> bool {
    !now.whole && now.started_ms == then.started_ms
}

fn wait_for_open(opens: Option<&Inotify>) {
    let Some(opens) = opens else {
        return thread::sleep(SCAN_INTERVAL);
    };
    // The device may appear at any time. Watching it twice does no harm.
    let _ = opens.add_watch(CONTROL_DEVICE, AddWatchFlags::IN_OPEN);
    deadline::wait(
        &mut [PollFd::new(opens.as_fd(), PollFlags::POLLIN)],
        SCAN_INTERVAL,
    );
    let _ = opens.read_events();
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_is_known_after_its_end_but_not_before_its_start() {
        let mut command = Command::new("sh");
        command.args(["-c", "echo; read line"]);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let (mut child, roster) = (child.unwrap(), Roster::default());
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        roster.scan();
        child.wait().unwrap();
        roster.scan();

        let actor = roster.find(child.id(), clock::boot_ms()).unwrap();
        assert_eq!(actor.uid, Some(nix::unistd::geteuid().as_raw()));
        assert!(actor.command.unwrap().starts_with("sh"));
        assert_eq!(roster.find(child.id(), 0), None);
    }
}
