//! The passes, which `pipeline.rs` puts in order. Each changes the module through its editor.

pub mod allocas;
pub mod checks;
pub mod deferred;
pub mod imports;
pub mod inline;
pub mod library;
pub mod padding;
pub mod shared;
pub mod spills;
pub mod tags;

use crate::ir::{Editor, Instruction, SyntaxError};

type Result<T = ()> = std::result::Result<T, SyntaxError>;

/// An `ld.param` or `st.param`, for a place that has moved to local memory.
fn in_local_memory<'a>(editor: &Editor<'a>, instruction: &Instruction<'a>) -> Instruction<'a> {
    let parts = instruction.mnemonic.split('.');
    let parts = parts.map(|part| {
        if part.starts_with("param") {
            "local"
        } else {
            part
        }
    });
    Instruction {
        mnemonic: editor.keep(&Vec::from_iter(parts).join(".")),
        ..instruction.clone()
    }
}
