//! One open source of the kernel's lines: `/dev/kmsg`, a file or a pipe.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Instant;

use gpusafe_report::xid::Line;
use serde::{Deserialize, Serialize};

use super::Place;
use super::stamp::{Arrival, Now, When, record};

const LINES_PER_READ: usize = 2048;
/// The rest of a longer line is dropped. The kernel's own are shorter.
const MAX_LINE_BYTES: usize = 8 << 10;
/// A file is known by this much of its start, since inode numbers are reused.
const HEAD_BYTES: u64 = 128;
/// Linux numbers the inodes of namespaces from here on, except those of the host.
const LATER_NAMESPACES: u64 = 0xF000_0000;

/// What to read next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Position {
    /// The record of the device with this sequence number.
    Record(u64),
    /// A place in a file.
    Byte {
        inode: u64,
        head: Vec<u8>,
        offset: u64,
    },
}

impl Position {
    pub fn inode(&self) -> Option<u64> {
        match self {
            Self::Record(_) => None,
            Self::Byte { inode, .. } => Some(*inode),
        }
    }

    /// Whether the line at `place` has been read.
    pub fn is_past(&self, place: Place) -> bool {
        match (self, place) {
            (Self::Record(next), Place::Record(sequence)) => sequence < *next,
            (Self::Byte { inode, offset, .. }, Place::Byte { inode: file, start }) => {
                file == *inode && start < *offset
            }
            _ => false,
        }
    }
}

/// A line of the driver's.
pub struct Found {
    pub line: Line,
    pub when: When,
    /// `None` in a pipe, which gives each line once.
    pub place: Option<Place>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Device,
    File,
    Pipe,
}

pub struct Input {
    reader: BufReader<File>,
    kind: Kind,
    /// The line so far, and its length before it was cut.
    line: Vec<u8>,
    line_bytes: u64,
    /// Until the first end, lines are old.
    backlog: bool,
    /// `None` in a pipe, and in the device before its first record.
    pub position: Option<Position>,
    /// When it was opened or rotated, or last gave a line.
    pub last_line: Instant,
    pub at_end: bool,
    /// At the end, `poll` would not wait: it is a plain file, or no one is writing.
    pub always_ready: bool,
    /// The kernel logs the pids of the host, which mean nothing in a container.
    pub pids_are_ours: bool,
}

