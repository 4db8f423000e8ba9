//! An entry of the server's log: what happened, and who was behind it.

use std::fmt;

use gpusafe_report::{Finding, escape, keywords};
use serde::{Deserialize, Serialize};

/// A finding or a GPU exception, with its repeats.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Its number in the store, from 1. No number is used twice.
    pub id: u64,
    /// When it first happened, in milliseconds since the Unix epoch.
    pub time_ms: u64,
    /// When it last happened.
    pub last_time_ms: u64,
    /// How often it happened.
    pub count: u64,
    /// The UUID of the GPU.
    pub gpu: Option<String>,
    /// The process behind it.
    #[serde(flatten)]
    pub actor: Actor,
    /// What happened.
    #[serde(flatten)]
    pub incident: Incident,
}

/// What an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Incident {
    /// A memory error in a protected process.
    Finding {
        /// The report.
        finding: Box<Finding>,
    },
    /// An exception that the driver logged.
    Xid(Exception),
}

keywords! {
    /// Where the daemon heard of an exception.
    Source {
        /// From the kernel log.
        KernelLog = "kernel-log",
        /// From the kernel module.
        Shim = "shim",
    }
}

/// An Xid and its explanation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exception {
    /// NVIDIA's number for this kind of exception.
    pub xid: u32,
    /// The GPU's bus address.
    pub pci: String,
    /// The address that faulted, in hexadecimal.
    pub address: Option<String>,
    /// The driver's own words.
    pub message: String,
    /// What the number means.
    pub title: String,
    /// What it points to, such as `application` or `hardware`.
    pub blame: String,
    /// What to do.
    pub advice: String,
    /// Where it was heard first.
    pub source: Source,
}

/// A process, and the person and job behind it, as far as they are known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    /// Its id on the host.
    pub pid: Option<u32>,
    /// Its id as it sees it, if it runs in a pid namespace of its own.
    pub namespace_pid: Option<u32>,
    /// Its user's id on the host.
    pub uid: Option<u32>,
    /// That user's name.
    pub user: Option<String>,
    /// Its command line, or else its name.
    pub command: Option<String>,
    /// Its systemd unit.
    pub unit: Option<String>,
    /// The id of its container.
    pub container: Option<String>,
    /// The uid of its Kubernetes pod.
    pub pod: Option<String>,
    /// The id of its Slurm job.
    pub slurm_job: Option<u64>,
}

impl Actor {
    /// The user's name, or else the number.
    pub fn user_label(&self) -> Option<String> {
        let number = || self.uid.map(|uid| uid.to_string());
        self.user.clone().or_else(number)
    }

    /// What is known, each fact with its label. The text is not escaped.
    pub fn facts(&self) -> impl Iterator<Item = (&'static str, String)> {
        let pid = self.pid.map(|pid| match self.namespace_pid {
            Some(inner) => format!("{pid} ({inner} in its namespace)"),
            None => pid.to_string(),
        });
        [
            ("user", self.user_label()),
            ("pid", pid),
            ("Slurm job", self.slurm_job.map(|job| job.to_string())),
            ("pod", self.pod.clone()),
            ("container", self.container.clone()),
            ("unit", self.unit.clone()),
            ("command", self.command.clone()),
        ]
        .into_iter()
        .filter_map(|(label, value)| Some((label, value?)))
    }
}

/// One line that is safe for a terminal.
impl fmt::Display for Actor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = self.facts().map(|(label, fact)| format!("{label} {fact}"));
        match facts.collect::<Vec<_>>().join(", ").as_str() {
            "" => formatter.write_str("no known process"),
            facts => formatter.write_str(&escape(facts)),
        }
    }
}

/// One line that is safe for a terminal.
impl fmt::Display for Incident {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = match self {
            Self::Xid(it) => format!("Xid {} on {}: {} ({})", it.xid, it.pci, it.title, it.blame),
            Self::Finding { finding } => match finding.site() {
                Some(site) => format!("{} at {:.200}", finding.headline(), site.kernel.name),
                None => finding.headline(),
            },
        };
        formatter.write_str(&escape(&line))
    }
}
