//! Which functions of a module may call which.

use rustc_hash::FxHashSet;

use crate::ir::{FuncId, Module, Operand, Symbol, SymbolKind};

/// The calls of a module. An indirect call may reach any device function whose address is taken.
#[derive(Debug)]
pub struct CallGraph {
    /// For each function, those that it calls by name, sorted.
    pub callees: Vec<Vec<FuncId>>,
    /// For each function, whether it calls through a register.
    pub calls_indirectly: Vec<bool>,
    /// For each function, whether it is named anywhere but as the target of a call.
    pub address_taken: Vec<bool>,
    indirect_targets: Vec<FuncId>,
}

impl CallGraph {
    /// Finds the calls.
    pub fn new(module: &Module<'_>) -> Self {
        let count = module.functions.len();
        let mut callees = vec![Vec::new(); count];
        let mut calls_indirectly = vec![false; count];
        let in_tables: FxHashSet<&str> = (module.variables.iter())
            .filter_map(|variable| variable.initializer)
            .flat_map(|text| {
                text.split(|c: char| !(c.is_ascii_alphanumeric() || matches!(c, '_' | '$')))
            })
            .collect();
        let mut address_taken: Vec<_> = module
            .functions
            .iter()
            .map(|function| in_tables.contains(function.name))
            .collect();
        for id in &module.aliased {
            address_taken[id.index()] = true;
        }
        for (index, function) in module.functions.iter().enumerate() {
            for instruction in function.body.iter().flat_map(|body| &body.instructions) {
                match instruction.call().map(|call| call.callee()) {
                    Some(Some(callee)) => {
                        callees[index].push(callee);
                        calls_indirectly[index] |= module.functions[callee.index()].body.is_none()
                            && address_taken[callee.index()];
                    }
                    Some(None) => calls_indirectly[index] = true,
                    None => {
                        for operand in &instruction.operands {
                            if let Operand::Symbol(
                                Symbol {
                                    kind: SymbolKind::Function(id),
                                    ..
                                },
                                _,
                            ) = operand
                            {
                                address_taken[id.index()] = true;
                            }
                        }
                    }
                }
            }
            callees[index].sort_unstable();
            callees[index].dedup();
        }
        let is_target = |&index: &usize| address_taken[index] && !module.functions[index].is_kernel;
        let indirect_targets = (0..count).filter(is_target).map(FuncId::new).collect();
        Self {
            callees,
            calls_indirectly,
            address_taken,
            indirect_targets,
        }
    }

    /// `from`, and then every function that may run during a call of it.
    pub fn reachable(&self, from: FuncId) -> Vec<FuncId> {
        let mut found = vec![from];
        let mut seen = FxHashSet::from_iter([from]);
        let mut indirect = &self.indirect_targets[..];
        let mut next = 0;
        while let Some(&caller) = found.get(next) {
            next += 1;
            let unnamed = if self.calls_indirectly[caller.index()] {
                std::mem::take(&mut indirect)
            } else {
                &[]
            };
            found.extend(
                self.callees[caller.index()]
                    .iter()
                    .chain(unnamed)
                    .filter(|&&callee| seen.insert(callee)),
            );
        }
        found
    }

    /// For each function, whether a call of it may run one for which `is_wanted` holds.
    pub fn reaches(&self, is_wanted: impl Fn(FuncId) -> bool) -> Vec<bool> {
        // One more node stands for the target of an indirect call.
        let indirect = self.callees.len();
        let mut callers = vec![Vec::new(); indirect + 1];
        for (caller, callees) in self
            .callees
            .iter()
            .chain([&self.indirect_targets])
            .enumerate()
        {
            for callee in callees {
                callers[callee.index()].push(caller);
            }
        }
        callers[indirect].extend((0..indirect).filter(|&caller| self.calls_indirectly[caller]));
        let mut reaches = vec![false; indirect + 1];
        let mut pending: Vec<_> = (0..indirect)
            .filter(|&index| is_wanted(FuncId::new(index)))
            .collect();
        while let Some(function) = pending.pop() {
            if !std::mem::replace(&mut reaches[function], true) {
                pending.extend(&callers[function]);
            }
        }
        reaches.truncate(indirect);
        reaches
    }
}
