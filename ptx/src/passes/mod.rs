//! The passes, which `pipeline.rs` puts in order. Each changes the module through its editor.

pub mod allocas;
pub mod checks;
pub mod deferred;
pub mod frequencies;
pub mod imports;
pub mod inline;
pub mod library;
pub mod padding;
pub mod shared;
pub mod spills;
pub mod tags;

use crate::emit::CALL_LABELS;
use crate::ir::{Body, Editor, InstId, Instruction, LabelKind, Statement, SyntaxError};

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

/// The labels around calls of the library, each as a statement's index and the instruction behind it.
fn call_labels(body: &Body<'_>) -> Vec<(usize, InstId)> {
    let is_one = |name: &str| {
        let stem = name.strip_prefix("$gs_").unwrap_or_default();
        CALL_LABELS.contains(&stem.trim_end_matches(|c: char| c.is_ascii_digit()))
    };
    let label = |(index, statement): (usize, &Statement<'_>)| match *statement {
        Statement::Label(id) if is_one(body[id].name) => match body[id].kind {
            LabelKind::Code(at) => Some((index, at)),
            _ => None,
        },
        _ => None,
    };
    body.statements
        .iter()
        .enumerate()
        .filter_map(label)
        .collect()
}
