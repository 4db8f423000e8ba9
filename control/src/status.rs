//! The state of a running daemon, as one user may see it.

use gpusafe_options::Mode;
use serde::{Deserialize, Serialize};

use crate::{Actor, Event};

/// The answer to [`Request::Status`](crate::Request::Status).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// The daemon's release.
    pub version: String,
    /// Its process.
    pub pid: u32,
    /// Whether it runs as root, which it needs to serve other users.
    pub privileged: bool,
    /// When it started, in milliseconds since the Unix epoch.
    pub started_ms: u64,
    /// Whether the lists hold every user's entries, or only the asker's.
    pub sees_all: bool,
    /// Whether the policy lets the asker's programs attach.
    pub may_attach: bool,
    /// Open connections of all users.
    pub connections: usize,
    /// The state of the Xid log.
    pub xids: XidLog,
    /// What is wrong with the policy file, a line each.
    pub policy_problems: Vec<String>,
    /// Why events cannot be stored, while that is so.
    pub store_problem: Option<String>,
    /// Files of the store that were damaged or replaced, and are kept beside the new one.
    #[serde(default)]
    pub store_set_aside: Vec<String>,
    /// Lines that the daemon's own log lacks, because it was read too slowly.
    #[serde(default)]
    pub log_lines_dropped: u64,
    /// The attached processes.
    pub processes: Vec<Process>,
    /// The latest events, oldest first.
    pub recent: Vec<Event>,
}

/// Where Xids come from, and how many have since the daemon started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct XidLog {
    /// Whether the kernel module delivers them.
    pub shim: bool,
    /// Whether the kernel log is being read.
    pub kernel_log: bool,
    /// Why a source cannot be used, a line each.
    pub problems: Vec<String>,
    /// Xids logged, repeats included.
    pub logged: u64,
    /// Xids that the module overwrote before they were read.
    pub lost_by_shim: u64,
    /// Records of any kind that the kernel log overwrote before they were read, and one for each
    /// rotated file that could not be read to its end.
    pub lost_by_kernel_log: u64,
}

/// A process that is attached to the daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Who it is, by the kernel's word.
    #[serde(flatten)]
    pub actor: Actor,
    /// How it is protected.
    #[serde(flatten)]
    pub protection: Protection,
}

/// How a process is protected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    /// The mode that it runs in.
    pub mode: Mode,
    /// The UUIDs of its GPUs.
    pub gpus: Vec<String>,
    /// Bytes of its live allocations.
    pub bytes: u64,
    /// Its live allocations.
    pub allocations: u64,
    /// Its kernel launches so far.
    pub launches: u64,
    /// Those that were checked exactly.
    pub launches_checked: u64,
    /// Limits of its protection, a line each.
    pub notes: Vec<String>,
}

impl Protection {
    /// That of a process which has done nothing yet.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            gpus: Vec::new(),
            bytes: 0,
            allocations: 0,
            launches: 0,
            launches_checked: 0,
            notes: Vec::new(),
        }
    }
}
