//! Lets a kernel that is compiled apart from its module use that module's global variables.
//!
//! The host writes their addresses into a constant table. Each function starts by loading those
//! that it uses, into registers of the variables' names.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::Result;
use crate::device::symbol;
use crate::ir::{At, Item, ItemKind, Operand, SymbolKind};
use crate::pipeline::Context;
use crate::split::is_state;
use crate::{Entries, Imports};

pub fn replace_variables(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        options,
        plan,
        ..
    } = context;
    let variables = &editor.module.variables;
    let imported: Vec<_> = (0..variables.len())
        .filter(|&own| is_state(&variables[own]))
        .collect();
    if imported.is_empty() || !matches!(options.entries, Entries::Only(_)) {
        return Ok(());
    }
    let names: Vec<_> = imported
        .iter()
        .map(|&own| variables[own].name.to_owned())
        .collect();
    let table = symbol(options.tag, "imports");
    editor.insert(
        0,
        &format!(".visible .const .align 8 .u64 {table}[{}];", names.len()),
    )?;
    editor.edit_all(|_, function, _, edits| {
        let mut slots = BTreeSet::new();
        for operand in function.instructions().flat_map(|inst| &inst.operands) {
            operand.for_each_leaf(&mut |leaf| {
                if let Operand::Symbol(symbol, _) = leaf
                    && let SymbolKind::Module(index) = symbol.kind
                {
                    slots.extend(imported.binary_search(&index));
                }
            });
        }
        for slot in slots {
            let (name, offset) = (&names[slot], slot * size_of::<u64>());
            let _ = writeln!(
                edits.at(At::Start),
                ".reg .b64 {name}; ld.const.u64 {name}, [{table}+{offset}];"
            );
        }
    })?;
    let is_imported = |item: &Item<'_>| match &item.kind {
        ItemKind::Variables(own) => own.clone().all(|one| imported.binary_search(&one).is_ok()),
        _ => false,
    };
    editor.module.items.retain(|item| !is_imported(item));
    plan.imports = Some(Imports {
        symbol: table,
        variables: names,
    });
    Ok(())
}
