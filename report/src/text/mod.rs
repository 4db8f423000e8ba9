//! The text form: a headline, then indented detail.

mod finding;
mod shorten;
mod summary;

pub(crate) use finding::{describe, finding};
pub use summary::size;
pub(crate) use summary::{Detail, summary};

/// The words by which scripts know a finding.
pub(crate) const MARKER: &str = "ERROR: gpusafe:";

/// A headline and its detail. It is escaped as a whole when rendered, so no name can get past that.
pub(crate) struct Paragraph {
    headline: String,
    detail: Vec<String>,
}

impl Paragraph {
    pub fn new(headline: impl Into<String>) -> Self {
        Self {
            headline: headline.into(),
            detail: Vec::new(),
        }
    }

    fn add(&mut self, depth: usize, line: impl std::fmt::Display) {
        self.detail.push(format!("{:1$}{line}", "", 2 * depth));
    }

    /// The paragraph after `prefix`, with a last line feed.
    fn render_after(&self, prefix: &str) -> String {
        let mut text = format!("{prefix}{}\n", escape(&self.headline));
        for line in &self.detail {
            text += &format!("    {}\n", escape(line));
        }
        text
    }

    pub fn render(&self, pid: u32, label: &str) -> String {
        self.render_after(&format!("=={pid}== {label}: gpusafe: "))
    }

    pub fn render_bare(&self) -> String {
        self.render_after("")
    }
}

/// Control characters, and those that break a line or reorder text.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line that can neither drive a terminal nor pass for a finding.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.replace(MARKER, r"ERROR\x3a gpusafe:").chars() {
        if is_unprintable(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// A number with its noun: `1 byte`, `2 launches`.
pub fn counted(count: u64, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with("ch") || noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}
