//! The one connection that writes, and what it does about a full disk and a lost or damaged file.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::fcntl::Flock;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};
use tracing::error;

use super::folder::{FileId, Folder, was_there};
use super::read::Readers;
use super::salvage::{self, Tally};
use super::{Batch, Retention, reserve, schema, sqlite_code};

/// Events that one transaction deletes on a full disk. It takes fewer if those do not fit.
const SHRINK_STEP: u64 = 256;

pub struct Writer {
    pub retention: Retention,
    pub last_write: Instant,
    folder: Folder,
    lock: Flock<File>,
    /// `None` until the file could be opened.
    open: Option<Open>,
    has_reserve: bool,
    closed: bool,
}

struct Open {
    connection: Connection,
    files: [Option<FileId>; 2],
}

impl Writer {
    pub fn new(folder: Folder, retention: Retention) -> Result<Self> {
        Ok(Self {
            retention,
            last_write: Instant::now(),
            lock: folder.lock()?,
            folder,
            open: None,
            has_reserve: false,
            closed: false,
        })
    }

    /// SQLite writes on to a file that was removed or replaced, and no restart would find that.
    pub fn needs_rebuild(&self, readers: &Readers) -> bool {
        let moved = |open: &Open| open.files != self.folder.file_ids();
        readers.met_damage() || self.open.as_ref().is_some_and(moved)
    }

    /// Calls `work` a second time if the first transaction failed for a cause that is mended.
    pub fn write<T>(
        &mut self,
        readers: &Readers,
        mut work: impl FnMut(&mut Batch<'_>) -> Result<T>,
    ) -> Result<T> {
        ensure!(!self.closed, "gpusafed is stopping");
        self.last_write = Instant::now();
        self.folder.renew(&mut self.lock)?;
        if self.needs_rebuild(readers) {
            self.rebuild(readers)?;
        }
        let result = match self.transact(&mut work) {
            Err(error) if salvage::is_damage(&error) => {
                readers.note_damage();
                self.rebuild(readers)?;
                self.transact(&mut work)
            }
            Err(error) if may_lack_room(&error) && self.make_room() => self.transact(&mut work),
            outcome => outcome,
        }?;
        self.has_reserve = self.has_reserve || reserve::fill(&self.folder);
        Ok(result)
    }

    /// Leaves every event in the database's own file, and refuses further writes.
    pub fn close(&mut self, readers: &Readers) -> Result<()> {
        if self.needs_rebuild(readers) {
            self.write(readers, |_| Ok(()))?;
        }
        self.closed = true;
        let _alone = readers.shut_out();
        let Some(open) = self.open.take() else {
            return Ok(());
        };
        checkpoint(&open.connection, "TRUNCATE").or_else(|_| {
            reserve::release(&self.folder);
            checkpoint(&open.connection, "TRUNCATE")
        })
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        let open = match &mut self.open {
            Some(open) => open,
            closed => {
                let connection = schema::open(&self.folder.database(), "WAL")?;
                // The first read makes the write-ahead log.
                connection.query_row("SELECT change FROM state", [], |_| Ok(()))?;
                let files = self.folder.file_ids();
                closed.insert(Open { connection, files })
            }
        };
        Ok(&mut open.connection)
    }

    fn transact<T>(&mut self, work: impl FnOnce(&mut Batch<'_>) -> Result<T>) -> Result<T> {
        let retention = self.retention;
        let mut batch = Batch::begin(self.connection()?)?;
        let result = work(&mut batch)?;
        batch.commit(retention, u64::MAX)?;
        Ok(result)
    }

    /// Spends the reserve, if that can open the file or shrink it. True if it did.
    fn make_room(&mut self) -> bool {
        let is_kept = |open: &Open| {
            !self
                .retention
                .is_exceeded(&open.connection)
                .unwrap_or(false)
        };
        if self.open.as_ref().is_some_and(is_kept) {
            return false;
        }
        reserve::release(&self.folder);
        let shrunk = self.shrink();
        self.has_reserve = reserve::fill(&self.folder);
        shrunk.is_ok()
    }

    /// Deleting writes to the log first, so each step is merged before the next takes its room.
    fn shrink(&mut self) -> Result<()> {
        let (retention, mut step) = (self.retention, SHRINK_STEP);
        let connection = self.connection()?;
        while retention.is_exceeded(connection)? {
            checkpoint(connection, "RESTART")?;
            match Batch::begin(connection).and_then(|batch| batch.commit(retention, step)) {
                Ok(0) => break,
                Ok(_) => {}
                Err(_) if step > 1 => step /= 2,
                Err(error) => return Err(error),
            }
        }
        checkpoint(connection, "TRUNCATE")
    }

    /// Copies what can be read to a new file. Whatever has the database's name is kept.
    fn rebuild(&mut self, readers: &Readers) -> Result<()> {
        let fault = match readers.met_damage() {
            true => "is damaged",
            false => "was removed or replaced",
        };
        let tally = self.write_draft().inspect_err(|_| {
            let _ = fs::remove_file(self.folder.draft());
        });
        let Tally { copied, expected } =
            tally.with_context(|| format!("the file {fault}, and cannot be rebuilt"))?;

        let alone = readers.shut_out();
        let old = self.open.take();
        let installed = self.folder.install_draft();
        // If the new file is removed before it is open, only the old connection has the events.
        if (installed.is_err() || self.connection().is_err()) && !self.folder.database().exists() {
            self.open = old;
        }
        let kept = installed?;
        readers.forget_damage();
        drop(alone);
        self.has_reserve = false;

        let expected = expected.map_or("an unknown number of".into(), |it| it.to_string());
        let kept = kept.map(|path| format!(", and the old file is kept as {}", path.display()));
        error!(
            "{} {fault}; {copied} of {expected} events were copied to a new one{}",
            self.folder.database().display(),
            kept.unwrap_or_default()
        );
        Ok(())
    }

    fn write_draft(&self) -> Result<Tally> {
        let (database, draft) = (self.folder.database(), self.folder.draft());
        was_there(fs::remove_file(&draft))?;
        // Each write tries again, and must not fill the disk only to fail.
        let needed = fs::metadata(&database).map_or(0, |file| file.len());
        if self.folder.disk().is_some_and(|disk| disk.free < needed) {
            return Err(io::Error::from(ErrorKind::StorageFull).into());
        }
        let source = match &self.open {
            Some(open) => &open.connection,
            None => &Connection::open(database)?,
        };
        // The file stays as it was found, for whoever wants to recover more.
        source.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        salvage::copy(source, &draft)
    }
}

/// Merges the write-ahead log into the database.
fn checkpoint(connection: &Connection, mode: &str) -> Result<()> {
    let pragma = format!("PRAGMA wal_checkpoint({mode})");
    let busy: bool = connection.query_row(&pragma, [], |row| row.get(0))?;
    ensure!(!busy, "another program has the file open");
    Ok(())
}

/// SQLite calls a full disk by several names, depending on the file that could not grow.
fn may_lack_room(error: &anyhow::Error) -> bool {
    use ErrorCode::{CannotOpen, DiskFull, SystemIoFailure};
    matches!(
        sqlite_code(error),
        Some(CannotOpen | DiskFull | SystemIoFailure)
    )
}
