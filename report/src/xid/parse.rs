//! Reads the driver's lines, whatever dmesg, journalctl, syslog or `/dev/kmsg` put before them.
//!
//! A process chooses its own name, and the driver prints it unquoted. So the pid is taken only from
//! before the name, and details only from their last mention, which is the driver's.

use super::{Line, Pci, Xid};

/// The kernel cuts the name of a process to this many bytes.
const LONGEST_NAME: usize = 15;

/// The words that a channel number follows, in newer and in older drivers.
const CHANNEL_WORDS: [&str; 3] = ["channel 0x", "Ch ", "ChID "];

impl Line {
    /// What `line` says, if the driver wrote it and it bears on Xids.
    pub fn parse(line: &str) -> Option<Self> {
        let text = line.split_once("NVRM:")?.1.trim();
        if let Some(rest) = text.strip_prefix("GPU at ") {
            let (place, uuid) = rest.split_once(": ")?;
            let uuid = leading(uuid, |c| c.is_ascii_alphanumeric() || c == '-');
            let pci = pci(place).filter(|_| uuid.starts_with("GPU-"))?;
            let uuid = uuid.to_owned();
            return Some(Self::Gpu { pci, uuid });
        }
        let text = text.strip_prefix("Xid")?.trim_start().strip_prefix('(')?;
        let (place, rest) = text.split_once("):")?;
        let rest = rest.trim_start();
        let digits = leading(rest, |c| c.is_ascii_digit());
        let message = rest[digits.len()..].trim_start_matches(',');
        Some(Self::Xid(Xid {
            gpu_instance: after(place, "GPU-I:").and_then(decimal),
            ..Xid::from_driver(pci(place)?, digits.parse().ok()?, message)
        }))
    }
}

impl Xid {
    /// The Xid in a line of the kernel log, if it has one.
    pub fn parse(line: &str) -> Option<Self> {
        match Line::parse(line)? {
            Line::Xid(xid) => Some(xid),
            Line::Gpu { .. } => None,
        }
    }

    /// The Xid whose text, after its number, is `message`.
    pub fn from_driver(pci: Pci, xid: u32, message: &str) -> Self {
        let message = message.trim();
        let (pid, message) = field(message, "pid=", |rest| rest.find(','));
        let (name, message) = field(message, "name=", end_of_name);
        let name = name.filter(|name| !name.is_empty() && *name != "<unknown>");
        let word = |text| leading(text, |c| c.is_ascii_alphanumeric() || c == '_').to_owned();
        let fault = after(message, "Fault is of type ");
        Self {
            xid,
            pci,
            gpu_instance: None,
            // The driver gives 0 for its own channels.
            pid: pid.and_then(decimal).filter(|&pid| pid != 0),
            name: name.map(str::to_owned),
            channel: channel(message),
            address: after(message, "faulted @ 0x").and_then(address),
            fault: fault.map(word),
            access: fault.and_then(|rest| after(rest, "ACCESS_TYPE_")).map(word),
            message: message.to_owned(),
        }
    }
}

/// The value of `key` if `text` starts with it, and what follows the comma that `end` finds.
fn field<'a>(
    text: &'a str,
    key: &str,
    end: fn(&str) -> Option<usize>,
) -> (Option<&'a str>, &'a str) {
    let Some(rest) = text.strip_prefix(key) else {
        return (None, text);
    };
    match end(rest) {
        Some(comma) => (Some(&rest[..comma]), rest[comma + 1..].trim_start()),
        None => (Some(rest), ""),
    }
}

/// A name may hold commas itself, so the last one in reach that a channel follows is preferred.
fn end_of_name(text: &str) -> Option<usize> {
    let commas = || text.match_indices(", ").map(|(at, _)| at);
    commas()
        .take_while(|&at| at <= LONGEST_NAME)
        .filter(|&at| channel(&text[at + 2..]).is_some())
        .last()
        .or_else(|| commas().next())
        .or_else(|| text.strip_suffix(',').map(str::len))
}

fn pci(place: &str) -> Option<Pci> {
    let place = place.split_whitespace().next()?;
    place.trim_start_matches("PCI:").parse().ok()
}

fn channel(message: &str) -> Option<u32> {
    let rest = CHANNEL_WORDS
        .iter()
        .find_map(|words| message.strip_prefix(words))?;
    u32::from_str_radix(leading(rest, |c| c.is_ascii_hexdigit()), 16).ok()
}

/// The driver prints the halves of an address apart, the lower always in eight digits. With fewer,
/// the line was cut, and its digits would give a wrong address.
fn address(text: &str) -> Option<u64> {
    let text = leading(text, |c| c.is_ascii_hexdigit() || c == '_');
    let (high, low) = text.split_once('_').filter(|(_, low)| low.len() == 8)?;
    let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
    Some(half(high)? << 32 | half(low)?)
}

fn decimal(text: &str) -> Option<u32> {
    let text = text.trim_start_matches('\'');
    leading(text, |c| c.is_ascii_digit()).parse().ok()
}

/// What follows the last `marker` in `text`.
fn after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    text.rsplit_once(marker).map(|(_, rest)| rest)
}

fn leading(text: &str, wanted: impl Fn(char) -> bool) -> &str {
    &text[..text.find(|c| !wanted(c)).unwrap_or(text.len())]
}
