//! The merged report of a whole process tree.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

use crate::output::Output;
use crate::spool::Member;
use crate::{Config, Error, Finding, Summary, Suppressions};

/// Owns a spool, and sums up what the processes of a run leave in it.
pub struct Collector {
    output: Output,
    spool: TempDir,
    _parent: TempDir,
}

impl Collector {
    /// Checks the files that `config` names, empties the log and makes a spool.
    pub fn new(config: Config) -> Result<Self, Error> {
        Suppressions::load(&config.suppressions)?;
        let output = Output { config };
        // Inside another run, the log may be that run's.
        output.prepare(output.config.spool.is_none())?;
        let temporary = std::env::temp_dir();
        let (spool, _parent) =
            make_spool(&temporary).map_err(Error::io("make a folder in", temporary))?;
        Ok(Self {
            output,
            spool,
            _parent,
        })
    }

    /// The value of [`crate::SPOOL_VARIABLE`] for the processes of the run.
    pub fn spool(&self) -> &Path {
        self.spool.path()
    }

    /// The processes that have used CUDA and have not finished their report.
    pub fn unfinished(&self) -> Vec<u32> {
        let members = Member::all(self.spool()).unwrap_or_default();
        let snapshots = members.iter().filter_map(Member::snapshot);
        snapshots
            .filter(|snapshot| snapshot.summary.incomplete > 0)
            .map(|snapshot| snapshot.pid)
            .collect()
    }

    /// Tells the user of a problem that is not a finding.
    pub fn warn(&self, message: impl std::fmt::Display) {
        self.output.warning(message.to_string());
    }

    /// Prints the merged summary, and gives the status that the run must exit with, if any.
    pub fn finish(self) -> Option<u8> {
        let (mut findings, mut summary) = (Vec::new(), Summary::default());
        let members = Member::all(self.spool()).unwrap_or_else(|cause| {
            let note = format!("the run's spool folder was lost, and findings with it: {cause}");
            summary.activity.notes.insert(note);
            Vec::new()
        });
        for (theirs, outcome) in members.iter().map(Member::outcome) {
            findings.extend(theirs);
            summary.merge(&outcome);
        }
        findings.sort_by_key(|finding| (finding.time_ms, finding.pid));
        if let Err(cause) = self.pass_on(&findings, &summary) {
            self.warn(format_args!("cannot report to the enclosing run: {cause}"));
        }
        self.output.conclude(&findings, summary)
    }

    /// Hands the outcome to the run that this one is part of, if there is one.
    fn pass_on(&self, findings: &[Finding], summary: &Summary) -> io::Result<()> {
        let Some(outer) = &self.output.config.spool else {
            return Ok(());
        };
        let member = Member::join(outer)?;
        findings
            .iter()
            .try_for_each(|finding| member.add(finding))?;
        member.publish(summary, findings)
    }
}

/// A descendant may switch to another user, so all may write to the spool. Only those who were
/// told its name can find it, since its parent cannot be listed.
fn make_spool(temporary: &Path) -> io::Result<(TempDir, TempDir)> {
    let make = |prefix, within: &Path, mode| -> io::Result<TempDir> {
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix(prefix).rand_bytes(16).tempdir_in(within)?;
        fs::set_permissions(folder.path(), Permissions::from_mode(mode))?;
        Ok(folder)
    };
    let parent = make("gpusafe-", temporary, 0o711)?;
    Ok((make("spool-", parent.path(), 0o1733)?, parent))
}
