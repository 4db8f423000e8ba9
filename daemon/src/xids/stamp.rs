//! When a line of the kernel log was written, by the stamp that dmesg or a syslog put before it.

use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

use crate::clock;

/// No two time zones are further apart.
const ZONES_MS: u64 = 26 * 60 * 60 * 1000;
/// The kernel's own clock drifts from the others.
const DRIFT_MS: u64 = 10 * 60 * 1000;

/// A moment by both clocks, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct When {
    pub wall_ms: u64,
    /// `None` if it lies before this boot, whose pids then say nothing about it.
    pub boot_ms: Option<u64>,
}

/// One reading of all clocks, against which lines are dated.
pub struct Now {
    wall_ms: u64,
    boot_ms: u64,
    awake_ms: u64,
}

/// What is known about a line besides its text.
#[derive(Clone, Copy)]
pub enum Arrival {
    /// It came while its source was being followed.
    Live,
    /// It was there when its source was opened. A file says when it was last written.
    Backlog { modified_ms: Option<u64> },
}

enum Stamp {
    SinceBoot(u64),
    Exact(u64),
    /// By the time zone of this process, which that of the writer need not be.
    Local(u64),
}

impl Now {
    pub fn read() -> Self {
        Self {
            wall_ms: clock::wall_ms(),
            boot_ms: clock::boot_ms(),
            awake_ms: clock::awake_ms(),
        }
    }

    /// The moment `boot_ms` of this boot.
    pub fn since_boot(&self, boot_ms: u64) -> When {
        When {
            wall_ms: self.wall_ms.saturating_sub(self.boot_ms) + boot_ms,
            boot_ms: Some(boot_ms),
        }
    }

    pub fn date(&self, line: &str, arrival: Arrival) -> When {
        let (is_live, latest_ms) = match arrival {
            Arrival::Live => (true, self.wall_ms),
            Arrival::Backlog { modified_ms } => (false, modified_ms.unwrap_or(self.wall_ms)),
        };
        let latest_ms = latest_ms.min(self.wall_ms);
        let prefix = line.split_once("NVRM:").map_or(line, |(prefix, _)| prefix);
        let wall_ms = match stamp(prefix, latest_ms) {
            Some(Stamp::Exact(time)) => time,
            Some(Stamp::Local(time)) if !is_live || time + ZONES_MS < latest_ms => time,
            Some(Stamp::SinceBoot(time)) if !is_live => {
                let wall_ms = (self.wall_ms + time).saturating_sub(self.awake_ms);
                if wall_ms > latest_ms + DRIFT_MS {
                    return When {
                        wall_ms: latest_ms,
                        boot_ms: None,
                    };
                }
                wall_ms
            }
            _ => latest_ms,
        };
        let wall_ms = wall_ms.min(latest_ms);
        When {
            wall_ms,
            boot_ms: self.boot_ms.checked_sub(self.wall_ms - wall_ms),
        }
    }
}

/// The sequence number, microseconds and text of `PRIORITY,SEQUENCE,TIME,FLAGS;TEXT`.
pub fn record(line: &str) -> Option<(u64, u64, &str)> {
    let (header, text) = line.split_once(';')?;
    let mut numbers = header.split(',').map(|field| field.parse().ok());
    numbers.next()??;
    Some((numbers.next()??, numbers.next()??, text))
}

/// A date wins over a time since boot, which syslog writes after it, since that names no boot.
fn stamp(prefix: &str, latest_ms: u64) -> Option<Stamp> {
    if let Some((_, microseconds, _)) = record(prefix) {
        return Some(Stamp::SinceBoot(microseconds / 1000));
    }
    // The priority, as in `<4>` or `<4>1`, may stand before the first word.
    let words: Vec<_> = (prefix.split([' ', '[', ']', '>']))
        .filter(|word| !word.is_empty())
        .collect();
    let exact = words.iter().find_map(|word| word.parse().ok());
    let exact = exact.and_then(milliseconds).map(Stamp::Exact);
    let local = || (0..words.len()).find_map(|start| local_time(&words[start..], latest_ms));
    exact.or_else(|| local().map(Stamp::Local)).or_else(|| {
        let (seconds, _) = prefix.split_once('[')?.1.split_once(']')?;
        let time = Duration::try_from_secs_f64(seconds.trim().parse().ok()?).ok()?;
        // More than a century is no time since boot.
        u32::try_from(time.as_secs()).ok()?;
        Some(Stamp::SinceBoot(time.as_millis().try_into().ok()?))
    })
}

