//! The log of Xids.
//!
//! The shim hears every Xid, but only the kernel log names the process, so both are read and an Xid
//! that both give counts once. How far each has been read is stored in the same transaction as the
//! events, which is why a restart neither misses nor doubles any.
//!
//! Xids are logged and counted whether or not they can be stored. If even the cursor cannot be
//! read, the sources are read from their starts, and what the store held is taken out later.

mod attribution;
mod fold;
mod input;
mod kernel_log;
mod ring;
mod rotation;
mod stamp;
mod twins;

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpusafe_control::Source;
use gpusafe_report::counted;
use gpusafe_report::xid::{Line, Xid};
use nix::poll::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::server::Server;
use crate::{clock, deadline, spawn_vital};
use attribution::Attribution;
use fold::Folds;
use input::Found;
use kernel_log::{KernelLog, Progress};
use ring::Ring;
use stamp::When;
use twins::Twins;

/// How long Xids gather before they are stored, and how often a plain file is looked at.
const TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// How often the cursor is stored while no Xids come.
const CURSOR_INTERVAL: Duration = Duration::from_secs(60);
/// How long a stop waits for the last Xids to be stored.
const STOP_TIME: Duration = Duration::from_secs(10);

/// An Xid as one source gave it.
pub struct Sighting {
    xid: Xid,
    source: Source,
    when: When,
    /// `None` if the source cannot give it again.
    place: Option<Place>,
}

/// Where in its source an Xid stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Record(u64),
    Byte { inode: u64, start: u64 },
    Ring { instance: u64, sequence: u64 },
}

/// All that is needed to go on where the last daemon stopped.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Cursor {
    boot_id: String,
    #[serde(flatten)]
    log: Progress,
    ring: Option<ring::Position>,
    twins: Twins,
}

/// The running reader.
pub struct Handle {
    stopping: Arc<AtomicBool>,
    ended: Receiver<()>,
}

impl Handle {
    /// Has it store what it has read, which a pipe would not give again.
    pub fn stop(self) {
        self.stopping.store(true, Ordering::Relaxed);
        let _ = self.ended.recv_timeout(STOP_TIME);
    }
}

/// Starts the threads that read Xids and admit callers of the shim.
pub fn start(kernel_log: &Path, shim: &Path, server: &Arc<Server>) -> Result<Handle> {
    let mut reader = Reader {
        log: KernelLog::new(kernel_log),
        ring: Ring::start(shim, server)?,
        attribution: Attribution::start()?,
        folds: Folds::default(),
        cursor: Cursor {
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            ..Cursor::default()
        },
        server: Arc::clone(server),
    };
    reader.publish(0);
    let (stopping, (running, ended)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let asked = Arc::clone(&stopping);
    spawn_vital("xids", move || {
        reader.run(&asked);
        drop(running);
    })?;
    Ok(Handle { stopping, ended })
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
    fn run(&mut self, stopping: &AtomicBool) {
        match self.stored_cursor() {
            Ok(cursor) => {
                self.log.resume(&cursor.log);
                self.cursor = cursor;
            }
            Err(_) => self.folds.note_places(),
        }
        let (mut stored, mut stored_at) = (self.cursor.clone(), Instant::now());
        let mut save_at = None;
        loop {
            let is_last = stopping.load(Ordering::Relaxed);
            let heard = !self.folds.is_full() && self.read();
            // The next daemon must know the files that were being read, or it cannot find them.
            let is_stale = stored != self.cursor
                && (is_last
                    || stored_at.elapsed() > CURSOR_INTERVAL
                    || stored.log.files() != self.cursor.log.files());
            if heard || is_stale || self.folds.notes_places() {
                save_at.get_or_insert(Instant::now() + TICK);
            }
            let due = self.folds.must_be_saved()
                || save_at.is_some_and(|time| is_last || time <= Instant::now());
            let mut logged = 0;
            if due {
                save_at = self.save().err().map(|_| Instant::now() + IDLE_TICK);
                self.folds.store_is_down = save_at.is_some();
                if save_at.is_none() {
                    (stored, stored_at) = (self.cursor.clone(), Instant::now());
                }
                logged = self.folds.count(&self.server.metrics);
            }
            if due || save_at.is_none() {
                self.folds.log_and_close(self.log.is_at_end());
            }
            self.publish(logged);
            if is_last {
                return;
            }
            self.wait(save_at.is_some());
        }
    }

    /// What holds of it in this boot.
    fn stored_cursor(&self) -> Result<Cursor> {
        let text = self.server.store.xid_cursor()?.unwrap_or_default();
        let mut cursor: Cursor = serde_json::from_str(&text).unwrap_or_default();
        if cursor.boot_id != self.cursor.boot_id {
            cursor.log.forget_boot();
            cursor = Cursor {
                boot_id: self.cursor.boot_id.clone(),
                log: cursor.log,
                ..Cursor::default()
            };
        }
        Ok(cursor)
    }

    /// Takes a bounded number of records from each source. True if there was an Xid among them.
    fn read(&mut self) -> bool {
        let mut sightings = Vec::new();
        self.log.read(|Found { line, when, place }| match line {
            Line::Gpu { pci, uuid } => self.attribution.learn_gpu(pci, Some(uuid)),
            Line::Xid(xid) => sightings.push(Sighting {
                xid,
                source: Source::KernelLog,
                when,
                place,
            }),
        });
        self.cursor.log = self.log.progress();
        sightings.extend(self.ring.read(&mut self.cursor.ring, self.log.is_at_end()));
        let (heard, now_ms) = (!sightings.is_empty(), clock::boot_ms());
        for mut sighting in sightings {
            sighting.xid.pid = sighting.xid.pid.filter(|_| self.log.pids_are_ours());
            if self.cursor.twins.is_first(&sighting, now_ms) {
                self.folds.add(&sighting, &mut self.attribution);
            }
        }
        heard
    }

    fn save(&mut self) -> Result<()> {
        if self.folds.notes_places() {
            let Cursor { log, ring, .. } = self.stored_cursor()?;
            let log = self.log.resume_rotated(&log);
            self.cursor.log = self.log.progress();
            self.folds.take_out(move |place| {
                log.is_past(place) || ring.is_some_and(|ring| ring.is_past(place))
            });
        }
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
                warn!("the {source} lost {} unread", counted(lost, "record"));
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

#[cfg(test)]
impl Sighting {
    fn of(xid: Xid, source: Source, boot_ms: u64) -> Self {
        let when = When {
            wall_ms: boot_ms,
            boot_ms: Some(boot_ms),
        };
        Self {
            xid,
            source,
            when,
            place: None,
        }
    }
}
