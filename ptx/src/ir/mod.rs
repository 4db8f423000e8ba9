//! The one form that a module has from parsing to printing.
//!
//! The tree borrows from the text. Instructions are parsed by shape and not by name, so unknown ones
//! pass through. Analyses read the tree, and passes change it through an [`Editor`].

mod body;
mod declaration;
mod display;
mod edit;
mod instruction;
mod lexer;
mod module;
mod names;
mod operand;
#[cfg(test)]
mod tests;
mod tree;
mod types;
mod verify;

pub use edit::{At, Builder, Editor, Edits};
pub use instruction::*;
pub use lexer::SyntaxError;
pub use module::{parse, version};
pub use names::Names;
pub use tree::*;
pub use types::*;
pub use verify::{Violation, verify};

/// The deepest nesting of scopes, or of brackets in an operand, that is accepted.
pub const MAX_NESTING: usize = 64;
/// The longest text that is accepted, in bytes.
pub const MAX_TEXT_BYTES: usize = 1 << 30;
