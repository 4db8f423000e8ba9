//! The log of Xids.
//!
//! The shim hears every Xid, but only the kernel log names the process, so both are read and an Xid
//! that both give counts once. How far each has been read is stored in the same transaction as the
//! events, which is why a restart neither misses nor doubles any.

mod attribution;
mod fold;
mod kernel_log;
mod ring;
mod twins;

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpusafe_control::Source;
use gpusafe_report::xid::{Line, Xid};
use nix::poll::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::server::Server;
use crate::{clock, deadline, spawn_vital};
use attribution::Attribution;
use fold::Folds;
use kernel_log::KernelLog;
use ring::Ring;
use twins::Twins;

/// How long Xids gather before they are stored, and how often a plain file is looked at.
const TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// How often the cursor is stored while no Xids come.
const CURSOR_INTERVAL: Duration = Duration::from_secs(60);

/// An Xid as one source gave it.
pub struct Sighting {
    xid: Xid,
    source: Source,
    /// When it happened, by [`clock::boot_ms`].
    boot_ms: u64,
}

/// All that is needed to go on where the last daemon stopped.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Cursor {
    boot_id: String,
    log: Option<kernel_log::Position>,
    ring: Option<ring::Position>,
    twins: Twins,
}

/// Starts the threads that read Xids and admit callers of the shim.
pub fn start(kernel_log: &Path, shim: &Path, server: &Arc<Server>) -> Result<()> {
    let mut reader = Reader {
        log: KernelLog::new(kernel_log),
        ring: Ring::start(shim, server)?,
        attribution: Attribution::start()?,
        folds: Folds::default(),
        cursor: Cursor::default(),
        server: Arc::clone(server),
    };
    reader.publish(0);
    spawn_vital("xids", move || reader.run())
}

struct Reader {
    log: KernelLog,
    ring: Ring,
    attribution: Attribution,
    folds: Folds,
    cursor: Cursor,
    server: Arc<Server>,
}

impl Reader {
    fn run(&mut self) {
        self.cursor = self.stored_cursor();
        let (mut stored, mut stored_at) = (self.cursor.clone(), Instant::now());
        let mut save_at = None;
        loop {
            // With nowhere to put them, further Xids wait in the kernel.
            let heard = !self.folds.is_full() && self.read();
            if heard || stored_at.elapsed() > CURSOR_INTERVAL && stored != self.cursor {
                save_at.get_or_insert(Instant::now() + TICK);
            }
            let due = self.folds.is_full() || save_at.is_some_and(|time| time <= Instant::now());
            let mut logged = 0;
            if due {
                save_at = self.save().err().map(|_| Instant::now() + IDLE_TICK);
                if save_at.is_none() {
                    (stored, stored_at) = (self.cursor.clone(), Instant::now());
                }
                logged = self.folds.count(&self.server.metrics);
            }
            if due || save_at.is_none() {
                self.folds.log_and_close(self.log.is_at_end());
            }
            self.publish(logged);
            self.wait(save_at.is_some());
        }
    }

    /// Waits for the store, since reading without the cursor would double what it holds.
    fn stored_cursor(&self) -> Cursor {
        let text = loop {
            match self.server.store.xid_cursor() {
                Ok(text) => break text.unwrap_or_default(),
                Err(_) => thread::sleep(IDLE_TICK),
            }
        };
        let cursor: Cursor = serde_json::from_str(&text).unwrap_or_default();
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        if cursor.boot_id == boot_id {
            return cursor;
        }
        Cursor {
            boot_id,
            log: cursor.log.filter(kernel_log::Position::outlives_boot),
            ..Cursor::default()
        }
    }

    /// Takes a bounded number of records from each source. True if there was an Xid among them.
    fn read(&mut self) -> bool {
        let mut sightings = Vec::new();
        self.log
            .read(&mut self.cursor.log, |line, boot_ms| match line {
                Line::Gpu { pci, uuid } => self.attribution.learn_gpu(pci, Some(uuid)),
                Line::Xid(xid) => sightings.push(Sighting {
                    xid,
                    source: Source::KernelLog,
                    boot_ms,
                }),
            });
        sightings.extend(self.ring.read(&mut self.cursor.ring, self.log.is_at_end()));
        let now_ms = clock::boot_ms();
        let boot_time_ms = clock::wall_ms().saturating_sub(now_ms);
        let heard = !sightings.is_empty();
        for mut sighting in sightings {
            sighting.xid.pid = sighting.xid.pid.filter(|_| self.log.pids_are_ours());
            if self.cursor.twins.is_first(&sighting, now_ms) {
                let time_ms = boot_time_ms + sighting.boot_ms;
                self.folds.add(&sighting, time_ms, &mut self.attribution);
            }
        }
        heard
    }

    fn save(&mut self) -> Result<()> {
        let cursor = serde_json::to_string(&self.cursor)?;
        self.folds.save(&self.server.store, &cursor)
    }

    /// Brings `status` up to date, and logs what has changed for the worse.
    fn publish(&self, logged: u64) {
        let before = self.server.xids.lock().clone();
        let now = gpusafe_control::XidLog {
            shim: self.ring.hears(),
            kernel_log: self.log.is_open(),
            problems: self
                .log
                .problem()
                .into_iter()
                .chain(self.ring.problem())
                .collect(),
            logged: before.logged + logged,
            lost_by_shim: self.ring.lost,
            lost_by_kernel_log: self.log.lost,
        };
        for problem in now
            .problems
            .iter()
            .filter(|it| !before.problems.contains(it))
        {
            warn!("{}", gpusafe_report::escape(problem));
        }
        for (source, lost) in [
            ("kernel log", self.log.lost - before.lost_by_kernel_log),
            ("shim", self.ring.lost - before.lost_by_shim),
        ] {
            if lost > 0 {
                warn!("the {source} overwrote {lost} records before they were read");
            }
        }
        *self.server.xids.lock() = now;
    }

    fn wait(&self, unsaved: bool) {
        if self.folds.is_full() {
            return thread::sleep(IDLE_TICK);
        }
        if self.log.is_at_end() {
            let sources = [self.log.descriptor(), self.ring.descriptor()];
            let soon = unsaved || self.log.must_be_polled() || self.ring.is_holding();
            let readable = |source| PollFd::new(source, PollFlags::POLLIN);
            let mut sources: Vec<_> = sources.into_iter().flatten().map(readable).collect();
            deadline::wait(&mut sources, if soon { TICK } else { IDLE_TICK });
        }
    }
}
