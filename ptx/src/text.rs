//! Edits to a text by position.

use crate::syntax::Span;

/// Replaces spans of `text` that do not overlap. Those that start together keep their order.
pub fn splice(text: &str, mut edits: Vec<(Span, String)>) -> String {
    edits.sort_by_key(|(span, _)| span.start);
    let mut out =
        String::with_capacity(text.len() + edits.iter().map(|(_, new)| new.len()).sum::<usize>());
    let mut done = 0;
    for (span, new) in edits {
        out.extend([&text[done..span.start], &new]);
        done = span.end;
    }
    out + &text[done..]
}

/// Where `part`, a slice of `text`, starts.
pub fn offset_in(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}