/// `2026-03-03 10:16:40` or `Mar 3 10:16:40`, with or without a year after it.
fn local_time(words: &[&str], latest_ms: u64) -> Option<u64> {
    let place = |time: DateTime| milliseconds(TimeZone::system().to_timestamp(time).ok()?);
    let iso = [1, 2].into_iter().filter_map(|count| words.get(..count));
    let mut iso = iso
        .map(|words| words.join(" "))
        .filter(|it| it.contains(':'));
    if let Some(time) = iso.find_map(|text| text.parse().ok()) {
        return place(time);
    }
    let [month, day, time, rest @ ..] = words else {
        return None;
    };
    let in_year = |year: i16| {
        let text = format!("{year} {month} {day} {time}");
        place(DateTime::strptime("%Y %b %d %H:%M:%S%.f", text).ok()?)
    };
    if let Some(year) = rest.first().and_then(|word| word.parse().ok()) {
        return in_year(year);
    }
    // The latest year that is not in the future. 29 February may be eight years back.
    let latest = Timestamp::from_millisecond((latest_ms + ZONES_MS).try_into().ok()?).ok()?;
    let year = Zoned::new(latest, TimeZone::UTC).year();
    let mut times = (year - 8..=year).rev().filter_map(in_year);
    times.find(|time| *time <= latest_ms + ZONES_MS)
}

fn milliseconds(time: Timestamp) -> Option<u64> {
    time.as_millisecond().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR_MS: u64 = 3_600_000;
    const BACKLOG: Arrival = Arrival::Backlog { modified_ms: None };

    fn local(text: &str) -> u64 {
        let time = TimeZone::system().to_timestamp(text.parse().unwrap());
        milliseconds(time.unwrap()).unwrap()
    }

    /// Three hours after boot.
    fn now() -> Now {
        Now {
            wall_ms: local("2026-01-10T12:00"),
            boot_ms: 3 * HOUR_MS,
            awake_ms: 3 * HOUR_MS,
        }
    }

    fn date(prefix: &str, arrival: Arrival) -> (u64, Option<u64>) {
        let when = now().date(&format!("{prefix}NVRM: Xid [1.0] Jan 1 00:00:00"), arrival);
        (when.wall_ms, when.boot_ms)
    }

    #[test]
    fn old_lines_are_dated_in_every_format() {
        for (prefix, time, boot_ms) in [
            ("4,2210,3600000000,-;", "2026-01-10T10:00", Some(HOUR_MS)),
            ("<4>[ 3600.000112] ", "2026-01-10T10:00", Some(HOUR_MS)),
            (
                "Jan 10 10:00:00 n1 kernel: ",
                "2026-01-10T10:00",
                Some(HOUR_MS),
            ),
            (
                "<4>Jan  3 10:16:40 n1 kernel: [ 5.0] ",
                "2026-01-03T10:16:40",
                None,
            ),
            (
                "Jan 03 10:16:40.250000 n1 kernel: ",
                "2026-01-03T10:16:40.25",
                None,
            ),
            ("Dec 30 23:00:00 n1 kernel: ", "2025-12-30T23:00", None),
            ("Feb 29 01:00:00 n1 kernel: ", "2024-02-29T01:00", None),
            ("[Sun Mar  3 10:15:02 2024] ", "2024-03-03T10:15:02", None),
            (
                "Sat 2026-01-03 10:16:40 CET n1 kernel: ",
                "2026-01-03T10:16:40",
                None,
            ),
            ("[99999.000000] ", "2026-01-10T12:00", None),
            ("", "2026-01-10T12:00", Some(3 * HOUR_MS)),
        ] {
            assert_eq!(date(prefix, BACKLOG), (local(time), boot_ms), "{prefix}");
        }
        for prefix in [
            "2026-01-01T01:00:00.5+01:00 n1 kernel: [ 5.0] ",
            "2026-01-01T01:00:00.5+0100 n1 kernel: ",
            "kern  :warn  : 2026-01-01T00:00:00,500000+00:00 ",
            "<4>1 2026-01-01T00:00:00.5Z n1 kernel - - - ",
        ] {
            for arrival in [BACKLOG, Arrival::Live] {
                assert_eq!(date(prefix, arrival), (1_767_225_600_500, None), "{prefix}");
            }
        }
    }

    #[test]
    fn no_line_is_younger_than_its_file() {
        let modified_ms = local("2024-06-01T00:00");
        let old = Arrival::Backlog {
            modified_ms: Some(modified_ms),
        };
        assert_eq!(date("", old), (modified_ms, None));
        assert_eq!(date("[ 5.000000] ", old), (modified_ms, None));
        assert_eq!(
            date("Jan  3 10:00:00 n1 ", old).0,
            local("2024-01-03T10:00")
        );
    }

    #[test]
    fn a_live_line_is_not_aged_by_another_time_zone() {
        let present = (now().wall_ms, Some(3 * HOUR_MS));
        for prefix in ["Jan 10 04:00:00 n1 ", "Jan 10 20:00:00 n1 ", "[ 5.000000] "] {
            assert_eq!(date(prefix, Arrival::Live), present, "{prefix}");
        }
        let replayed = date("Jan  3 10:00:00 n1 ", Arrival::Live);
        assert_eq!(replayed, (local("2026-01-03T10:00"), None));
    }
}
