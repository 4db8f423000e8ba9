//! Patterns for names and paths, as the sanitizers have them.

/// Matches any part of a name. `*` stands for any text; `^` and `$` tie it to the start and the end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// The text between wildcards. The first is a prefix and the last a suffix of a match.
    parts: Vec<String>,
}

impl Pattern {
    /// The pattern written as `text`.
    pub fn new(text: &str) -> Self {
        let text = text
            .strip_prefix('^')
            .map_or(format!("*{text}"), Into::into);
        let text = text
            .strip_suffix('$')
            .map_or(format!("{text}*"), Into::into);
        Self {
            parts: text.split('*').map(Into::into).collect(),
        }
    }

    /// Whether `name` matches.
    pub fn matches(&self, name: &str) -> bool {
        let [first, middle @ .., last] = &self.parts[..] else {
            return self.parts == [name];
        };
        let mut parts = middle.iter();
        name.strip_prefix(first)
            .and_then(|rest| rest.strip_suffix(last))
            .and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
            .is_some()
    }
}
