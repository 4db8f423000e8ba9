//! Follows the kernel log: `/dev/kmsg`, or a file or pipe to which something copies its lines.
//!
//! A file that was rotated stays open, since its writer goes on with it until told otherwise.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::Place;
use super::input::{Found, Input, Position, modified_ns};
use super::rotation::{self, Name};

/// How many rotated files are followed once they are read to their ends.
const MAX_ROTATED: usize = 4;
/// One that was deleted is followed until it has been silent this long.
const LINGER: Duration = Duration::from_secs(60);

/// How far the log has been read.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    log: Option<Position>,
    /// When that file had last been written. A rotated one that is younger came after it.
    modified_ns: Option<u64>,
    /// Oldest first.
    rotated: Vec<Position>,
}

impl Progress {
    /// The device numbers its records anew at each boot.
    pub fn forget_boot(&mut self) {
        self.log.take_if(|position| position.inode().is_none());
    }

    pub fn files(&self) -> Vec<u64> {
        self.positions().filter_map(Position::inode).collect()
    }

    pub fn is_past(&self, place: Place) -> bool {
        self.positions().any(|position| position.is_past(place))
    }

    fn positions(&self) -> impl Iterator<Item = &Position> {
        self.rotated.iter().chain(&self.log)
    }
}

pub struct KernelLog {
    path: PathBuf,
    input: io::Result<Input>,
    /// Where to go on in it, while it cannot be opened.
    pending: Option<Position>,
    modified_ns: Option<u64>,
    /// Oldest first.
    rotated: Vec<Input>,
    /// Records that the kernel overwrote before they were read, and one for each missing file.
    pub lost: u64,
}