impl Input {
    /// Opens `path` at its start.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        let kind = match file.metadata()?.file_type() {
            kind if kind.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            kind if kind.is_char_device() => Kind::Device,
            kind if kind.is_file() => Kind::File,
            _ => Kind::Pipe,
        };
        let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino());
        Ok(Self {
            position: (kind == Kind::File)
                .then(|| position_in(&file, 0))
                .transpose()?,
            reader: BufReader::with_capacity(64 << 10, file),
            kind,
            line: Vec::new(),
            line_bytes: 0,
            backlog: true,
            last_line: Instant::now(),
            at_end: false,
            always_ready: false,
            pids_are_ours: kind != Kind::Device || namespace < LATER_NAMESPACES,
        })
    }

    /// Starts the wait for late lines.
    pub fn rotated_now(mut self) -> Self {
        self.last_line = Instant::now();
        self
    }

    pub fn file(&self) -> &File {
        self.reader.get_ref()
    }

    /// That of a plain file.
    pub fn inode(&self) -> Option<u64> {
        self.position.as_ref()?.inode()
    }

    /// Whether `position` lies in this very source.
    pub fn holds(&self, position: &Position) -> bool {
        match position {
            Position::Record(_) => self.kind == Kind::Device,
            Position::Byte { .. } => self.inode() == position.inode() && self.is_copy_of(position),
        }
    }

    /// Whether this file starts as that of `position` did, and reaches as far.
    pub fn is_copy_of(&self, position: &Position) -> bool {
        let Position::Byte { head, offset, .. } = position else {
            return false;
        };
        self.file().metadata().is_ok_and(|it| it.len() >= *offset)
            && head_of(self.file(), *offset).is_ok_and(|ours| ours == *head)
    }

    /// Skips to `position`, before the first read.
    pub fn resume(&mut self, position: &Position) -> io::Result<()> {
        self.position = Some(match *position {
            Position::Record(next) => Position::Record(next),
            Position::Byte { offset, .. } => {
                self.reader.seek(SeekFrom::Start(offset))?;
                position_in(self.file(), offset)?
            }
        });
        Ok(())
    }

    /// Reads a bounded number of lines. Returns the number of records that were overwritten.
    pub fn read(&mut self, found: &mut impl FnMut(Found)) -> io::Result<u64> {
        let (inode, mut offset) = match self.position {
            Some(Position::Byte { inode, offset, .. }) => (Some(inode), offset),
            _ => (None, 0),
        };
        let (mut lost, first) = (0, offset);
        for _ in 0..LINES_PER_READ {
            match self.finish_line() {
                Ok(whole) => self.at_end = !whole,
                // Records were overwritten. The gap in their numbers says how many.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
                Err(error) => return Err(error),
            }
            if self.at_end {
                self.backlog = false;
                break;
            }
            let text = String::from_utf8_lossy(&self.line);
            let (wanted, place) = match self.kind {
                Kind::Device => {
                    let taken = take_record(&text, &mut self.position, &mut lost);
                    (taken.is_some(), taken.map(Place::Record))
                }
                _ => (
                    true,
                    inode.map(|inode| Place::Byte {
                        inode,
                        start: offset,
                    }),
                ),
            };
            if let Some(line) = wanted.then(|| Line::parse(&text)).flatten() {
                let when = Now::read().date(&text, self.arrival());
                found(Found { line, when, place });
            }
            offset += std::mem::take(&mut self.line_bytes);
            self.line.clear();
        }
        if self.kind == Kind::File && offset > first {
            self.position = Some(position_in(self.file(), offset)?);
            self.last_line = Instant::now();
        }
        Ok(lost)
    }

    fn arrival(&self) -> Arrival {
        if !self.backlog {
            return Arrival::Live;
        }
        let file = self.inode().and_then(|_| self.file().metadata().ok());
        Arrival::Backlog {
            modified_ms: file.map(|file| modified_ns(&file) / 1_000_000),
        }
    }

    /// False if the end of the line has not been written yet.
    fn finish_line(&mut self) -> io::Result<bool> {
        loop {
            let available = match self.reader.fill_buf() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => None,
                available => Some(available?),
            };
            self.always_ready = available.is_some();
            let Some(available) = available.filter(|bytes| !bytes.is_empty()) else {
                return Ok(false);
            };
            let end = available.iter().position(|byte| *byte == b'\n');
            let part = &available[..end.unwrap_or(available.len())];
            self.line
                .extend(&part[..part.len().min(MAX_LINE_BYTES - self.line.len())]);
            let taken = part.len() + usize::from(end.is_some());
            self.line_bytes += taken as u64;
            self.reader.consume(taken);
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

/// Since the Unix epoch.
pub fn modified_ns(file: &Metadata) -> u64 {
    let time = file
        .mtime()
        .saturating_mul(1_000_000_000)
        .saturating_add(file.mtime_nsec());
    time.try_into().unwrap_or(0)
}

fn head_of(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut head = vec![0; offset.min(HEAD_BYTES) as usize];
    let read = file.read_at(&mut head, 0)?;
    head.truncate(read);
    Ok(head)
}

fn position_in(file: &File, offset: u64) -> io::Result<Position> {
    Ok(Position::Byte {
        inode: file.metadata()?.ino(),
        head: head_of(file, offset)?,
        offset,
    })
}

/// Moves `position` past a record of the device. Gives its number if it is new, and the driver's
/// own: other messages can quote what a user wrote.
fn take_record(line: &str, position: &mut Option<Position>, lost: &mut u64) -> Option<u64> {
    let (sequence, _, text) = record(line)?;
    if let Some(Position::Record(next)) = *position {
        *lost += sequence.checked_sub(next)?;
    }
    *position = Some(Position::Record(sequence + 1));
    text.starts_with("NVRM:").then_some(sequence)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_taken_once_and_gaps_are_counted() {
        let (mut position, mut lost) = (Some(Position::Record(5)), 0);
        for (line, taken) in [
            (
                "4,4,100,-;NVRM: Xid (PCI:0000:3b:00): 31, read before",
                false,
            ),
            ("4,5,100,-;NVRM: Xid (PCI:0000:3b:00): 31, new", true),
            (" SUBSYSTEM=pci", false),
            (
                "5,9,100,-;audit: name=NVRM: Xid (PCI:0000:3b:00): 79, quoted",
                false,
            ),
        ] {
            assert_eq!(
                take_record(line, &mut position, &mut lost).is_some(),
                taken,
                "{line}"
            );
        }
        assert_eq!((position, lost), (Some(Position::Record(10)), 3));
    }
}
