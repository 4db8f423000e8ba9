//! The TOML form of the policy. Every fault is reported with its line.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Result, anyhow};
use gpusafe_options::Mode;
use gpusafe_report::Keyword;
use nix::unistd::{Group, User};
use serde::Deserialize;
use toml::{Spanned, Value};

use super::Policy;
use crate::store::Retention;

const METRICS_PORT: u16 = 9486;
/// Neither a quota nor a log is of any use below this.
const MIN_SIZE: u64 = 1_000_000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    admin_group: Option<Spanned<Name>>,
    #[serde(alias = "defaults")]
    default: Rule,
    #[serde(alias = "users")]
    user: BTreeMap<Spanned<String>, Rule>,
    #[serde(alias = "groups")]
    group: BTreeMap<Spanned<String>, Rule>,
    retention: RetentionTable,
    metrics: Option<MetricsTable>,
}

/// One table of settings. Those left out come from another.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of settings")]
pub struct Rule {
    pub attach: Option<bool>,
    pub default_mode: Option<ModeName>,
    pub minimum_mode: Option<ModeName>,
    pub memory_quota: Option<Size>,
    pub allocation_quota: Option<Count>,
}

impl Rule {
    pub fn or(self, other: &Self) -> Self {
        Self {
            attach: self.attach.or(other.attach),
            default_mode: self.default_mode.or(other.default_mode),
            minimum_mode: self.minimum_mode.or(other.minimum_mode),
            memory_quota: self.memory_quota.or(other.memory_quota),
            allocation_quota: self.allocation_quota.or(other.allocation_quota),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of days, events and size")]
struct RetentionTable {
    days: Option<Spanned<Count>>,
    events: Option<Spanned<Count>>,
    size: Option<Spanned<Size>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `listen`")]
struct MetricsTable {
    listen: Option<Address>,
}

/// Defines a value that may be written as a string or as a whole number.
macro_rules! value {
    ($name:ident($type:ty), $expected:literal, $parse:expr) => {
        #[derive(Clone, Debug, Deserialize)]
        #[serde(try_from = "Value")]
        pub struct $name(pub $type);

        impl TryFrom<Value> for $name {
            type Error = &'static str;

            fn try_from(value: Value) -> Result<Self, Self::Error> {
                let parse: fn(&str) -> Option<$type> = $parse;
                let parsed = match value {
                    Value::String(text) => parse(text.trim()),
                    Value::Integer(number) => parse(&number.to_string()),
                    _ => None,
                };
                parsed.map(Self).ok_or(concat!("expected ", $expected))
            }
        }
    };
}

value!(ModeName(Mode), "\"full\" or \"guard\"", Mode::from_word);
value!(
    AnySize(u64),
    "a size such as \"40 GiB\" or \"1.5 GB\", or \"unlimited\"",
    size
);
value!(Count(u64), "a whole number, or \"unlimited\"", |text| {
    unlimited(text).or(text.parse().ok())
});
value!(
    Address(SocketAddr),
    "a port, or an address such as \"0.0.0.0:9486\"",
    address
);
value!(Name(String), "the name or number of a group", |text| Some(
    text.to_owned()
));

impl Copy for ModeName {}
impl Copy for Count {}

/// A size that can be meant. `512` for 512 MiB would delete the log, or refuse every allocation.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "AnySize")]
pub struct Size(pub u64);

impl TryFrom<AnySize> for Size {
    type Error = String;

    fn try_from(AnySize(bytes): AnySize) -> Result<Self, String> {
        match bytes {
            1..MIN_SIZE => Err(format!(
                "{bytes} bytes is less than 1 MB; is the unit missing, as in \"512 MiB\"?"
            )),
            _ => Ok(Self(bytes)),
        }
    }
}

fn unlimited(text: &str) -> Option<u64> {
    text.eq_ignore_ascii_case("unlimited").then_some(u64::MAX)
}

/// A bare `G` is binary, as in systemd, Slurm and Docker.
fn size(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let mut units = parse_size::Config::new();
    if text.ends_with(['k', 'm', 'g', 't']) {
        units = units.with_binary();
    }
    unlimited(&text).or(units.parse_size(&text).ok())
}

fn address(text: &str) -> Option<SocketAddr> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse();
    let host = text.parse().map(|ip: IpAddr| (ip, METRICS_PORT).into());
    port.map(loopback).ok().or(host.or(text.parse()).ok())
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// The policy in `text`, which came from the file `name`.
pub fn parse(name: &str, text: &str) -> Result<Policy> {
    let mut reader = Reader {
        name,
        text,
        line_starts: text.match_indices('\n').map(|(at, _)| at + 1).collect(),
        warnings: Vec::new(),
    };
    let file: File = toml::from_str(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        anyhow!(reader.remark(offset, error.message().trim()))
    })?;
    let admin_group = file.admin_group.map(|name| {
        let (offset, name) = (name.span().start, name.into_inner().0);
        reader.resolve(Kind::Group, &name, offset)
    });
    let listen = |table: MetricsTable| table.listen.map_or(loopback(METRICS_PORT), |it| it.0);
    Ok(Policy {
        retention: reader.retention(&file.retention)?,
        metrics: file.metrics.map(listen),
        admin_group: admin_group.transpose()?.flatten(),
        default: file.default,
        users: reader.rules(Kind::User, file.user)?,
        groups: reader.rules(Kind::Group, file.group)?,
        warnings: reader.warnings,
    })
}

#[derive(Clone, Copy)]
enum Kind {
    User,
    Group,
}

struct Reader<'a> {
    name: &'a str,
    text: &'a str,
    /// Of every line but the first.
    line_starts: Vec<usize>,
    warnings: Vec<String>,
}

impl Reader<'_> {
    /// `words` about the line that holds the byte at `offset`.
    fn remark(&self, offset: usize, words: &str) -> String {
        let index = self.line_starts.partition_point(|start| *start <= offset);
        let start = index.checked_sub(1).map_or(0, |it| self.line_starts[it]);
        let line = self.text[start..].lines().next().unwrap_or_default().trim();
        format!(
            "{}, line {} (`{line:.80}`): {words:.300}",
            self.name,
            index + 1
        )
    }

    fn rules(
        &mut self,
        kind: Kind,
        tables: BTreeMap<Spanned<String>, Rule>,
    ) -> Result<Vec<(u32, Rule)>> {
        let mut tables = Vec::from_iter(tables);
        tables.sort_by_key(|(name, _)| name.span().start);
        let mut rules = Vec::new();
        for (name, rule) in tables {
            let id = self.resolve(kind, name.get_ref().trim(), name.span().start)?;
            rules.extend(id.map(|id| (id, rule)));
        }
        Ok(rules)
    }

    /// An unknown name is no error: a deleted account must not keep the daemon from starting.
    fn resolve(&mut self, kind: Kind, name: &str, offset: usize) -> Result<Option<u32>> {
        if let Ok(id) = name.parse() {
            return Ok(Some(id));
        }
        let (noun, found) = match kind {
            Kind::User => (
                "user",
                User::from_name(name).map(|it| Some(it?.uid.as_raw())),
            ),
            Kind::Group => (
                "group",
                Group::from_name(name).map(|it| Some(it?.gid.as_raw())),
            ),
        };
        match found {
            Ok(Some(id)) => Ok(Some(id)),
            Ok(None) | Err(nix::Error::ENOENT | nix::Error::ESRCH) => {
                let words = format!("there is no such {noun}, so this has no effect");
                self.warnings.push(self.remark(offset, &words));
                Ok(None)
            }
            Err(cause) => {
                let words = format!("cannot look up the {noun}: {cause}");
                Err(anyhow!(self.remark(offset, &words)))
            }
        }
    }

    fn retention(&self, table: &RetentionTable) -> Result<Retention> {
        // Elsewhere 0 often means no limit. Here it would delete every event.
        let positive = |given: Option<(u64, usize)>, usual| match given {
            Some((0, offset)) => Err(anyhow!(self.remark(
                offset,
                "this would keep nothing; for no limit write \"unlimited\""
            ))),
            given => Ok(given.map_or(usual, |(value, _)| value)),
        };
        let count = |it: &Spanned<Count>| (it.get_ref().0, it.span().start);
        let size = |it: &Spanned<Size>| (it.get_ref().0, it.span().start);
        let usual = Retention::default();
        Ok(Retention {
            days: positive(table.days.as_ref().map(count), usual.days)?,
            events: positive(table.events.as_ref().map(count), usual.events)?,
            bytes: positive(table.size.as_ref().map(size), usual.bytes)?,
        })
    }
}
