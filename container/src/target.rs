//! GPU targets such as `sm_90a`, and which devices they serve.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How far a target's code carries to other devices, from widest to narrowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Scope {
    /// No suffix.
    Portable,
    /// `f`: later devices of the same major version.
    Family,
    /// `a`: this very device.
    Exact,
}

/// A real or virtual architecture. Of two that serve a device, CUDA prefers the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Target {
    /// Ten times the major version plus the minor one.
    pub sm: u32,
    /// Its suffix.
    pub scope: Scope,
}

impl Target {
    /// Reads `sm_90a` or `compute_100f`.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.strip_prefix("sm_").or(name.strip_prefix("compute_"))?;
        let (number, scope) = match (name.strip_suffix('a'), name.strip_suffix('f')) {
            (Some(number), _) => (number, Scope::Exact),
            (_, Some(number)) => (number, Scope::Family),
            _ => (name, Scope::Portable),
        };
        let sm = number.parse().ok()?;
        Some(Self { sm, scope })
    }

    /// The `.target` of a PTX module.
    pub fn of_ptx(ptx: &str) -> Option<Self> {
        directive(ptx, ".target")?
            .split([',', ' ', '\t'])
            .find_map(Self::parse)
    }

    /// Whether machine code for this target runs on a device.
    pub fn runs_on(self, device_sm: u32) -> bool {
        self.sm / 10 == device_sm / 10 && self.compiles_for(device_sm)
    }

    /// Whether PTX for this target can be compiled for a device.
    pub fn compiles_for(self, device_sm: u32) -> bool {
        match self.scope {
            Scope::Portable => self.sm <= device_sm,
            Scope::Family => self.sm <= device_sm && self.sm / 10 == device_sm / 10,
            Scope::Exact => self.sm == device_sm,
        }
    }
}

/// Writes the part after `sm_`.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.scope {
            Scope::Portable => "",
            Scope::Family => "f",
            Scope::Exact => "a",
        };
        write!(f, "{}{suffix}", self.sm)
    }
}

/// The `.version` of a PTX module, as written and as numbers.
pub(super) fn ptx_version(ptx: &str) -> Option<(&str, (u16, u16))> {
    let text = directive(ptx, ".version")?.split_whitespace().next()?;
    let (major, minor) = text.split_once('.')?;
    Some((text, (major.parse().ok()?, minor.parse().ok()?)))
}

/// What follows the first directive called `name` on its line, outside comments.
fn directive<'a>(mut ptx: &'a str, name: &str) -> Option<&'a str> {
    loop {
        ptx = &ptx[ptx.find(['/', '.'])?..];
        ptx = if let Some(rest) = ptx.strip_prefix(name) {
            return rest.split(['\n', '/']).next().map(str::trim);
        } else if ptx.starts_with("//") {
            ptx.split_once('\n')?.1
        } else if let Some(comment) = ptx.strip_prefix("/*") {
            comment.split_once("*/")?.1
        } else {
            &ptx[1..]
        };
    }
}
