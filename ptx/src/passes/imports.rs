//! Lets a kernel that is compiled apart from its module use that module's variables.
//!
//! The host writes their addresses into a constant table. Each function starts by loading those
//! that it uses, into registers of the variables' names.
//!
//! No module can see another's constant bank. But a bank is ordinary memory, so the kernel reads its
//! constants from there with global loads. A copy of the bank would have to be made before each launch,
//! since kernels can write to it too.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::Result;
use crate::device::{is_library_symbol, symbol};
use crate::flow::{Cfg, Dominators, Loops};
use crate::ir::{
    At, Body, Editor, Edits, Function, Instruction, Item, ItemKind, Module, Names, Operand,
    StateSpace, SymbolKind,
};
use crate::pipeline::Context;
use crate::split::is_state;
use crate::{Entries, Imports, Options};

/// The mnemonic that does to a global address what `instruction` does to a constant one.
fn in_global_memory(instruction: &Instruction<'_>) -> Option<String> {
    let mnemonic = instruction.mnemonic.trim_ascii_end();
    let is_plain = instruction.modifiers().count() == 2 + usize::from(instruction.lanes() > 1);
    match mnemonic.strip_prefix("ld.const.") {
        Some(rest) if is_plain => Some(format!("ld.global.nc.{rest}")),
        _ => (mnemonic == "cvta.const.u64").then(|| "cvta.global.u64".to_owned()),
    }
}

/// Whether `function` does the same if the addresses of constants are global ones: it takes each from
/// a variable, keeps it in 64 bits, and only loads through it or makes it generic.
pub(crate) fn can_import_constants(
    module: &Module<'_>,
    function: &Function<'_>,
    options: &Options,
) -> bool {
    let Some(body) = &function.body else {
        return true;
    };
    let is_constant = |kind| match kind {
        SymbolKind::Module(index) => module.variables[index].space == StateSpace::Const,
        _ => false,
    };
    let mut addresses = BTreeSet::new();
    loop {
        let (known, mut has_strangers) = (addresses.len(), false);
        for instruction in &body.instructions {
            let mut has_address = false;
            let written = usize::from(instruction.destination().is_some());
            for operand in &instruction.operands[written..] {
                operand.for_each_leaf(&mut |leaf| match leaf {
                    Operand::Symbol(symbol, _) => has_address |= is_constant(symbol.kind),
                    Operand::Register(register) => has_address |= addresses.contains(register),
                    _ => {}
                });
            }
            if instruction.spaces().any(|own| own == StateSpace::Const) {
                // A suppressed read beyond a variable cannot fault in the bank, but could outside.
                if options.permissive || in_global_memory(instruction).is_none() {
                    return false;
                }
                has_strangers |= !has_address;
            } else if has_address && instruction.opcode != "setp" {
                let is_sum =
                    ["mov", "add", "sub", "mad", "or", "selp"].contains(&instruction.opcode);
                match instruction.writes()[..] {
                    [result] if is_sum && body[result].ty.bits == 64 => addresses.insert(result),
                    _ => return false,
                };
            }
        }
        if addresses.len() == known {
            return !has_strangers;
        }
    }
}

/// Whether global loads in place of its constant ones would slow `body` down. An instruction takes a
/// constant as an operand for free.
pub(crate) fn leans_on_constants(body: &Body<'_>) -> bool {
    const FEW_LOADS: usize = 8;
    let is_load = |own: &Instruction<'_>| own.mnemonic.starts_with("ld.const");
    let loads = body.instructions.iter().filter(|own| is_load(own));
    let count = loads.clone().count();
    if !(1..=FEW_LOADS).contains(&count) {
        return count > 0;
    }
    // Compilers move loads out of loops, where the values then take registers.
    let values: BTreeSet<_> = loads.flat_map(Instruction::writes).collect();
    let cfg = Cfg::new(body);
    let loops = Loops::new(&cfg, &Dominators::new(&cfg));
    let mut repeated = (body.iter()).filter(|&(id, _)| loops.innermost(cfg.block_of(id)).is_some());
    repeated.any(|(_, own)| {
        let mut registers = own.operands.iter().filter_map(Operand::register);
        is_load(own) || registers.any(|register| values.contains(&register))
    })
}

/// The indexes of the module's variables that `instruction` names.
fn named(instruction: &Instruction<'_>) -> Vec<usize> {
    let mut indexes = Vec::new();
    for operand in &instruction.operands {
        operand.for_each_leaf(&mut |leaf| {
            if let Operand::Symbol(symbol, _) = leaf
                && let SymbolKind::Module(index) = symbol.kind
            {
                indexes.push(index);
            }
        });
    }
    indexes
}

/// Turns the program's constant loads in `body` into global ones. `constant` is any variable in the bank.
fn read_by_address<'a>(
    editor: &Editor<'a>,
    body: &Body<'a>,
    constant: &str,
    edits: &mut Edits<'a>,
) {
    const WRAPPED: &str = "%gs_constant";
    let _ = writeln!(edits.at(At::Start), ".reg .b64 {WRAPPED};");
    for (id, instruction) in body.iter() {
        let Some(mnemonic) = in_global_memory(instruction) else {
            continue;
        };
        if let Some(Operand::Address(base, _)) = instruction.operands.get(1)
            && matches!(**base, Operand::Symbol(symbol, _) if is_library_symbol(symbol.name))
        {
            continue;
        }
        let mut instruction = instruction.clone();
        instruction.mnemonic = editor.keep(&mnemonic);
        // Addresses in a bank wrap around at 32 bits, and so do their checks.
        if let [_, Operand::Address(base, _)] = &mut instruction.operands[..]
            && let Some(address) = base.register()
        {
            let address = Names::declared(body).register(address);
            let _ = writeln!(
                edits.at(At::Before(id)),
                "sub.s64 {WRAPPED}, {address}, {constant}; cvt.s64.s32 {WRAPPED}, {WRAPPED};
                add.s64 {WRAPPED}, {WRAPPED}, {constant};"
            );
            **base = Operand::Special(WRAPPED);
        }
        edits.set(id, instruction);
    }
}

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
    editor.edit_all(|editor, _, body, edits| {
        let indexes = body.instructions.iter().flat_map(named);
        let slots: BTreeSet<_> = indexes
            .flat_map(|own| imported.binary_search(&own))
            .collect();
        let mut used = slots
            .iter()
            .map(|&slot| &editor.module.variables[imported[slot]]);
        if let Some(constant) = used.find(|own| own.space == StateSpace::Const) {
            read_by_address(editor, body, constant.name, edits);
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
