//! Writing to standard error or the log file, in the chosen format.
//!
//! No file stays open between writes, since the host program may close or reuse any descriptor.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use crate::text::{self, Detail, Paragraph};
use crate::{
    Config, Error, Finding, Format, Record, Stderr, Summary, exit, sarif, without_sigpipe,
};

/// Tells the user, on standard error, of a problem that is not a finding.
pub fn complain(message: impl std::fmt::Display) {
    to_stderr(&warning_text(message.to_string()));
}

fn warning_text(message: String) -> String {
    Paragraph::new(message).render(std::process::id(), "WARNING")
}

fn to_stderr(text: &str) {
    let _ = Stderr.write_all(text.as_bytes());
}

/// Adds `text` to a file in one write, so that the lines of concurrent processes do not mix.
pub(crate) fn append(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    without_sigpipe(|| file.write_all(text.as_bytes()))
}

/// Whether `path` stands for a descriptor, and so for whatever that was redirected to.
fn is_descriptor(path: &Path) -> bool {
    let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
    descriptors.iter().any(|prefix| path.starts_with(prefix))
}

fn is_replaceable(path: &Path) -> bool {
    path.is_file() && !is_descriptor(path)
}

/// The output of one process.
pub(crate) struct Output {
    pub config: Config,
}

impl Output {
    /// The log file of this process.
    fn path(&self) -> Option<PathBuf> {
        self.path_of(std::process::id())
    }

    /// The log file, with `process` in place of `%p`.
    fn path_of(&self, process: impl std::fmt::Display) -> Option<PathBuf> {
        let mut rest = self.config.log_file.as_ref()?.as_os_str().as_bytes();
        let mut path = Vec::new();
        while let Some((&byte, tail)) = rest.split_first() {
            rest = match (byte, tail) {
                (b'%', [b'p', tail @ ..]) => {
                    path.extend(process.to_string().bytes());
                    tail
                }
                (b'%', [b'%', tail @ ..]) | (_, tail) => {
                    path.push(byte);
                    tail
                }
            };
        }
        Some(OsString::from_vec(path).into())
    }

    /// Makes sure that the log file can be written; if `fresh`, empties it.
    pub fn prepare(&self, fresh: bool) -> Result<(), Error> {
        let Some(path) = self.path() else {
            return Ok(());
        };
        let fresh = fresh && is_replaceable(&path);
        let open = || {
            // Its reader would leave after the first write, and the next would block for good.
            if !is_descriptor(&path)
                && fs::metadata(&path).is_ok_and(|file| file.file_type().is_fifo())
            {
                return Err(io::Error::other("it is a named pipe"));
            }
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            if fresh {
                fs::write(&path, "")
            } else {
                append(&path, "")
            }
        };
        open().map_err(Error::io("write the log file", &path))
    }

    /// Writes to the log file or, failing that, to standard error. Tells whether the file took it.
    fn write(&self, text: &str) -> bool {
        let logged = self.path().is_some_and(|path| {
            // A SARIF file holds one document, so each replaces the last.
            self.prepare(self.config.format == Format::Sarif)
                .and_then(|()| append(&path, text).map_err(Error::io("write the log file", path)))
                .map_err(complain)
                .is_ok()
        });
        if !logged {
            to_stderr(text);
        }
        logged
    }

    /// Prints `finding`, unless the format holds all findings in one document.
    pub fn finding(&self, finding: &Finding) {
        self.write(&match self.config.format {
            Format::Text => text::finding(finding),
            Format::Json => Record::Finding(finding.clone().into()).to_line(),
            Format::Sarif => return,
        });
    }

    pub fn warning(&self, message: String) {
        self.write(&match self.config.format {
            Format::Text => warning_text(message),
            Format::Json => Record::Warning { message }.to_line(),
            Format::Sarif => return complain(message),
        });
    }

    /// Keeps a SARIF file current, in case the process is killed.
    pub fn progress(&self, findings: &[Finding], summary: &Summary) {
        if self.config.format == Format::Sarif
            && self.path().is_some_and(|path| is_replaceable(&path))
        {
            self.write(&sarif::document(findings, summary));
        }
    }

    /// Prints the end of a run, and gives the status that the run must exit with, if any.
    pub fn conclude(&self, findings: &[Finding], mut summary: Summary) -> Option<u8> {
        let required = self.config.require_checked;
        let shortfall = required.and_then(|percent| summary.shortfall(percent));
        let status = self.status(&summary);
        let status = status.or(shortfall.is_some().then_some(exit::UNCHECKED));
        let brief = if shortfall.is_some() {
            Detail::Reasons
        } else {
            Detail::Advice
        };
        summary.activity.notes.extend(shortfall);

        let as_text =
            |detail| text::summary(&summary, detail).render(std::process::id(), "SUMMARY");
        let logged = self.write(&match self.config.format {
            Format::Text if self.config.stats => as_text(Detail::Stats),
            Format::Text => as_text(brief),
            Format::Json => Record::Summary(summary.clone()).to_line(),
            Format::Sarif => sarif::document(findings, &summary),
        });
        // A run must not fail without a word on the terminal.
        if let Some(path) = self.path_of("%p").filter(|_| logged && status.is_some()) {
            let path = text::escape(&path.to_string_lossy());
            to_stderr(&format!("{}    the report is in {path}\n", as_text(brief)));
        }
        status
    }

    /// The status that the findings in `summary` call for, if any.
    pub fn status(&self, summary: &Summary) -> Option<u8> {
        Some(self.config.error_exitcode).filter(|status| *status != 0 && summary.findings > 0)
    }
}
