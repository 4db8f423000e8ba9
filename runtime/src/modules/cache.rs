//! Compiled modules on disk, one folder for each user.
//!
//! A file appears whole or not at all, and starts with a hash of its key and contents. Any trouble
//! with the folder means only that the module is compiled again.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use blake3::Hash;
use nix::fcntl::{Flock, FlockArg};

/// Above this, the files used longest ago are deleted.
const MOST_BYTES: u64 = 4 << 30;
/// How long to wait for another process that compiles the same module.
const PATIENCE: Duration = Duration::from_secs(120);
const EXTENSION: &str = "module";

pub struct Cache {
    folder: PathBuf,
    most_bytes: u64,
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
            most_bytes: MOST_BYTES,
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

    pub fn read(&self, key: &Hash) -> Option<Vec<u8>> {
        let mut file = File::open(self.path(key, EXTENSION)).ok()?;
        file.metadata().ok().filter(is_private)?;
        let (mut seal, mut contents) = ([0; blake3::OUT_LEN], Vec::new());
        io::Read::read_exact(&mut file, &mut seal).ok()?;
        io::Read::read_to_end(&mut file, &mut contents).ok()?;
        let _ = file.set_modified(SystemTime::now());
        (blake3::keyed_hash(key.as_bytes(), &contents) == seal).then_some(contents)
    }

    pub fn write(&self, key: &Hash, contents: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(blake3::keyed_hash(key.as_bytes(), contents).as_bytes())?;
        file.write_all(contents)?;
        file.persist(self.path(key, EXTENSION))?;
        self.prune()
    }

    /// Waits until no other process is compiling `key`, so that the ranks of a job do it once.
    pub fn turn(&self, key: &Hash) -> Option<Turn> {
        let path = self.path(key, "lock");
        let (mut file, start) = (File::create(&path).ok()?, Instant::now());
        loop {
            match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
                Ok(lock) => return Some(Turn { path, _lock: lock }),
                Err((again, nix::Error::EWOULDBLOCK)) if start.elapsed() < PATIENCE => file = again,
                Err(_) => return None,
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn prune(&self) -> io::Result<()> {
        let paths = fs::read_dir(&self.folder)?
            .flatten()
            .map(|entry| entry.path());
        let ours = paths.filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == EXTENSION)
                && path
                    .file_stem()
                    .is_some_and(|stem| Hash::from_hex(stem.as_encoded_bytes()).is_ok())
        });
        let mut files: Vec<_> = ours
            .filter_map(|path| Some((path.metadata().ok()?, path)))
            .collect();
        files.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.modified().ok()));
        let mut total = 0;
        for (metadata, path) in files {
            total += metadata.len();
            if total > self.most_bytes {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == nix::unistd::geteuid().as_raw() && metadata.mode() & 0o002 == 0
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
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn cache(folder: &Path) -> Cache {
        Cache::locate(Some(&folder.join("cache"))).unwrap()
    }

    #[test]
    fn damaged_and_misplaced_files_are_misses() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache(folder.path());
        let (key, other) = (blake3::hash(b"a"), blake3::hash(b"b"));
        cache.open().unwrap().write(&key, b"code").unwrap();
        assert_eq!(cache.read(&key).unwrap(), b"code");

        let path = cache.path(&key, EXTENSION);
        fs::copy(&path, cache.path(&other, EXTENSION)).unwrap();
        assert_eq!(cache.read(&other), None);
        let whole = fs::read(&path).unwrap();
        for length in [0, 10, whole.len() - 1] {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(cache.read(&key), None);
        }
    }

    #[test]
    fn a_folder_that_others_can_write_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache(folder.path());
        cache.open().unwrap();
        fs::set_permissions(&cache.folder, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(
            cache
                .open()
                .err()
                .unwrap()
                .to_string()
                .contains("other users can write there")
        );
    }

    #[test]
    fn pruning_drops_the_least_recently_used_and_only_its_own_files() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache {
            most_bytes: 300,
            ..cache(folder.path())
        };
        fs::write(cache.open().unwrap().folder.join("notes.module"), [0; 1000]).unwrap();
        let keys = [b"a", b"b", b"c"].map(|name| blake3::hash(name));
        for (age, key) in [(1, keys[0]), (2, keys[1])] {
            cache.write(&key, &[0; 100]).unwrap();
            let file = File::open(cache.path(&key, EXTENSION)).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(age * 100))
                .unwrap();
        }
        cache.write(&keys[2], &[0; 100]).unwrap();
        assert_eq!(
            keys.map(|key| cache.read(&key).is_some()),
            [true, false, true]
        );
        assert!(cache.folder.join("notes.module").exists());
    }

    #[test]
    fn concurrent_writers_never_show_a_reader_half_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (cache(folder.path()), blake3::hash(b"a"));
        cache.open().unwrap().write(&key, &[0; 50_000]).unwrap();
        std::thread::scope(|scope| {
            for byte in 0..4 {
                let cache = &cache;
                scope.spawn(move || {
                    for _ in 0..20 {
                        cache.write(&key, &[byte; 50_000]).unwrap();
                        assert_eq!(cache.read(&key).unwrap().len(), 50_000);
                    }
                });
            }
        });
    }
}
