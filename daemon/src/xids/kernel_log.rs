//! Follows the kernel log: `/dev/kmsg`, or a file or pipe to which something copies its lines.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpusafe_report::xid::Line;
use serde::{Deserialize, Serialize};

use crate::clock;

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
    pub fn outlives_boot(&self) -> bool {
        matches!(self, Self::Byte { .. })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Device,
    File,
    Pipe,
}

pub struct KernelLog {
    path: PathBuf,
    input: io::Result<Input>,
    /// Records that the kernel overwrote before they were read.
    pub lost: u64,
}

struct Input {
    reader: BufReader<File>,
    kind: Kind,
    /// The line so far, and its length before it was cut.
    line: Vec<u8>,
    line_bytes: u64,
    /// Of that line in a file. `None` before the first read.
    offset: Option<u64>,
    /// Until the first end, lines are old and their own times hold.
    backlog: bool,
    at_end: bool,
    /// At the end, `poll` would not wait: it is a plain file, or no one is writing.
    always_ready: bool,
    pids_are_ours: bool,
}

impl KernelLog {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            input: Input::open(path),
            lost: 0,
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

    /// The kernel logs the pids of the host, which mean nothing in a container.
    pub fn pids_are_ours(&self) -> bool {
        !self.input.as_ref().is_ok_and(|input| !input.pids_are_ours)
    }

    pub fn is_at_end(&self) -> bool {
        !self.input.as_ref().is_ok_and(|input| !input.at_end)
    }

    pub fn must_be_polled(&self) -> bool {
        self.input.as_ref().is_ok_and(|input| input.always_ready)
    }

    /// Readable when there is more.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let input = self.input.as_ref().ok().filter(|it| !it.always_ready)?;
        Some(input.reader.get_ref().as_fd())
    }

    /// Reads a bounded number of lines from `position` on, and gives those of the driver to `found`
    /// with their times since boot.
    pub fn read(&mut self, position: &mut Option<Position>, found: impl FnMut(Line, u64)) {
        let unusable =
            (self.input.as_ref()).map_or(true, |it| it.is_replaced(&self.path, position));
        if unusable {
            self.input = Input::open(&self.path);
        }
        if let Ok(input) = &mut self.input {
            match input.read(position, found) {
                Ok(lost) => self.lost += lost,
                Err(cause) => self.input = Err(cause),
            }
        }
    }
}

impl Input {
    fn open(path: &Path) -> io::Result<Self> {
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
            reader: BufReader::with_capacity(64 << 10, file),
            kind,
            line: Vec::new(),
            line_bytes: 0,
            offset: None,
            backlog: true,
            at_end: false,
            always_ready: false,
            pids_are_ours: kind != Kind::Device || namespace < LATER_NAMESPACES,
        })
    }

    /// Whether the file has been written anew, or read to its end and rotated away.
    fn is_replaced(&self, path: &Path, position: &Option<Position>) -> bool {
        let is_other = |file: &File| offset_in(file, position.as_ref()).is_none();
        let ours = self.reader.get_ref();
        let drained = |offset| {
            ours.metadata()
                .is_ok_and(|it| it.len() <= offset + self.line_bytes)
        };
        self.kind == Kind::File
            && self.offset.is_some_and(|offset| {
                is_other(ours) || drained(offset) && File::open(path).is_ok_and(|it| is_other(&it))
            })
    }

    /// Returns the number of records lost.
    fn read(
        &mut self,
        position: &mut Option<Position>,
        mut found: impl FnMut(Line, u64),
    ) -> io::Result<u64> {
        let mut offset = self.offset.unwrap_or(0);
        if self.kind == Kind::File && self.offset.is_none() {
            offset = offset_in(self.reader.get_ref(), position.as_ref()).unwrap_or(0);
            self.reader.seek(SeekFrom::Start(offset))?;
        }
        let (mut lost, now_ms, awake_ms) = (0, clock::boot_ms(), clock::awake_ms());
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
            let line = String::from_utf8_lossy(&self.line);
            let wanted = self.kind != Kind::Device || take_record(&line, position, &mut lost);
            if let Some(parsed) = wanted.then(|| Line::parse(&line)).flatten() {
                let stamp = self.backlog.then(|| stamp_ms(&line)).flatten();
                let age = stamp.map_or(0, |stamp| awake_ms.saturating_sub(stamp));
                found(parsed, now_ms.saturating_sub(age));
            }
            offset += std::mem::take(&mut self.line_bytes);
            self.line.clear();
        }
        self.offset = Some(offset);
        if self.kind == Kind::File {
            *position = Some(position_in(self.reader.get_ref(), offset)?);
        }
        Ok(lost)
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

fn position_in(file: &File, offset: u64) -> io::Result<Position> {
    let mut head = vec![0; offset.min(HEAD_BYTES) as usize];
    let read = file.read_at(&mut head, 0)?;
    head.truncate(read);
    let inode = file.metadata()?.ino();
    Ok(Position::Byte {
        inode,
        head,
        offset,
    })
}

/// The offset of `position`, if it lies in this very file.
fn offset_in(file: &File, position: Option<&Position>) -> Option<u64> {
    let Position::Byte { offset, .. } = *position? else {
        return None;
    };
    let same =
        file.metadata().ok()?.len() >= offset && position_in(file, offset).ok()? == *position?;
    same.then_some(offset)
}

/// The sequence number, microseconds and text of `PRIORITY,SEQUENCE,TIME,FLAGS;TEXT`.
fn record(line: &str) -> Option<(u64, u64, &str)> {
    let (header, text) = line.split_once(';')?;
    let mut numbers = header.split(',').map(|field| field.parse().ok());
    numbers.next()??;
    Some((numbers.next()??, numbers.next()??, text))
}

/// Moves `position` past a record of the device. True if it is new, and the driver's own: other
/// messages can quote what a user wrote.
fn take_record(line: &str, position: &mut Option<Position>, lost: &mut u64) -> bool {
    let Some((sequence, _, text)) = record(line) else {
        return false;
    };
    if let Some(Position::Record(next)) = *position {
        let Some(gap) = sequence.checked_sub(next) else {
            return false;
        };
        *lost += gap;
    }
    *position = Some(Position::Record(sequence + 1));
    text.starts_with("NVRM:")
}

/// The time of a line in the device's format or in dmesg's.
fn stamp_ms(line: &str) -> Option<u64> {
    let microseconds = record(line).map(|(_, time, _)| time).or_else(|| {
        let (stamp, _) = line.strip_prefix('[')?.split_once(']')?;
        stamp.trim().replace('.', "").parse().ok()
    });
    Some(microseconds? / 1000)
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
            assert_eq!(take_record(line, &mut position, &mut lost), taken, "{line}");
        }
        assert_eq!((position, lost), (Some(Position::Record(10)), 3));
    }

    #[test]
    fn times_are_read_in_both_formats() {
        assert_eq!(stamp_ms("4,2210,9100200300,-;NVRM"), Some(9_100_200));
        assert_eq!(stamp_ms("[ 8123.400112] NVRM"), Some(8_123_400));
        assert_eq!(stamp_ms("[Tue Mar  3 10:15:02 2026] NVRM"), None);
    }
}
