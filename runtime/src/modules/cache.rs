//! Compiled modules on disk, one folder for each user.
//!
//! A file appears whole or not at all, and starts with a hash of its key and contents. Any trouble
//! with the folder means only that the module is compiled again.
//!
//! Whoever can write above the folder can swap it at any time. So each file is judged once it is
//! open, and no link is followed.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use blake3::Hash;
use nix::fcntl::{Flock, FlockArg};
use nix::sys::resource::{Resource, getrlimit};

/// Above this, the files used longest ago are deleted.
const MAX_BYTES: u64 = 4 << 30;
/// How long to wait for another process that compiles the same module.
const PATIENCE: Duration = Duration::from_secs(120);
/// A draft of this age was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(3600);
const EXTENSION: &str = "module";
const DRAFT: &str = "draft";

pub struct Cache {
    folder: PathBuf,
    max_bytes: u64,
    /// What this process may still write before it prunes again.
    allowance: AtomicU64,
}

impl Cache {
    /// The folder that the user named, or else the usual one.
    pub fn locate(chosen: Option<&Path>) -> Option<Self> {
        let variable = |name| {
            std::env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
        };
        let usual = || {
            Some(
                variable("XDG_CACHE_HOME")
                    .or_else(|| Some(variable("HOME")?.join(".cache")))?
                    .join("gpusafe"),
            )
        };
        Some(Self {
            folder: chosen.map(Path::to_owned).or_else(usual)?,
            max_bytes: MAX_BYTES,
            allowance: AtomicU64::new(0),
        })
    }

    /// Makes the folder, and refuses one in which another user could plant code.
    pub fn open(&self) -> io::Result<&Self> {
        let described = |error: io::Error| {
            io::Error::new(error.kind(), format!("{}: {error}", self.folder.display()))
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)
            .map_err(described)?;
        if !is_private(&fs::metadata(&self.folder).map_err(described)?) {
            return Err(described(io::Error::other("other users can write there")));
        }
        Ok(self)
    }

    fn path(&self, key: &Hash, extension: &str) -> PathBuf {
        self.folder
            .join(key.to_hex().as_str())
            .with_extension(extension)
    }

    /// Opens `path` if it is a plain file that this cache could have made. A named pipe would block.
    fn own_file(&self, path: &Path, options: &mut OpenOptions) -> Option<File> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = options.mode(0o600).custom_flags(flags).open(path).ok()?;
        let found = file.metadata().ok()?;
        (found.is_file() && found.len() <= self.max_bytes && is_private(&found)).then_some(file)
    }

    pub fn read(&self, key: &Hash) -> Option<Vec<u8>> {
        let mut file = self.own_file(&self.path(key, EXTENSION), File::options().read(true))?;
        let (mut seal, mut contents) = ([0; blake3::OUT_LEN], Vec::new());
        file.read_exact(&mut seal).ok()?;
        file.read_to_end(&mut contents).ok()?;
        let _ = file.set_modified(SystemTime::now());
        (blake3::keyed_hash(key.as_bytes(), &contents) == seal).then_some(contents)
    }

    pub fn write(&self, key: &Hash, contents: &[u8]) -> io::Result<()> {
        if (blake3::OUT_LEN + contents.len()) as u64 > largest_file() {
            return Err(io::Error::other("`ulimit -f` is too low"));
        }
        let mut file = tempfile::Builder::new()
            .prefix(&format!("{key}."))
            .suffix(&format!(".{DRAFT}"))
            .tempfile_in(&self.folder)?;
        file.write_all(blake3::keyed_hash(key.as_bytes(), contents).as_bytes())?;
        file.write_all(contents)?;
        file.persist(self.path(key, EXTENSION))?;
        // Pruning reads the whole folder, and a program may write thousands of small files.
        let spend = |left: u64| left.checked_sub(contents.len() as u64);
        if self.allowance.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            return Ok(());
        }
        self.allowance.store(self.max_bytes / 64, Relaxed);
        self.prune()
    }

    /// Waits until no other process is compiling `key`, so that the ranks of a job do it once.
    pub fn turn(&self, key: &Hash) -> Option<Turn> {
        let path = self.path(key, "lock");
        let mut file = self.own_file(&path, File::options().write(true).create(true))?;
        let start = Instant::now();
        loop {
            match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
                Ok(lock) => return Some(Turn { path, _lock: lock }),
                Err((again, nix::Error::EWOULDBLOCK)) if start.elapsed() < PATIENCE => file = again,
                Err(_) => return None,
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// The files whose names are a key and end in `extension`.
    fn list(&self, extension: &str) -> io::Result<Vec<(fs::Metadata, PathBuf)>> {
        let is_ours = |name: &str| {
            let key = name.split_once('.').map(|(key, _)| Hash::from_hex(key));
            matches!(key, Some(Ok(_))) && name.ends_with(extension)
        };
        Ok(fs::read_dir(&self.folder)?
            .flatten()
            .filter(|entry| entry.file_name().to_str().is_some_and(is_ours))
            .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())))
            .collect())
    }

    fn prune(&self) -> io::Result<()> {
        for (metadata, path) in self.list(DRAFT)? {
            if metadata.modified()?.elapsed().unwrap_or_default() > ABANDONED {
                let _ = fs::remove_file(path);
            }
        }
        let mut files = self.list(EXTENSION)?;
        files.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.modified().ok()));
        let mut total = 0;
        for (metadata, path) in files {
            total += metadata.len();
            if total > self.max_bytes {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// A group with its user's number holds that user alone, and a umask of 002 lets it write.
fn is_private(metadata: &fs::Metadata) -> bool {
    let user = nix::unistd::geteuid().as_raw();
    let others = if metadata.gid() == user { 0o002 } else { 0o022 };
    metadata.uid() == user && metadata.mode() & others == 0
}

/// A write past this size would raise `SIGXFSZ`, which ends the program.
fn largest_file() -> u64 {
    getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft)
}

/// The right to compile one module. Losing it costs time, never correctness.
pub struct Turn {
    path: PathBuf,
    _lock: Flock<File>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests;
