//! The main pass: analyses each function, and writes it again with its checks.

mod copies;
mod survey;

pub use copies::FunctionCopy;
use copies::Rewriter;
use survey::Survey;

use super::Result;
use crate::device::frames;
use crate::emit::{bounds_parameter, hidden_parameters};
use crate::ir::{Directive, Editor, FuncId, ItemKind};
use crate::pipeline::{Checked, Context};

pub fn plan(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        options,
        link,
        library,
        copies,
        plan,
        ..
    } = context;
    let module = &editor.module;
    let survey = Survey::new(module, options);
    let subjects: Vec<_> = (module.ids())
        .filter_map(|id| survey.subject(id, &mut plan.sites))
        .collect();
    let mut rewriter = Rewriter::new(&survey, &subjects, link, library);
    let (kernels, functions): (Vec<_>, Vec<_>) = subjects
        .iter()
        .partition(|subject| subject.analysis.function.is_kernel);
    for subject in functions {
        rewriter.function(subject);
    }
    plan.kernels = kernels
        .into_iter()
        .map(|own| rewriter.kernel(own))
        .collect();
    plan.unbounded_stack = frames::has_unbounded_stack(module, &survey.calls, options, link);
    plan.recursive.clone_from(&link.recursive);
    let mut bodies = module.functions.iter().flat_map(|own| &own.body);
    plan.has_alloca = bodies.any(frames::has_alloca);
    *copies = rewriter.copies;
    Ok(())
}

pub fn install(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        copies,
        checked,
        ..
    } = context;
    // From the last, so that a kernel's signature changes only when its variants have theirs.
    for copy in copies.drain(..).rev() {
        checked.push(Checked {
            id: install_one(editor, &copy)?,
            registers: copy.registers,
            traits: copy.written.traits,
        });
    }
    Ok(())
}

/// Puts `copy` in place of its original, or beside that if it has a name of its own.
fn install_one(editor: &mut Editor<'_>, copy: &FunctionCopy) -> Result<FuncId> {
    let mut signature = editor.module.functions[copy.of.index()].signature();
    let extra = bounds_parameter(&copy.written.layout);
    let added = extra.iter().cloned().chain(hidden_parameters(copy.hidden));
    let added = added.map(|declaration| editor.parameter(&declaration));
    let added = added.collect::<Result<Vec<_>>>()?;
    signature.params.extend_from_slice(&added);
    let name = if signature.is_kernel {
        "maxnreg"
    } else {
        "local_maxnreg"
    };
    let own = signature.directive(name).and_then(|own| own.first());
    let is_lower = |&cap: &u32| own.is_none_or(|&own| u64::from(cap) < own);
    if let Some(registers) = copy.registers.filter(is_lower) {
        signature.directives.retain(|own| own.name != name);
        signature.directives.push(Directive {
            name,
            values: vec![registers.into()],
            text: editor.keep(&format!(".{name} {registers}")),
        });
    }
    let mut function = editor.build(signature, |builder| builder.quote(&copy.written.body))?;
    if let Some(name) = &copy.name {
        function.name = editor.keep(name);
        return Ok(editor.add_function(copy.of, function));
    }
    editor.module.functions[copy.of.index()] = function;
    for item in editor.module.items.iter_mut().filter(|_| !added.is_empty()) {
        if let ItemKind::Prototype(id, prototype) = &mut item.kind
            && *id == copy.of
        {
            prototype.params.extend_from_slice(&added);
        }
    }
    Ok(copy.of)
}
