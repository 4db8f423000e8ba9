//! The folder through which processes hand their outcome to `gpusafectl run`.
//!
//! Each process appends its findings to one file and replaces its snapshot in another. Both are
//! written before anything is printed, so they outlive a process that is killed right after.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::output::append;
use crate::{Finding, Summary, json};

/// The environment variable that names the folder.
pub const SPOOL_VARIABLE: &str = "GPUSAFE_SPOOL";

/// The folder of the run that this process is part of, if there is one.
pub fn inherited_spool() -> Option<PathBuf> {
    let folder = std::env::var_os(SPOOL_VARIABLE).filter(|folder| !folder.is_empty());
    folder.map(PathBuf::from)
}

const FINDINGS: &str = "findings";
const SNAPSHOT: &str = "snapshot";

/// The state of a process at some time.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub pid: u32,
    pub summary: Summary,
    /// How often each of its spooled findings has happened by now.
    pub counts: Vec<u64>,
    /// Their sizes by now. A leak's grows with its count.
    #[serde(default)]
    pub sizes: Vec<Option<u64>>,
}

/// The files of one process.
pub(crate) struct Member {
    stem: PathBuf,
}

impl Member {
    /// Claims a name in `folder`. Process ids alone repeat: after `exec`, and across namespaces.
    pub fn join(folder: &Path) -> io::Result<Self> {
        let pid = std::process::id();
        let mut attempt = 0;
        loop {
            let stem = folder.join(format!("{pid}-{attempt}"));
            match fs::File::create_new(stem.with_extension(FINDINGS)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                created => return created.map(|_| Self { stem }),
            }
        }
    }

    /// All who have joined `folder`.
    pub fn all(folder: &Path) -> io::Result<Vec<Self>> {
        let mut members = Vec::new();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|ending| ending == FINDINGS) {
                members.push(Self { stem: path });
            }
        }
        Ok(members)
    }

    pub fn add(&self, finding: &Finding) -> io::Result<()> {
        append(&self.stem.with_extension(FINDINGS), &json::line(finding))
    }

    /// Replaces the snapshot. `findings` are those added so far.
    pub fn publish(&self, summary: &Summary, findings: &[Finding]) -> io::Result<()> {
        let snapshot = Snapshot {
            pid: std::process::id(),
            summary: summary.clone(),
            counts: findings.iter().map(|finding| finding.count).collect(),
            sizes: findings.iter().map(|finding| finding.size).collect(),
        };
        let draft = self.stem.with_extension("draft");
        fs::write(&draft, json::line(&snapshot))?;
        fs::rename(draft, self.stem.with_extension(SNAPSHOT))
    }

    pub fn snapshot(&self) -> Option<Snapshot> {
        serde_json::from_slice(&fs::read(self.stem.with_extension(SNAPSHOT)).ok()?).ok()
    }

    /// The findings and the summary, as far as the process got with writing them.
    pub fn outcome(&self) -> (Vec<Finding>, Summary) {
        let Snapshot {
            mut summary,
            counts,
            sizes,
            ..
        } = self.snapshot().unwrap_or_else(|| {
            let mut snapshot = Snapshot::default();
            (snapshot.summary.processes, snapshot.summary.incomplete) = (1, 1);
            snapshot
        });
        let bytes = fs::read(self.stem.with_extension(FINDINGS)).unwrap_or_default();
        let lines = bytes.split_inclusive(|byte| *byte == b'\n');
        // A line that was cut short still proves that there was a finding.
        summary.findings = summary.findings.max(lines.clone().count() as u64);
        let mut findings: Vec<Finding> = lines
            .map_while(|line| serde_json::from_slice(line).ok())
            .collect();
        for (finding, count) in findings.iter_mut().zip(counts) {
            finding.count = count;
        }
        for (finding, size) in findings.iter_mut().zip(sizes) {
            finding.size = size;
        }
        (findings, summary)
    }
}
