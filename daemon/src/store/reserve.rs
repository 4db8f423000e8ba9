//! Disk space that is held back, since SQLite needs some even to delete.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::posix_fallocate;

use super::folder::Folder;

/// Enough to merge the write-ahead log, and then to write one step of deletions.
const BYTES: u64 = 8 << 20;
const STEP_BYTES: u32 = 64 << 10;

/// Takes as much of the reserve as the disk has room for. True if that is all of it.
pub fn fill(folder: &Folder) -> bool {
    let wanted = folder.disk().map_or(BYTES, |disk| BYTES.min(disk.size / 4));
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options.open(folder.reserve()).is_ok_and(|file| {
        let held = file.metadata().map_or(0, |file| file.len());
        let mut steps = (held.cast_signed()..wanted.cast_signed()).step_by(STEP_BYTES as usize);
        steps.all(|start| posix_fallocate(&file, start, STEP_BYTES.into()).is_ok())
    })
}

pub fn release(folder: &Folder) {
    // Without a reserve, the caller makes do with the room that there is.
    let _ = fs::remove_file(folder.reserve());
}
