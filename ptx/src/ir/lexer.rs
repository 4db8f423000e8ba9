//! A cursor over PTX text that reads one token at a time.

/// Why a text is not PTX, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct SyntaxError {
    /// The line, from 1.
    pub line: usize,
    /// What is wrong.
    pub message: String,
}

pub(super) type Result<T> = std::result::Result<T, SyntaxError>;

/// Tokens are slices of the text: a word, a `.directive`, a number, a string or one other
/// character. The token at the end of the text is empty.
#[derive(Clone)]
pub(super) struct Lexer<'a> {
    pub text: &'a str,
    /// The next token.
    pub token: &'a str,
    /// Where the next token starts.
    pub start: usize,
    /// Where the previous token ended.
    pub end: usize,
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}

/// Whether a token is a name or a mnemonic.
pub(super) fn is_word(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_alphabetic() || matches!(c, '_' | '$' | '%'))
}

/// The value of an integer literal.
pub(super) fn integer(token: &str) -> Option<u64> {
    let digits = token.strip_suffix('U').unwrap_or(token);
    match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16).ok(),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2).ok(),
        [b'0', _, ..] => u64::from_str_radix(digits, 8).ok(),
        _ => digits.parse().ok(),
    }
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut lexer = Self {
            text,
            token: "",
            start: 0,
            end: 0,
        };
        lexer.bump();
        lexer
    }

    /// Takes the next token.
    pub fn bump(&mut self) -> &'a str {
        let taken = self.token;
        self.end = self.start + taken.len();
        self.start = self.skip_blanks(self.end);
        self.token = &self.text[self.start..self.token_end(self.start)];
        taken
    }

    fn skip_blanks(&self, mut at: usize) -> usize {
        let past = |from: usize, closer: &str| {
            self.text[from..]
                .find(closer)
                .map_or(self.text.len(), |found| from + found + closer.len())
        };
        loop {
            match &self.text.as_bytes()[at..] {
                [0..=b' ', ..] => at += 1,
                [b'/', b'/', ..] | [b'#', ..] => at = past(at, "\n"),
                [b'/', b'*', ..] => at = past(at + 2, "*/"),
                _ => return at,
            }
        }
    }

    fn token_end(&self, start: usize) -> usize {
        let bytes = self.text.as_bytes();
        let Some(first) = self.text[start..].chars().next() else {
            return start;
        };
        let mut at = start + first.len_utf8();
        if first == '"' {
            return self.text[at..]
                .find('"')
                .map_or(bytes.len(), |found| at + found + 1);
        }
        let directive = first == '.';
        if !(directive || first == '%' || is_word_byte(bytes[start])) {
            return at;
        }
        let decimal =
            first.is_ascii_digit() && !bytes.get(at).is_some_and(|b| b"xXfFdD".contains(b));
        loop {
            match &bytes[at..] {
                [b'e' | b'E', b'+' | b'-', ..] if decimal => at += 2,
                [byte, ..] if is_word_byte(*byte) => at += 1,
                [b'.', ..] if !directive => at += 1,
                [b':', b':', ..] => at += 2,
                // A ratio, as in `.sp::2:4`. No instruction after a label starts with a digit.
                [b':', b'0'..=b'9', ..] if bytes[at - 1].is_ascii_digit() => at += 1,
                _ => return at,
            }
        }
    }

    /// Takes the next token if it is `token`.
    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.token == token;
        if found {
            self.bump();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) {
            Ok(())
        } else {
            Err(self.expected(&format!("`{token}`")))
        }
    }

    pub fn word(&mut self) -> Result<&'a str> {
        if is_word(self.token) {
            Ok(self.bump())
        } else {
            Err(self.expected("a name"))
        }
    }

    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let value = integer(self.token).and_then(|value| T::try_from(value).ok());
        let value = value.ok_or_else(|| self.expected("a number"))?;
        self.bump();
        Ok(value)
    }

    /// Takes tokens up to and including `last`.
    pub fn skip_past(&mut self, last: &str) -> Result<()> {
        while !self.token.is_empty() && self.token != last {
            self.bump();
        }
        self.expect(last)
    }

    /// The text from `start` to the end of the last token taken.
    pub fn since(&self, start: usize) -> &'a str {
        &self.text[start..self.end.max(start)]
    }

    pub fn expected(&self, what: &str) -> SyntaxError {
        if self.token.is_empty() {
            return self.error(format!("expected {what}, but the text ends"));
        }
        self.error(format!("expected {what}, found {}", quoted(self.token)))
    }

    pub fn error(&self, message: String) -> SyntaxError {
        let line = 1 + self.text.as_bytes()[..self.start]
            .iter()
            .filter(|&&b| b == b'\n')
            .count();
        SyntaxError { line, message }
    }
}

/// The start of `token`, made safe to show in a terminal.
pub(super) fn quoted(token: &str) -> String {
    let shown: String = token
        .chars()
        .take(40)
        .flat_map(char::escape_debug)
        .collect();
    format!("`{shown}`")
}
