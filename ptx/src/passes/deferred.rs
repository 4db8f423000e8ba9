//! Kernels that may not call the library before they end: each way out leads to the code that
//! asks for the verdicts which it has put off.

use std::fmt::Write;

use super::Result;
use crate::device::DEFERRED_LABEL;
use crate::ir::{LabelKind, Names};
use crate::pipeline::Context;

pub fn redirect_exits(context: &mut Context<'_, '_>) -> Result {
    for checked in context.checked.iter().filter(|own| own.traits.defers) {
        context.editor.edit(checked.id, |_, _, body, edits| {
            let label = body
                .labels
                .iter()
                .find(|label| label.name == DEFERRED_LABEL);
            let Some(&LabelKind::Code(end)) = label.map(|label| &label.kind) else {
                return;
            };
            for (inst, exit) in body
                .iter()
                .take(end.index())
                .filter(|(_, own)| own.is_exit())
            {
                let guard = Names::declared(body).prefix(exit);
                let _ = writeln!(edits.replace(inst), "{guard}bra {DEFERRED_LABEL};");
            }
        })?;
    }
    Ok(())
}
