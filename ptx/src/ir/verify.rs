//! Finds what a pass may have broken, and ptxas would refuse without saying which pass that was.

use rustc_hash::FxHashSet;

use super::{Body, Function, Instruction, ItemKind, Module, Operand, Statement, SymbolKind};

/// How the names of the registers start that gpusafe adds. No special register does.
const ADDED_REGISTER: &str = "%gs_";

/// What is wrong, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("in {function}: {problem}")]
pub struct Violation {
    function: String,
    problem: String,
}

/// Checks that each name is declared before its use, and each label once in its scope, and that each
/// call fits its callee. A name for which `is_promised` holds may still lack its declaration.
pub fn verify(module: &Module<'_>, is_promised: impl Fn(&str) -> bool) -> Result<(), Violation> {
    let mut verifier = Verifier {
        module,
        declared: FxHashSet::default(),
        is_promised: &is_promised,
    };
    for item in &module.items {
        let (function, outcome) = match &item.kind {
            ItemKind::Variables(indexes) => {
                let variables = module.variables[indexes.clone()].iter();
                verifier.declared.extend(variables.map(|own| own.name));
                continue;
            }
            ItemKind::Prototype(id, prototype) => {
                verifier.declared.insert(prototype.name);
                let function = &module.functions[id.index()];
                let fits = prototype.params.len() == function.params.len();
                (
                    function,
                    require(fits, || "a prototype has other parameters".into()),
                )
            }
            ItemKind::Definition(id) => {
                let function = &module.functions[id.index()];
                verifier.declared.insert(function.name);
                (
                    function,
                    function
                        .body
                        .iter()
                        .try_for_each(|body| verifier.body(body)),
                )
            }
            ItemKind::Section(_) | ItemKind::Alias | ItemKind::Directive => continue,
        };
        outcome.map_err(|problem| Violation {
            function: function.name.to_owned(),
            problem,
        })?;
    }
    Ok(())
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

struct Verifier<'v, 'a> {
    module: &'v Module<'a>,
    /// What the items so far declare.
    declared: FxHashSet<&'a str>,
    is_promised: &'v dyn Fn(&str) -> bool,
}

impl<'a> Verifier<'_, 'a> {
    fn body(&self, body: &Body<'a>) -> Result<(), String> {
        let mut labels = vec![FxHashSet::default()];
        for statement in &body.statements {
            match *statement {
                Statement::Open => labels.push(FxHashSet::default()),
                Statement::Close => drop(labels.pop()),
                Statement::Label(id) => {
                    let name = body[id].name;
                    let is_new = labels.last_mut().is_some_and(|scope| scope.insert(name));
                    require(is_new, || format!("the label {name} is placed twice"))?;
                }
                Statement::Instruction(id) => self.instruction(&body[id])?,
                _ => {}
            }
        }
        Ok(())
    }

    fn instruction(&self, instruction: &Instruction<'a>) -> Result<(), String> {
        let mut undeclared = None;
        for operand in &instruction.operands {
            operand.for_each_leaf(&mut |leaf| match *leaf {
                Operand::Special(name) if name.starts_with(ADDED_REGISTER) => {
                    undeclared = Some(name)
                }
                Operand::Symbol(symbol, _)
                    if is_of_module(symbol.kind) && !self.knows(symbol.name) =>
                {
                    undeclared = Some(symbol.name)
                }
                _ => {}
            });
        }
        if let Some(name) = undeclared {
            return Err(format!("{name} is not declared"));
        }
        let Some(call) = instruction.call() else {
            return Ok(());
        };
        let fits = |callee: &Function<'_>| {
            // An array of unstated length may be left out.
            let needed = callee
                .params
                .iter()
                .filter(|own| own.size.is_some())
                .count();
            (needed..=callee.params.len()).contains(&call.arguments.len())
        };
        match call.target {
            Operand::Symbol(symbol, _) => {
                require(self.module.function(symbol.name).is_none_or(fits), || {
                    format!("a call does not fit the parameters of {}", symbol.name)
                })
            }
            _ => Ok(()),
        }
    }

    fn knows(&self, name: &str) -> bool {
        self.declared.contains(name) || (self.is_promised)(name)
    }
}

fn is_of_module(symbol: SymbolKind) -> bool {
    matches!(
        symbol,
        SymbolKind::Module(_) | SymbolKind::Function(_) | SymbolKind::Unknown
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::parse;

    fn problem(code: &str) -> Option<String> {
        let text = format!(
            ".version 8.0 .target sm_90 .func f(.reg .b32 x) {{ ret; }}
             .entry k() {{ .reg .b64 %a; {code} }} .global .u32 late;"
        );
        let outcome = verify(&parse(&text).unwrap(), |name| name == "promised");
        outcome.err().map(|violation| violation.to_string())
    }

    #[test]
    fn sound_code_passes() {
        assert_eq!(
            problem("L: { L: } mov.u64 %a, promised; call f, (%tid.x);"),
            None
        );
    }

    #[test]
    fn each_kind_of_damage_is_named() {
        for (code, expected) in [
            ("mov.u64 %a, %gs_d1;", "%gs_d1 is not declared"),
            ("ld.u64 %a, [late+8];", "late is not declared"),
            ("L: L:", "the label L is placed twice"),
            ("call f, (1, 2);", "a call does not fit the parameters of f"),
        ] {
            assert_eq!(problem(code), Some(format!("in k: {expected}")));
        }
    }
}