impl KernelLog {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            input: Input::open(path),
            pending: None,
            modified_ns: None,
            rotated: Vec::new(),
            lost: 0,
        }
    }

    /// Goes on where an earlier daemon stopped, before the first read.
    pub fn resume(&mut self, progress: &Progress) {
        self.pending = self.resume_rotated(progress).log;
        self.apply_pending();
    }

    /// Opens the files of `progress` that are not open, each at its position. Returns the others.
    pub fn resume_rotated(&mut self, progress: &Progress) -> Progress {
        let is_open = |position: &Position| self.inputs().any(|input| input.holds(position));
        let (rotated, closed): (Vec<_>, Vec<_>) =
            progress.rotated.iter().cloned().partition(is_open);
        let log = progress.log.clone().filter(|position| {
            let has_the_name = position
                .inode()
                .is_none_or(|it| inode_at(&self.path) == Some(it));
            // The log may only be unreadable for now.
            is_open(position) || self.input.is_err() && has_the_name
        });
        for position in closed {
            // Each had been read to its end, and is deleted sooner or later.
            self.follow_to_rotated(&position);
        }
        self.modified_ns = progress.modified_ns;
        if let (None, Some(position @ Position::Byte { .. })) = (&log, &progress.log) {
            self.follow_or_count_gap(position);
            self.follow_skipped();
        }
        Progress {
            log,
            rotated,
            modified_ns: None,
        }
    }

    pub fn progress(&self) -> Progress {
        let current = self.input.as_ref().ok().and_then(|it| it.position.clone());
        Progress {
            log: self.pending.clone().or(current),
            modified_ns: self.modified_ns,
            rotated: Vec::from_iter(self.rotated.iter().filter_map(|it| it.position.clone())),
        }
    }

    pub fn is_open(&self) -> bool {
        self.input.is_ok()
    }

    pub fn problem(&self) -> Option<String> {
        let path = self.path.display();
        match &self.input {
            Ok(input) if input.pids_are_ours => None,
            Ok(_) => Some("Xids get no user: gpusafed is not in the host's pid namespace".into()),
            Err(cause) => Some(format!("cannot read Xids from {path}: {cause}")),
        }
    }

    pub fn pids_are_ours(&self) -> bool {
        self.inputs().all(|input| input.pids_are_ours)
    }

    pub fn is_at_end(&self) -> bool {
        self.inputs().all(|input| input.at_end)
    }

    pub fn must_be_polled(&self) -> bool {
        self.inputs().any(|input| input.always_ready)
    }

    /// Readable when there is more.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let input = self.input.as_ref().ok().filter(|it| !it.always_ready)?;
        Some(input.file().as_fd())
    }

    /// Reads a bounded number of lines, the older files' first, and gives the driver's to `found`.
    pub fn read(&mut self, mut found: impl FnMut(Found)) {
        self.notice_rotation();
        if !self.read_rotated(&mut found) {
            return;
        }
        let Ok(input) = &mut self.input else {
            return;
        };
        if let Some(file) = input.inode().and_then(|_| input.file().metadata().ok()) {
            self.modified_ns = Some(modified_ns(&file));
        }
        match input.read(&mut found) {
            Ok(lost) => self.lost += lost,
            Err(cause) => {
                self.pending = input.position.take();
                self.input = Err(cause);
            }
        }
    }

    fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.rotated.iter().chain(&self.input)
    }

    /// True if they are all at their ends.
    fn read_rotated(&mut self, found: &mut impl FnMut(Found)) -> bool {
        let mut index = 0;
        while let Some(input) = self.rotated.get_mut(index) {
            match input.read(found) {
                Ok(_) if !input.at_end => return false,
                Ok(_) => index += 1,
                Err(cause) => {
                    self.rotated.remove(index);
                    self.count_gap(&format!("a rotated file cannot be read: {cause}"));
                }
            }
        }
        self.rotated.retain(|input| {
            let has_name = input.file().metadata().is_ok_and(|file| file.nlink() > 0);
            has_name || input.last_line.elapsed() < LINGER
        });
        self.rotated
            .drain(..self.rotated.len().saturating_sub(MAX_ROTATED));
        true
    }

    fn notice_rotation(&mut self) {
        let Ok(input) = &self.input else {
            self.input = Input::open(&self.path);
            return self.apply_pending();
        };
        let Some(position @ Position::Byte { inode, .. }) = &input.position else {
            return;
        };
        let truncated = !input.holds(position);
        if !truncated && inode_at(&self.path).is_none_or(|now| now == *inode) {
            return;
        }
        let (position, was_read) = (position.clone(), input.at_end);
        let old = std::mem::replace(&mut self.input, Input::open(&self.path));
        if !truncated {
            self.rotated.extend(old.map(Input::rotated_now));
        } else if !self.follow_to_rotated(&position) && !was_read {
            self.count_gap("the file was emptied");
        }
        self.follow_skipped();
    }

    /// Moves a log that has just been opened to where it was left.
    fn apply_pending(&mut self) {
        let Ok(input) = &mut self.input else {
            return;
        };
        match self.pending.take() {
            Some(position) if input.holds(&position) => {
                if let Err(cause) = input.resume(&position) {
                    (self.input, self.pending) = (Err(cause), Some(position));
                }
            }
            Some(position @ Position::Byte { .. }) => self.follow_or_count_gap(&position),
            _ => {}
        }
    }

    fn follow_or_count_gap(&mut self, position: &Position) {
        if !self.follow_to_rotated(position) {
            self.count_gap("the file that was being read is gone");
        }
    }

    /// False if the file of `position` is nowhere to be found.
    fn follow_to_rotated(&mut self, position: &Position) -> bool {
        let found = rotation::reopen(&rotation::siblings(&self.path), position);
        found.map(|input| self.rotated.push(input)).is_some()
    }

    /// Opens the files that both began and were rotated since the log was last read.
    fn follow_skipped(&mut self) {
        let Some(since_ns) = self.modified_ns else {
            return;
        };
        let is_open = |inode| self.inputs().any(|input| input.inode() == Some(inode));
        let mut skipped = rotation::siblings(&self.path);
        skipped.retain(|it| it.modified_ns > since_ns && !is_open(it.inode));
        // A compressed file may also be one that is open still, under the name that it lost.
        let is_unlinked = |it: &&Input| it.file().metadata().is_ok_and(|file| file.nlink() == 0);
        let mut unlinked = self.rotated.iter().filter(is_unlinked).count();
        for file in skipped {
            let name = file.path.display();
            match file.name {
                Name::Other => {}
                Name::Compressed if unlinked > 0 => unlinked -= 1,
                Name::Compressed => self.count_gap(&format!("{name} was compressed")),
                Name::Rotated => match Input::open(&file.path) {
                    Ok(input) => self.rotated.push(input),
                    Err(cause) => self.count_gap(&format!("cannot read {name}: {cause}")),
                },
            }
        }
    }

    fn count_gap(&mut self, cause: &str) {
        self.lost += 1;
        let words = format!("Xids of {} may be missing: {cause}", self.path.display());
        warn!("{}", gpusafe_report::escape(&words));
    }
}

fn inode_at(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|file| file.ino())
}
