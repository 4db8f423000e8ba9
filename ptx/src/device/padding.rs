//! Leaves unused bytes behind each global variable.
//!
//! Where two variables touch, a pointer to the second is also the end of the first, and so is good
//! for both. ptxas sorts variables by size, so only bytes of a variable's own stay next to it.

use std::collections::BTreeSet;

use super::imports::Table;
use crate::Options;
use crate::syntax::{Linkage, Module, Span, StateSpace, Variable};
use crate::text::offset_in;

/// What a padded variable gains. A multiple of every element's size.
pub const BYTES: u64 = 512;

/// Adds the edits that pad the variables of `module`, and gives the names of those.
pub(crate) fn pad(
    module: &Module<'_>,
    options: &Options,
    imports: &Table,
    edits: &mut Vec<(Span, String)>,
) -> BTreeSet<String> {
    let mut padded = BTreeSet::new();
    for (index, variable) in module.variables.iter().enumerate() {
        let Some((brackets, length)) = shape(module.text, variable).filter(|_| !imports.has(index))
        else {
            continue;
        };
        match variable.linkage {
            // The linker refuses two sizes for one name, but takes a declaration without any.
            Linkage::Extern => edits.push((brackets, "[]".to_owned())),
            // A unit without PTX may define it too.
            Linkage::Weak | Linkage::Common if options.has_neighbours() => {}
            _ => {
                edits.push((brackets, format!("[{length}]")));
                if let Some(value) = variable.initializer.filter(|_| !variable.is_array) {
                    let start = offset_in(module.text, value);
                    edits.push((start..start + value.len(), format!("{{{value}}}")));
                }
                padded.insert(variable.name.to_owned());
            }
        }
    }
    padded
}

/// For a global scalar, or a flat array of them: where its length is stated, and its padded length.
fn shape(text: &str, variable: &Variable<'_>) -> Option<(Span, u64)> {
    let element = u64::from(variable.ty?.bytes());
    let size = variable
        .size
        .filter(|_| variable.space == StateSpace::Global)?;
    let start = offset_in(text, variable.name) + variable.name.len();
    let (mut end, mut length) = (start, 1_u64);
    if variable.is_array {
        let (inside, _) = text[start..].split_once(']')?;
        let digits = inside.trim_start().strip_prefix('[')?;
        (end, length) = (start + inside.len() + 1, digits.trim().parse().ok()?);
    }
    let is_flat =
        length.checked_mul(element) == Some(size) && !text[end..].trim_start().starts_with('[');
    is_flat.then_some((start..end, size.checked_add(BYTES)?.checked_div(element)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::parse;
    use crate::text::splice;

    const HEADER: &str = ".version 8.0\n.target sm_90\n.address_size 64\n";

    fn padded(declaration: &str, relocatable: bool) -> (String, usize) {
        let (text, mut edits) = (format!("{HEADER}{declaration}"), Vec::new());
        let options = Options {
            relocatable,
            ..Options::default()
        };
        let names = pad(
            &parse(&text).unwrap(),
            &options,
            &Table::default(),
            &mut edits,
        );
        (splice(&text, edits).replace(HEADER, ""), names.len())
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
