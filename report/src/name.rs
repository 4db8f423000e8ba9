//! Names of kernels, functions and variables.

use serde::{Deserialize, Serialize};

/// Longer names are shown as they are: demangling can grow a name exponentially.
const LONGEST_DEMANGLED: usize = 16 << 10;

/// A symbol in both of its spellings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name {
    /// As in the source.
    pub name: String,
    /// As in the binary.
    pub mangled: String,
}

impl Name {
    /// The name of the symbol `mangled`.
    pub fn new(mangled: &str) -> Self {
        Self {
            name: demangle(mangled),
            mangled: mangled.to_owned(),
        }
    }

    /// Both spellings.
    pub fn spellings(&self) -> [&str; 2] {
        [&self.name, &self.mangled]
    }
}

/// The C++ spelling of `symbol`, or `symbol` itself if it is not mangled.
pub fn demangle(symbol: &str) -> String {
    // Without the prefix, a C function named `f` would be read as the type `float`.
    let parsed = symbol
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(symbol).ok())
        .flatten();
    let mut text = Bounded(String::new());
    match parsed.map(|parsed| parsed.structured_demangle(&mut text, &Default::default())) {
        Some(Ok(())) => text.0,
        _ => symbol.to_owned(),
    }
}

struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, part: &str) -> std::fmt::Result {
        if self.0.len() + part.len() > LONGEST_DEMANGLED {
            return Err(std::fmt::Error);
        }
        self.0.push_str(part);
        Ok(())
    }
}
