//! Leaves unused bytes behind each global variable.
//!
//! Where two variables touch, a pointer to the second is also the end of the first, and so is good
//! for both. ptxas sorts variables by size, so only bytes of a variable's own stay next to it.

use super::Result;
use crate::ir::{ItemKind, Linkage, StateSpace, Variable};
use crate::pipeline::Context;

/// What a padded variable gains. A multiple of every element's size.
pub const PADDING_BYTES: u64 = 512;

/// Also lists the module's own global variables in the plan.
pub fn pad_variables(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        options,
        plan,
        ..
    } = context;
    let declared = editor
        .module
        .items
        .iter()
        .flat_map(|item| match &item.kind {
            ItemKind::Variables(indexes) => indexes.clone(),
            _ => 0..0,
        });
    for index in declared.collect::<Vec<_>>() {
        let mut variable = editor.module.variables[index].clone();
        if variable.space != StateSpace::Global || variable.ty.is_none() {
            continue;
        }
        if variable.linkage != Linkage::Extern {
            plan.globals.push(variable.name.to_owned());
        }
        match (padded_length(&variable), variable.linkage) {
            (None, _) => continue,
            // The linker refuses two sizes for one name, but takes a declaration without any.
            (_, Linkage::Extern) => variable.dimensions = "[]",
            // A unit without PTX may define it too.
            (_, Linkage::Weak | Linkage::Common) if options.has_neighbours() => continue,
            (Some(length), _) => {
                variable.dimensions = editor.keep(&format!("[{length}]"));
                if let Some(value) = variable.initializer.filter(|_| !variable.is_array) {
                    variable.initializer = Some(editor.keep(&format!("{{{value}}}")));
                }
                plan.padded.insert(variable.name.to_owned());
            }
        }
        editor.module.variables[index] = variable;
    }
    Ok(())
}

/// The elements of a scalar, or of a flat array of them, with its padding.
fn padded_length(variable: &Variable<'_>) -> Option<u64> {
    let (element, size) = (u64::from(variable.ty?.bytes()), variable.size?);
    let length = match variable.dimensions.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?.trim().parse().ok()?,
        None => 1_u64,
    };
    let is_flat = length.checked_mul(element) == Some(size);
    is_flat.then_some(size.checked_add(PADDING_BYTES)?.checked_div(element)?)
}

#[cfg(test)]
mod tests {
    use crate::{Options, instrument};

    const HEADER: &str = ".version 8.0\n.target sm_90\n.address_size 64\n";

    fn padded(declaration: &str, relocatable: bool) -> (String, usize) {
        let options = Options {
            relocatable,
            ..Options::default()
        };
        let module = instrument(&format!("{HEADER}{declaration}"), &options).unwrap();
        (
            module.ptx.replace(HEADER, "").trim().to_owned(),
            module.plan.padded.len(),
        )
    }

    #[test]
    fn arrays_and_scalars_grow_by_the_same_bytes() {
        for (before, after) in [
            (".global .b8 a[64] = {1};", ".global .b8 a[576] = {1};"),
            (".global .u64 a [ 2 ];", ".global .u64 a[66];"),
            (".global .u32 x = 5;", ".global .u32 x[129] = {5};"),
            (".weak .global .f64 x;", ".weak .global .f64 x[65];"),
        ] {
            assert_eq!(padded(before, false), (after.to_owned(), 1));
        }
    }

    #[test]
    fn linked_units_never_state_two_sizes() {
        assert_eq!(
            padded(".extern .global .b8 a[64];", true),
            (".extern .global .b8 a[];".to_owned(), 0)
        );
        let weak = ".weak .global .b8 a[64];";
        assert_eq!(padded(weak, true), (weak.to_owned(), 0));
    }

    #[test]
    fn other_shapes_and_spaces_stay() {
        for same in [
            ".global .u32 a[4][1];",
            ".global .v2.f32 v;",
            ".global .u32 a[] = {1};",
            ".global .texref t;",
            ".const .b8 c[4];",
        ] {
            assert_eq!(padded(same, false), (same.to_owned(), 0));
        }
    }
}
