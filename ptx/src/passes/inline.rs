//! Writes the library's functions out in the kernels that can have no call at all.
//!
//! ptxas gives each stretch of a kernel with `setmaxnreg` its own budget of registers. With a call
//! anywhere, it fails to fit the wide stretches.

use std::fmt::Write;

use super::{Result, in_local_memory};
use crate::ir::{
    Body, Builder, Call, Editor, Function, Instruction, Names, Operand, StateSpace, Statement,
    Symbol, SymbolKind, Variable,
};
use crate::pipeline::Context;

pub fn expand_calls(context: &mut Context<'_, '_>) -> Result {
    for checked in context.checked.iter().filter(|own| own.traits.has_no_calls) {
        let editor = &context.editor;
        let kernel = &editor.module.functions[checked.id.index()];
        let outermost = Level {
            editor,
            depth: 0,
            result: "",
        };
        let expanded = editor.build(kernel.signature(), |builder| {
            outermost.copy(builder, kernel)
        })?;
        context.editor.module.functions[checked.id.index()] = expanded;
    }
    Ok(())
}

/// One of the functions that lie inside each other. The kernel has depth zero.
#[derive(Clone, Copy)]
struct Level<'e, 'a> {
    editor: &'e Editor<'a>,
    depth: usize,
    /// The caller's name for the result.
    result: &'a str,
}

/// The label behind the code of a function that is called at `depth`.
fn return_label(depth: usize) -> String {
    format!("$gs_back{depth}")
}

impl<'a> Level<'_, 'a> {
    /// Appends the code of `function`. Results that went through parameters go through the stack.
    fn copy(self, builder: &mut Builder<'_, 'a>, function: &Function<'a>) -> Result {
        let Some(body) = &function.body else {
            return Ok(());
        };
        for statement in &body.statements {
            match *statement {
                Statement::Instruction(inst) => self.instruction(builder, body, &body[inst]),
                Statement::Variables(text, _) if text.starts_with(".param") => {
                    builder.quote(&text.replacen(".param", ".local", 1))
                }
                _ => builder.copy(body, statement),
            }?;
        }
        Ok(())
    }

    fn instruction(
        self,
        builder: &mut Builder<'_, 'a>,
        body: &Body<'a>,
        own: &Instruction<'a>,
    ) -> Result {
        if let Some(call) = own.call().filter(|_| own.guard.is_none())
            && let Operand::Symbol(target, _) = call.target
            && let Some(callee) = self.editor.module.function(target.name)
        {
            return self.call(builder, body, call, callee);
        }
        if own.opcode == "ret" && self.depth > 0 {
            let guard = Names::declared(body).prefix(own);
            return builder.quote(&format!("{guard}bra {};", return_label(self.depth - 1)));
        }
        let place = own
            .operands
            .iter()
            .enumerate()
            .find_map(|(index, operand)| match operand {
                Operand::Address(base, offset) if own.space() == StateSpace::Param => {
                    match **base {
                        Operand::Symbol(symbol, _) => Some((index, symbol, *offset)),
                        _ => None,
                    }
                }
                _ => None,
            });
        match place {
            Some((
                _,
                Symbol {
                    kind: SymbolKind::Body(_),
                    ..
                },
                _,
            )) => builder.instruction(body, &in_local_memory(self.editor, own)),
            Some((
                index,
                Symbol {
                    kind: SymbolKind::Return(_),
                    ..
                },
                offset,
            )) => {
                let mut store = in_local_memory(self.editor, own);
                store.operands[index] =
                    Operand::Address(Box::new(Operand::Special(self.result)), offset);
                builder.instruction(body, &store)
            }
            _ => builder.instruction(body, own),
        }
    }

    /// Arguments and the result pass through registers that the callee's own names cannot hide.
    fn call(
        self,
        builder: &mut Builder<'_, 'a>,
        body: &Body<'a>,
        call: Call<'_, 'a>,
        callee: &Function<'a>,
    ) -> Result {
        let (names, depth) = (Names::declared(body), self.depth);
        let bits = |variable: &Variable<'_>| variable.ty.map_or(0, |ty| ty.bits);
        let result = call.results.first().map(|result| names.operand(result));
        let result = self.editor.keep(&result.unwrap_or_default());
        let [mut before, mut first, mut last, mut after] = [(); 4].map(|()| String::new());
        for (param, argument) in callee.params.iter().zip(call.arguments) {
            let (own, bits, argument) = (param.name, bits(param), names.operand(argument));
            let passed = format!("%gs_passed{depth}_{own}");
            let _ = writeln!(
                before,
                ".reg .b{bits} {passed}; mov.b{bits} {passed}, {argument};"
            );
            let _ = writeln!(first, ".reg .b{bits} {own}; mov.b{bits} {own}, {passed};");
        }
        if let Some(returned) = callee
            .returns
            .first()
            .filter(|own| own.space == StateSpace::Reg)
        {
            let (own, bits, given) = (returned.name, bits(returned), format!("%gs_given{depth}"));
            let _ = writeln!(before, ".reg .b{bits} {given};");
            let _ = writeln!(first, ".reg .b{bits} {own};");
            let _ = writeln!(last, "mov.b{bits} {given}, {own};");
            let _ = writeln!(after, "mov.b{bits} {result}, {given};");
        }
        builder.quote(&format!("{{ {before} {{ {first}"))?;
        let inner = Self {
            depth: depth + 1,
            result,
            ..self
        };
        inner.copy(builder, callee)?;
        builder.quote(&format!("{}: {last} }} {after} }}", return_label(depth)))
    }
}
