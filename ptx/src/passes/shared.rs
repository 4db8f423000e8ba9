//! What the [lists of shared arrays](crate::device::shared) need besides their own code.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Result;
use crate::device::template;
use crate::ir::{At, Linkage, Names, StateSpace, Statement};
use crate::pipeline::Context;

/// Moves the arrays that a kernel lists or fills out of the device functions that declare them, so
/// that it can name them.
pub fn hoist_arrays(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        options,
        link,
        ..
    } = context;
    let module = &editor.module;
    let escaped = link
        .shared_escapes
        .values()
        .flat_map(|own| own.arrays.keys());
    let escaped: FxHashSet<_> = escaped.map(String::as_str).collect();
    let bodies = module.functions.iter().flat_map(|function| &function.body);
    let all = bodies
        .flat_map(|body| &body.variables)
        .chain(&module.variables);
    let mut counts = FxHashMap::<_, u32>::default();
    for variable in all.filter(|own| options.uninitialised || escaped.contains(own.name)) {
        *counts.entry(variable.name).or_default() += 1;
    }
    let (mut declarations, mut moved) = (String::new(), Vec::new());
    for (id, function) in module.ids().zip(&module.functions) {
        let may_be_replaced = options.has_neighbours() && function.linkage == Linkage::Weak;
        let is_own = !function.is_kernel && !may_be_replaced;
        for body in function.body.iter().filter(|_| is_own) {
            for (index, statement) in body.statements.iter().enumerate() {
                if let Statement::Variables(text, indexes) = statement
                    && let [array] = &body.variables[indexes.clone()]
                    && (array.space, array.nested) == (StateSpace::Shared, false)
                    && counts.get(array.name) == Some(&1)
                {
                    declarations.extend([text, "\n"]);
                    moved.push((id, index));
                }
            }
        }
    }
    editor.insert(0, &declarations)?;
    for own in moved.chunk_by(|a, b| a.0 == b.0) {
        editor.edit(own[0].0, |_, _, _, edits| {
            own.iter()
                .for_each(|&(_, index)| edits.remove_statement(index));
        })?;
    }
    Ok(())
}

/// Makes a kernel withdraw its list wherever it ends, since the stack outlives a launch.
pub fn withdraw_lists(context: &mut Context<'_, '_>) -> Result {
    const WITHDRAW: &str = include_str!("../device/shared/withdraw.ptx");
    for checked in context.checked.iter().filter(|own| own.traits.lists_shared) {
        context.editor.edit(checked.id, |_, _, body, edits| {
            for (inst, exit) in body.iter().filter(|(_, own)| own.is_exit()) {
                let guard = Names::declared(body).prefix(exit);
                template::expand(
                    edits.at(At::Before(inst)),
                    WITHDRAW,
                    &[&[("guard", &guard)]],
                );
            }
        })?;
    }
    Ok(())
}
