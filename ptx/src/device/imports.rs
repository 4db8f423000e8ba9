//! Lets a kernel that is compiled apart from its module use that module's global variables.
//!
//! The host writes their addresses into a constant table. Each function starts by loading those
//! that it uses, into registers of the variables' names.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::symbol;
use crate::split::is_state;
use crate::syntax::{Function, ItemKind, Module, Operand, Span, SymbolKind};
use crate::{Entries, Imports, Options};

/// The variables that a module takes from another.
#[derive(Debug, Default)]
pub struct Table {
    symbol: String,
    /// Indexes into [`Module::variables`], in order.
    variables: Vec<usize>,
}

impl Table {
    /// Empty unless one entry is instrumented on its own.
    pub fn new(module: &Module<'_>, options: &Options) -> Self {
        let is_apart = matches!(options.entries, Entries::Only(_));
        let shared = |&index: &usize| is_apart && is_state(&module.variables[index]);
        Self {
            symbol: symbol(options.tag, "imports"),
            variables: (0..module.variables.len()).filter(shared).collect(),
        }
    }

    /// Whether the variable of this index is imported.
    pub fn has(&self, variable: usize) -> bool {
        self.variables.binary_search(&variable).is_ok()
    }

    /// What `function` must start with.
    pub fn prologue(&self, module: &Module<'_>, function: &Function<'_>) -> String {
        let mut used = BTreeSet::new();
        let operands = function.instructions().flat_map(|inst| &inst.operands);
        for operand in operands.filter(|_| !self.variables.is_empty()) {
            operand.for_each_leaf(&mut |leaf| {
                if let Operand::Symbol(symbol, _) = leaf
                    && let SymbolKind::Module(index) = symbol.kind
                {
                    used.extend(self.variables.binary_search(&index));
                }
            });
        }
        let mut text = String::new();
        for slot in used {
            let (name, table) = (module.variables[self.variables[slot]].name, &self.symbol);
            let offset = slot * size_of::<u64>();
            let _ = writeln!(
                text,
                "\t.reg .b64 {name};\n\tld.const.u64 {name}, [{table}+{offset}];"
            );
        }
        text
    }

    /// Adds the edits that put the table in place of the variables, and tells the host of it.
    pub fn declare(&self, module: &Module<'_>, edits: &mut Vec<(Span, String)>) -> Option<Imports> {
        let (symbol, count) = (self.symbol.clone(), self.variables.len());
        if count == 0 {
            return None;
        }
        let table = format!("\n.visible .const .align 8 .u64 {symbol}[{count}];");
        edits.push((module.header_end..module.header_end, table));
        for item in &module.items {
            if matches!(&item.kind, ItemKind::Variables(own) if own.clone().all(|one| self.has(one)))
            {
                edits.push((item.span.clone(), String::new()));
            }
        }
        let names = self.variables.iter().map(|&one| module.variables[one].name);
        Some(Imports {
            symbol,
            variables: names.map(str::to_owned).collect(),
        })
    }
}
