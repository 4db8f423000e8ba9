//! Cuts a module into one small module for each kernel, where no kernel could tell.
//!
//! Template libraries hold hundreds of kernels of which a program uses a few, and compiling checks
//! into all of them takes long.

use crate::flow::CallGraph;
use crate::syntax::{FuncId, Function, Module, Operand, StateSpace, SymbolKind, Variable};
use crate::text::splice;

/// How the compiler's own constants are named: string literals, `__func__`, and libdevice's tables.
const LITERALS: [&str; 3] = ["$str", "__unnamed_", "__cudart_"];

/// Whether kernels, or the host, can share something through `variable`.
fn is_state(variable: &Variable<'_>) -> bool {
    let own = matches!(
        variable.space,
        StateSpace::Shared | StateSpace::Local | StateSpace::Param | StateSpace::Reg
    );
    let literal = variable.initializer.is_some()
        && LITERALS
            .iter()
            .any(|start| variable.name.starts_with(start));
    !own && !literal
}

fn uses_state(module: &Module<'_>, function: &Function<'_>) -> bool {
    let mut found = false;
    for operand in function.instructions().flat_map(|own| &own.operands) {
        operand.for_each_leaf(&mut |leaf| {
            if let Operand::Symbol(symbol, _) = leaf {
                found |= symbol.kind == SymbolKind::Unknown
                    || module.variable(function, symbol.kind).is_some_and(is_state);
            }
        });
    }
    found
}

/// Whether each kernel would do the same in a module of its own: no variable is used, and no
/// function's address is taken.
pub fn is_separable(module: &Module<'_>) -> bool {
    let calls = CallGraph::new(module);
    !module.debug
        && module.aliased.is_empty()
        && !calls
            .address_taken
            .iter()
            .chain(&calls.calls_indirectly)
            .any(|&so| so)
        && !module
            .functions
            .iter()
            .any(|function| uses_state(module, function))
}

/// The text of a separable `module` with only `kernel` and what that calls.
pub fn separate(module: &Module<'_>, kernel: &str) -> Option<String> {
    let index = module
        .functions
        .iter()
        .position(|function| function.is_kernel && function.name == kernel)?;
    let mut kept = vec![false; module.functions.len()];
    kept[index] = true;
    for function in CallGraph::new(module).reachable(FuncId::new(index)) {
        kept[function.index()] = true;
    }
    let dropped = module.functions.iter().zip(kept).filter(|(_, kept)| !kept);
    let headers =
        dropped.flat_map(|(function, _)| function.prototypes.iter().chain([&function.header]));
    let cuts = headers.map(|header| (header.span.clone(), String::new()));
    Some(splice(module.text, cuts.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::parse;

    fn text(variable: &str, use_it: &str) -> String {
        format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n{variable}\n.global .u32 unused;
            .func inner();
            .func outer() {{ call.uni inner; ret; }}
            .func inner() {{ ret; }}
            .visible .entry calls() {{ call.uni outer; ret; }}
            .visible .entry alone() {{ .reg .b64 %a; {use_it} ret; }}"
        )
    }

    #[test]
    fn a_kernel_keeps_what_it_calls_and_nothing_else() {
        let text = text("", "");
        let module = parse(&text).unwrap();
        for (kernel, expected) in [
            ("calls", &["calls", "inner", "outer"][..]),
            ("alone", &["alone"]),
        ] {
            let part = separate(&module, kernel).unwrap();
            let mut names: Vec<_> = parse(&part)
                .unwrap()
                .functions
                .iter()
                .map(|function| function.name)
                .collect();
            names.sort_unstable();
            assert_eq!(names, expected);
        }
        assert_eq!(separate(&module, "outer"), None);
    }

    #[test]
    fn variables_and_function_pointers_tie_kernels_together() {
        for (variable, use_it, separable) in [
            (".shared .u32 v;", "mov.u64 %a, v;", true),
            (".global .b8 $str[2] = {97, 0};", "mov.u64 %a, $str;", true),
            (".global .u32 v;", "mov.u64 %a, v;", false),
            (".const .u64 v = 1;", "ld.const.u64 %a, [v];", false),
            ("", "mov.u64 %a, inner;", false),
        ] {
            assert_eq!(
                is_separable(&parse(&text(variable, use_it)).unwrap()),
                separable,
                "{variable} {use_it}"
            );
        }
    }
}
