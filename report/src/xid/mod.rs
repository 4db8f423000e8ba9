//! Xids, the exceptions that NVIDIA's kernel driver logs: their text, and what they mean.

mod meaning;
mod parse;
mod pci;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use meaning::{Blame, Meaning};
pub use pci::{BadPci, Pci};

use crate::escape;
use crate::json::optional_hex;

/// One Xid. What its line does not tell is `None`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Xid {
    /// The driver's number for this kind of exception.
    pub xid: u32,
    /// The GPU.
    pub pci: Pci,
    /// The MIG GPU instance.
    pub gpu_instance: Option<u32>,
    /// The process, in the initial pid namespace.
    pub pid: Option<u32>,
    /// The name that the process gave itself, which proves nothing.
    pub name: Option<String>,
    /// The command channel.
    pub channel: Option<u32>,
    /// The page of a memory fault. JSON has it as a hex string, which no reader rounds.
    #[serde(with = "optional_hex")]
    pub address: Option<u64>,
    /// The kind of memory fault, such as `FAULT_PDE`.
    pub fault: Option<String>,
    /// The kind of access that faulted, such as `VIRT_WRITE`.
    pub access: Option<String>,
    /// The driver's words, less the process.
    pub message: String,
}

/// A line of the kernel log that bears on Xids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Line {
    /// An exception.
    Xid(Xid),
    /// The driver names a GPU once, before its first Xid.
    Gpu {
        /// Where the GPU is.
        pci: Pci,
        /// Its UUID, starting with `GPU-`.
        uuid: String,
    },
}

impl fmt::Display for Xid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = self.meaning().title;
        write!(out, "Xid {} on GPU {}: {title}", self.xid, self.pci)?;
        if let Some(address) = self.address {
            let access = match self.access.as_deref() {
                Some(access) if access.contains("ATOMIC") => "atomic access",
                Some(access) if access.contains("WRITE") => "write",
                Some(access) if access.contains("READ") => "read",
                _ => "access",
            };
            write!(out, ", {access} at {address:#x}")?;
        }
        if let Some(pid) = self.pid {
            write!(out, ", pid {pid}")?;
        }
        match &self.name {
            Some(name) => write!(out, " ({})", escape(name)),
            None => Ok(()),
        }
    }
}
