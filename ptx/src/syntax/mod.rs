//! PTX text as a tree: a lossless parser, and a printer for rewritten functions.
//!
//! The tree borrows from the text and keeps spans into it, so whatever is not rewritten is copied
//! byte for byte. Instructions are parsed by shape and not by name, so unknown ones pass through.

mod body;
mod declaration;
mod instruction;
mod lexer;
mod module;
mod operand;
mod print;
#[cfg(test)]
mod tests;
mod tree;
mod types;

pub use instruction::*;
pub use lexer::SyntaxError;
pub use module::{parse, version};
pub use print::Names;
pub use tree::*;
pub use types::*;

/// The deepest nesting of scopes, or of brackets in an operand, that is accepted.
pub const MAX_NESTING: usize = 64;
/// The longest text that is accepted, in bytes.
pub const MAX_TEXT_BYTES: usize = 1 << 30;
