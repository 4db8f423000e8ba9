//! The cache in damaged, hostile and crowded folders.

use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::process::Command;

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
        max_bytes: 300,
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

/// A cache that holds `code` under the key that is given with it.
fn filled(folder: &Path) -> (Cache, Hash) {
    let (cache, key) = (cache(folder), blake3::hash(b"a"));
    cache.open().unwrap().write(&key, b"code").unwrap();
    (cache, key)
}

#[test]
fn links_pipes_and_huge_files_are_neither_followed_nor_read() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, key) = filled(folder.path());
    let elsewhere = folder.path().join("elsewhere");
    let (module, lock) = (cache.path(&key, EXTENSION), cache.path(&key, "lock"));
    fs::rename(&module, &elsewhere).unwrap();
    let plants: [&dyn Fn(&Path); 3] = [
        &|path| symlink(&elsewhere, path).unwrap(),
        &|path| nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap(),
        &|path| File::create(path).unwrap().set_len(1 << 40).unwrap(),
    ];
    for plant in plants {
        plant(&module);
        plant(&lock);
        assert!(cache.read(&key).is_none() && cache.turn(&key).is_none());
        cache.write(&key, b"new").unwrap();
        assert_eq!(cache.read(&key).unwrap(), b"new");
        fs::remove_file(&module)
            .and(fs::remove_file(&lock))
            .unwrap();
    }
    assert!(fs::read(elsewhere).unwrap().ends_with(b"code"));
}

#[test]
#[ignore = "needs root"]
fn what_another_user_or_group_could_have_written_is_refused() {
    const OTHER: u32 = 4242;
    for (user, group, mode) in [(OTHER, 0, 0o700), (0, OTHER, 0o770), (0, 0, 0o707)] {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = filled(folder.path());
        for path in [&cache.path(&key, EXTENSION), &cache.folder] {
            chown(path, Some(user), Some(group)).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
        assert!(cache.open().is_err() && cache.read(&key).is_none());
    }
}

#[test]
fn a_folder_that_cannot_be_made_is_an_error_that_names_it() {
    let folder = tempfile::NamedTempFile::new().unwrap();
    let (cache, key) = (cache(folder.path()), blake3::hash(b"a"));
    assert!(cache.open().err().unwrap().to_string().contains("/cache: "));
    assert!(cache.write(&key, b"code").is_err() && cache.turn(&key).is_none());
}

#[test]
fn a_limit_on_file_size_does_not_end_the_process() {
    if largest_file() == u64::MAX {
        // The limit binds a whole process, so this test runs again in one of its own.
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -f 1; exec "$0" "$1""#]);
        shell.arg(std::env::current_exe().unwrap());
        let output = shell.arg("a_limit_on_file_size").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"));
    }
    let folder = tempfile::tempdir().unwrap();
    let (cache, key) = filled(folder.path());
    let too_long = vec![0; largest_file().try_into().unwrap()];
    assert!(cache.write(&key, &too_long).is_err());
    assert_eq!(cache.read(&key).unwrap(), b"code");
}

#[test]
fn abandoned_drafts_are_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, key) = filled(folder.path());
    let drafts = [0, 2].map(|age| {
        let path = cache.path(&key, &format!("{age}.{DRAFT}"));
        let time = SystemTime::now() - ABANDONED * age;
        File::create(&path).unwrap().set_modified(time).unwrap();
        path
    });
    let next_run = self::cache(folder.path());
    next_run.write(&key, b"code").unwrap();
    assert_eq!(drafts.map(|path| path.exists()), [true, false]);
}
