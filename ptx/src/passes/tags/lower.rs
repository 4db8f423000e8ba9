//! Turns the copies that stand for changes of tag into the real thing.

use std::fmt::Write;

use super::{PLAIN, UNWIND, print_symbol};
use crate::device::frames::{DELTA, LATEST, TAGGED};
use crate::device::template;
use crate::ir::{Names, Operand};
use crate::passes::Result;
use crate::pipeline::Context;

const UNTAG: &str = include_str!("../../device/untag.ptx");
const UNWINDING: &str = include_str!("../../device/frames/unwind.ptx");

pub fn lower(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        options,
        library,
        ..
    } = context;
    let Some(print) = editor.module.id_of(&print_symbol(options)) else {
        return Ok(());
    };
    // The library brings its own declaration.
    editor.remove_prototypes(print);
    let mut prints = false;
    editor.edit_all(|_, _, body, edits| {
        let names = Names::declared(body);
        for (inst, own) in body.iter().filter(|(_, own)| own.guard.is_none()) {
            prints |= own.call().is_some_and(|call| call.callee() == Some(print));
            let [Operand::Register(to), from, ..] = &own.operands[..] else {
                continue;
            };
            let (to, from) = (body[*to].name, || names.operand(from));
            match own.mnemonic {
                "mov.b64" if to.starts_with(PLAIN) => {
                    template::expand(
                        edits.replace(inst),
                        UNTAG,
                        &[&[("plain", to), ("tagged", &from())]],
                    );
                }
                "mov.b64" if to == UNWIND => {
                    let values = [("limit", &*from()), ("latest", LATEST)];
                    template::expand(edits.replace(inst), UNWINDING, &[&values]);
                }
                "selp.b64" if to.starts_with(TAGGED) => {
                    let delta = to.replace(TAGGED, DELTA);
                    let _ = writeln!(edits.replace(inst), "add.s64 {to}, {}, {delta};", from());
                }
                _ => {}
            }
        }
    })?;
    library.with_tags(prints);
    Ok(())
}
