//! The operator's policy: who may attach, in which mode, with what quota, and who sees all.

mod file;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use gpusafe_control::DEFAULT_CONFIG;
use gpusafe_options::Mode;
use gpusafe_report::text_file;
use nix::unistd::geteuid;

use crate::amount::Amount;
use crate::peer::Peer;
use crate::store::Retention;
use file::Rule;

#[derive(Debug, Default)]
pub struct Policy {
    pub retention: Retention,
    /// Where Prometheus may scrape.
    pub metrics: Option<SocketAddr>,
    admin_group: Option<u32>,
    default: Rule,
    /// By id, in the order of the file.
    users: Vec<(u32, Rule)>,
    groups: Vec<(u32, Rule)>,
    warnings: Vec<String>,
}

/// What the policy gives one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub attach: bool,
    /// For a process that names no mode. It is never below the minimum.
    pub default_mode: Mode,
    pub minimum_mode: Mode,
    /// For all processes of the user together.
    pub quota: Amount,
}

impl Grant {
    /// Each setting comes from the first of `rules` that has it.
    fn from_rules<'a>(rules: impl Iterator<Item = &'a Rule>) -> Self {
        let rule = rules.fold(Rule::default(), Rule::or);
        let minimum_mode = rule.minimum_mode.map_or(Mode::Guard, |mode| mode.0);
        Self {
            attach: rule.attach.unwrap_or(true),
            default_mode: match minimum_mode {
                Mode::Full => Mode::Full,
                Mode::Guard => rule.default_mode.map_or(Mode::Full, |mode| mode.0),
            },
            minimum_mode,
            quota: Amount {
                bytes: rule.memory_quota.map_or(u64::MAX, |limit| limit.0),
                allocations: rule.allocation_quota.map_or(u64::MAX, |limit| limit.0),
            },
        }
    }
}

impl Policy {
    /// Reads `path`, or else the usual file, which need not exist.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let usual = Path::new(DEFAULT_CONFIG);
        if path.is_none() && usual.try_exists().is_ok_and(|exists| !exists) {
            return Ok(Self::default());
        }
        let path = path.unwrap_or(usual);
        let name = path.display().to_string();
        let text =
            text_file::read(path).with_context(|| format!("cannot read the policy {name}"))?;
        file::parse(&name, &text)
    }

    /// The user's own table comes first, then those of the groups, then the default.
    pub fn grant(&self, peer: &Peer) -> Grant {
        let own = self.users.iter().filter(|(uid, _)| *uid == peer.uid);
        let shared = self.groups.iter().filter(|(gid, _)| peer.is_in(*gid));
        let rules = own.chain(shared).map(|(_, rule)| rule);
        Grant::from_rules(rules.chain([&self.default]))
    }

    /// The daemon's own user could read the store anyway.
    pub fn is_admin(&self, peer: &Peer) -> bool {
        [0, geteuid().as_raw()].contains(&peer.uid)
            || self.admin_group.is_some_and(|group| peer.is_in(group))
    }

    /// Parts of the file that have no effect.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.attach {
            return out.write_str("may not attach");
        }
        write!(
            out,
            "may attach, mode {} by default and at least {}, {} bytes, {} allocations",
            self.default_mode,
            self.minimum_mode,
            limit(self.quota.bytes),
            limit(self.quota.allocations)
        )
    }
}

/// A line for each table, with the default filled in.
impl fmt::Display for Policy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grant = |rule| Grant::from_rules([rule, &self.default].into_iter());
        for (kind, rules) in [("user", &self.users), ("group", &self.groups)] {
            for (id, rule) in rules {
                writeln!(out, "{kind} {id}: {}", grant(rule))?;
            }
        }
        writeln!(out, "default: {}", grant(&self.default))?;
        let group = self.admin_group.map_or("none".into(), |id| id.to_string());
        writeln!(out, "admin group: {group}")?;
        let kept = self.retention;
        let [days, events, bytes] = [kept.days, kept.events, kept.bytes].map(limit);
        writeln!(
            out,
            "retention: {days} days, {events} events, {bytes} bytes"
        )?;
        let metrics = self.metrics.map_or("off".into(), |it| it.to_string());
        writeln!(out, "metrics: {metrics}")
    }
}

fn limit(number: u64) -> String {
    match number {
        u64::MAX => "unlimited".to_owned(),
        number => number.to_string(),
    }
}
