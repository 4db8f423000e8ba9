//! Parsers for the values of options. An error says what was expected.

use std::ops::RangeInclusive;

use gpusafe_report::{Keyword, Pattern};

pub(crate) type Parsed<T> = Result<T, String>;

pub(crate) fn switch(text: &str) -> Parsed<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("1 or 0 (also on or off, true or false, yes or no)".to_owned()),
    }
}

pub(crate) fn keyword<K: Keyword>(text: &str) -> Parsed<K> {
    K::from_word(text).ok_or_else(|| K::words().collect::<Vec<_>>().join(" or "))
}

pub(crate) fn number<N: std::str::FromStr + PartialOrd + std::fmt::Display>(
    text: &str,
    range: RangeInclusive<N>,
) -> Parsed<N> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("a number from {} to {}", range.start(), range.end()))
}

pub(crate) fn percent(text: &str) -> Parsed<f64> {
    number(text.strip_suffix('%').unwrap_or(text), 0.0..=100.0)
}

pub(crate) fn size(text: &str) -> Parsed<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let shift = match &*unit.trim_start().to_ascii_lowercase() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let count = text[..text.len() - unit.len()].parse::<u64>().ok();
    count
        .zip(shift)
        .and_then(|(count, shift)| count.checked_mul(1 << shift))
        .ok_or_else(|| "a whole number of bytes, or of K, M or G, such as 64M".to_owned())
}

pub(crate) fn alignment(text: &str) -> Parsed<u64> {
    size(text)
        .ok()
        .filter(|bytes| bytes.is_power_of_two() && (16..=4096).contains(bytes))
        .ok_or_else(|| "a power of two from 16 to 4096".to_owned())
}

pub(crate) fn pattern(text: &str) -> Parsed<Pattern> {
    match text {
        "" => Err("part of a kernel's name".to_owned()),
        _ => Ok(Pattern::new(text)),
    }
}
