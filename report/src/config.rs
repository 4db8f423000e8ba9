//! The settings of reporting, and the exit statuses that follow from them.

use std::io;
use std::path::PathBuf;

use crate::{SuppressionError, keywords};

/// The exit statuses that gpusafe gives a run.
pub mod exit {
    /// An option or a suppressions file is wrong.
    pub const USAGE: u8 = 2;
    /// There was a finding, unless another status was asked for.
    pub const FINDING: u8 = 86;
    /// Too few launches were checked exactly or by their operands.
    pub const UNCHECKED: u8 = 87;
}

keywords! {
    /// The form of findings and summaries.
    Format {
        /// For people.
        Text = "text",
        /// One JSON object a line.
        Json = "json",
        /// One SARIF 2.1.0 document.
        Sarif = "sarif",
    }
}

/// What to report, and where.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The form of the output.
    pub format: Format,
    /// Where it goes instead of standard error. In the file's name, `%p` is the process id.
    pub log_file: Option<PathBuf>,
    /// Files of findings to ignore.
    pub suppressions: Vec<PathBuf>,
    /// Most findings that a process prints; zero for all.
    pub print_limit: u64,
    /// The exit status of a run with a finding; zero to leave it alone.
    pub error_exitcode: u8,
    /// The least percentage of launches that must be checked exactly or by their operands.
    pub require_checked: Option<f64>,
    /// The text summary lists every note, the allocations and every kernel.
    pub stats: bool,
    /// The folder through which `gpusafectl run` gathers the outcome.
    pub spool: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            format: Format::Text,
            log_file: None,
            suppressions: Vec::new(),
            print_limit: 100,
            error_exitcode: exit::FINDING,
            require_checked: None,
            stats: false,
            spool: None,
        }
    }
}

/// Why reporting cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or folder is out of reach.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// A suppressions file is wrong.
    #[error("{}:{cause}", path.display())]
    Suppressions {
        /// The file.
        path: PathBuf,
        /// The line and its fault.
        cause: SuppressionError,
    },
}

impl Error {
    pub(crate) fn io(
        action: &'static str,
        path: impl Into<PathBuf>,
    ) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.into(),
            cause,
        }
    }
}
