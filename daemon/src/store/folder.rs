//! The state folder: its lock, and the names of the files in it.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::statvfs::statvfs;

const DATABASE: &str = "events.db";
const LOG: &str = "events.db-wal";
const LOG_INDEX: &str = "events.db-shm";
const DRAFT: &str = "events.db.new";
const RESERVE: &str = "reserve";
/// A file that was set aside has this name, and then the time.
const SET_ASIDE: &str = "events.db.kept-";
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// Tells a file from another that has taken its name.
#[derive(Clone, Copy, PartialEq)]
pub struct FileId(u64, u64);

impl From<Metadata> for FileId {
    fn from(file: Metadata) -> Self {
        Self(file.dev(), file.ino())
    }
}

/// The size of a file system, and what is left of it, in bytes.
pub struct Disk {
    pub size: u64,
    pub free: u64,
}

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn database(&self) -> PathBuf {
        self.0.join(DATABASE)
    }

    pub fn draft(&self) -> PathBuf {
        self.0.join(DRAFT)
    }

    pub fn reserve(&self) -> PathBuf {
        self.0.join(RESERVE)
    }

    /// What now lies under the names of the two files that hold events.
    pub fn file_ids(&self) -> [Option<FileId>; 2] {
        [DATABASE, LOG].map(|name| id_of(&self.0.join(name)))
    }

    /// `None` if the file system does not say.
    pub fn disk(&self) -> Option<Disk> {
        let disk = statvfs(&self.0).ok().filter(|disk| disk.blocks() > 0)?;
        Some(Disk {
            size: disk.blocks().saturating_mul(disk.fragment_size()),
            free: disk.blocks_available().saturating_mul(disk.fragment_size()),
        })
    }

    /// Makes the folder if need be. A daemon that was just killed holds it for a moment longer.
    pub fn lock(&self) -> Result<Flock<File>> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.0)?;
        let start = Instant::now();
        loop {
            match Flock::lock(File::open(&self.0)?, FlockArg::LockExclusiveNonblock) {
                Err((_, nix::Error::EWOULDBLOCK)) => std::thread::sleep(LOCK_PATIENCE / 100),
                locked => return Ok(locked.map_err(|(_, cause)| cause)?),
            }
            ensure!(start.elapsed() < LOCK_PATIENCE, "another gpusafed uses it");
        }
    }

    /// Locks the folder anew if it is no longer the one that `lock` holds.
    pub fn renew(&self, lock: &mut Flock<File>) -> Result<()> {
        if id_of(&self.0) != Some(lock.metadata()?.into()) {
            // Under systemd the folder above is read-only, and only a restart brings this one back.
            *lock = (self.lock()).context("its folder is gone; restart gpusafed")?;
        }
        Ok(())
    }

    /// Makes the draft the database, which must be closed. Returns where the old one is kept.
    pub fn install_draft(&self) -> io::Result<Option<PathBuf>> {
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
        let [kept, kept_log] =
            ["", "-wal"].map(|end| self.0.join(format!("{SET_ASIDE}{time}{end}")));
        // With a link, a crash at any step leaves a database under the usual name.
        let existed = was_there(fs::hard_link(self.database(), &kept))?;
        was_there(match existed {
            true => fs::rename(self.0.join(LOG), kept_log),
            false => fs::remove_file(self.0.join(LOG)),
        })?;
        was_there(fs::remove_file(self.0.join(LOG_INDEX)))?;
        fs::rename(self.draft(), self.database())?;
        File::open(&self.0)?.sync_all()?;
        Ok(existed.then_some(kept))
    }

    /// The databases that were set aside, oldest first.
    pub fn set_aside(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.starts_with(SET_ASIDE) && name.ends_with('Z'))
            .map(|name| self.0.join(name).display().to_string())
            .collect();
        names.sort();
        names
    }
}

fn id_of(path: &Path) -> Option<FileId> {
    fs::metadata(path).ok().map(FileId::from)
}

/// The outcome of an operation on a file that need not exist.
pub fn was_there(outcome: io::Result<()>) -> io::Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
