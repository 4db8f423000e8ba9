//! The events, in SQLite.
//!
//! A write is on disk when it returns. One that fails, as on a full disk, changes nothing: the
//! store says why, and the daemon carries on. A file that is damaged, removed or replaced is
//! rebuilt from what can be read. Readers wait for the writer only then.

mod batch;
mod folder;
mod read;
mod recent;
mod reserve;
mod salvage;
mod schema;
#[cfg(test)]
mod tests;
mod writer;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use gpusafe_control::Event;
use parking_lot::{Condvar, Mutex};
use rusqlite::ErrorCode;
use tracing::{error, info};

pub use batch::{Batch, Retention};

use crate::one_line;
use folder::Folder;
use read::Readers;
use schema::NewerSchema;
use writer::Writer;

const MAX_EVENT_BYTES: usize = 256 << 10;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
/// With less left, any failure is put down to the disk.
const MIN_FREE_BYTES: u64 = 64 << 10;

pub struct Store {
    folder: Folder,
    /// The readers close first, so that the writer can merge the write-ahead log as it closes.
    readers: Readers,
    writer: Mutex<Writer>,
    problem: Mutex<Option<String>>,
    set_aside: Mutex<Vec<String>>,
    /// Counts the successful ones.
    writes: Mutex<u64>,
    written: Condvar,
    views: recent::Views,
}

impl Store {
    /// A full disk is a [`Store::problem`], and no error.
    pub fn open(path: &Path, retention: Retention) -> Result<Self> {
        let unusable = || format!("cannot keep events in {} (--state-dir)", path.display());
        let folder = Folder(path.to_owned());
        let store = Self {
            writer: Mutex::new(Writer::new(folder.clone(), retention).with_context(unusable)?),
            readers: Readers::new(folder.database()),
            folder,
            problem: Mutex::default(),
            set_aside: Mutex::default(),
            writes: Mutex::default(),
            written: Condvar::new(),
            views: recent::Views::default(),
        };
        match store.write(|_| Ok(())) {
            Err(error) if error.is::<NewerSchema>() => Err(error),
            _ => Ok(store),
        }
    }

    /// Afterwards the database's own file holds every event, and writes fail.
    pub fn close(&self) -> Result<()> {
        let closed = self.writer.lock().close(&self.readers);
        closed.with_context(|| format!("cannot close {}", self.folder.database().display()))
    }

    /// The files that a rebuild has replaced, until someone removes them.
    pub fn set_aside(&self) -> Vec<String> {
        self.set_aside.lock().clone()
    }

    /// Why the last write failed, if it did.
    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// Stores a client's event, and returns its id.
    pub fn append(&self, event: &Event) -> Result<u64> {
        let bytes = serde_json::to_vec(event)?.len();
        ensure!(
            bytes <= MAX_EVENT_BYTES,
            "an event has at most {MAX_EVENT_BYTES} bytes, and this one has {bytes}"
        );
        self.write(|batch| batch.insert(event))
    }

    /// Does all of `work` or none of it, then drops what retention no longer allows.
    ///
    /// `work` may be called twice.
    pub fn write<T>(&self, work: impl FnMut(&mut Batch<'_>) -> Result<T>) -> Result<T> {
        let mut writer = self.writer.lock();
        let outcome = writer.write(&self.readers, work);
        *self.set_aside.lock() = self.folder.set_aside();
        let outcome = outcome.map_err(|cause| self.explain(cause));
        let problem = outcome.as_ref().err().map(one_line);
        let previous = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        if outcome.is_ok() {
            self.refresh_views(self.writes() + 1);
            *self.writes.lock() += 1;
            self.written.notify_all();
        }
        drop(writer);
        match problem {
            _ if problem == previous => {}
            Some(problem) => error!("{problem}"),
            None => info!("events are being stored again"),
        }
        outcome
    }

    pub fn set_retention(&self, retention: Retention) {
        self.writer.lock().retention = retention;
        let _ = self.write(|_| Ok(()));
    }

    /// Lets old events expire on a quiet server, and notices when a problem has come or passed.
    pub fn tidy_if_due(&self) {
        *self.set_aside.lock() = self.folder.set_aside();
        let writer = self.writer.lock();
        let due =
            writer.last_write.elapsed() > EXPIRY_INTERVAL || writer.needs_rebuild(&self.readers);
        drop(writer);
        if due || self.problem().is_some() {
            let _ = self.write(|_| Ok(()));
        }
    }

    /// Looks for damage in the parts of the file that no one has asked for.
    pub fn check(&self) {
        // Any other fault shows in the next write.
        let _ = self.readers.read_afresh(salvage::check);
        self.tidy_if_due();
    }

    /// A number that grows with each write.
    pub fn writes(&self) -> u64 {
        *self.writes.lock()
    }

    /// Whether [`Store::writes`] has passed `seen` before `deadline`.
    pub fn wait_for_write(&self, seen: u64, deadline: Instant) -> bool {
        let mut writes = self.writes.lock();
        (self.written).wait_while_until(&mut writes, |writes| *writes == seen, deadline);
        Instant::now() < deadline
    }

    fn explain(&self, cause: anyhow::Error) -> anyhow::Error {
        let is_full = |error: &io::Error| error.kind() == ErrorKind::StorageFull;
        let no_room = sqlite_code(&cause) == Some(ErrorCode::DiskFull)
            || cause.downcast_ref().is_some_and(is_full)
            || self
                .folder
                .disk()
                .is_some_and(|it| it.free < MIN_FREE_BYTES);
        let cause = match (
            no_room && !cause.is::<NewerSchema>(),
            self.readers.met_damage(),
        ) {
            (true, true) => anyhow!("the file is damaged, and the disk has no room for a copy"),
            (true, false) => anyhow!(
                "the disk is full; free some space there, or lower `[retention]` (allocations go \
                 on meanwhile)"
            ),
            (false, _) => cause,
        };
        cause.context(format!(
            "cannot store events in {}",
            self.folder.database().display()
        ))
    }
}

fn sqlite_code(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref::<rusqlite::Error>()?.sqlite_error_code()
}
