//! Times as people type and read them, in their own zone.

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, Zoned};

pub fn show(time_ms: u64) -> String {
    let time = Timestamp::from_millisecond(time_ms.try_into().unwrap_or(0)).unwrap_or_default();
    (time.to_zoned(TimeZone::system()).strftime("%F %T")).to_string()
}

/// Milliseconds since the Unix epoch.
pub fn parse(text: &str) -> Result<u64, &'static str> {
    let time = resolve(text.trim(), &Zoned::now()).ok_or(
        "expected a time such as 2h, \"3 days ago\", today, yesterday, 14:30, \
         \"2026-03-03 14:30\" or @1772548200",
    )?;
    Ok(time.as_millisecond().try_into().unwrap_or(0))
}

fn resolve(text: &str, now: &Zoned) -> Option<Timestamp> {
    let text = text.to_ascii_lowercase();
    if let Some(seconds) = text.strip_prefix('@') {
        return Timestamp::from_second(seconds.parse().ok()?).ok();
    }
    if let Ok(exact) = text.parse() {
        return Some(exact);
    }
    let local: DateTime = match text.as_str() {
        "now" => return Some(now.timestamp()),
        "today" => now.date().into(),
        "yesterday" => now.date().yesterday().ok()?.into(),
        // A bare number could be a year, an hour or a count of seconds.
        _ if text.bytes().all(|byte| byte.is_ascii_digit()) => return None,
        _ if text.contains(':') && !text.contains('-') => {
            let time = Time::strptime("%H:%M", &text).or_else(|_| text.parse());
            now.date().to_datetime(time.ok()?)
        }
        _ => match text.parse::<Span>() {
            Ok(span) => return Some(now.checked_sub(span.abs()).ok()?.timestamp()),
            Err(_) => text.parse().ok()?,
        },
    };
    now.time_zone().to_timestamp(local).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_the_local_zone() {
        let now: Zoned = "2026-03-03T12:00+01:00[+01:00]".parse().unwrap();
        for (text, utc) in [
            ("2h", "03T09:00"),
            ("-90min", "03T09:30"),
            ("1 day ago", "02T11:00"),
            ("Yesterday", "01T23:00"),
            ("9:30", "03T08:30"),
            ("2026-03-02", "01T23:00"),
            ("2026-03-02 14:30", "02T13:30"),
            ("2026-03-02T14:30:00Z", "02T14:30"),
            ("@1772548200", "03T14:30"),
        ] {
            let expected = format!("2026-03-{utc}Z").parse().ok();
            assert_eq!(resolve(text, &now), expected, "{text}");
        }
        for ambiguous in ["10", "03/02/2026", ""] {
            assert_eq!(resolve(ambiguous, &now), None, "{ambiguous}");
        }
    }
}
