//! The parameters that a function gains.

use crate::launch::Layout;

/// The name of the appended parameter of a variant.
pub(super) const EXTRA: &str = "__gpusafe_bounds";

/// The names of the base and the size that a device function takes at `position`.
pub(super) fn hidden_names(position: usize) -> [String; 2] {
    ["base", "size"].map(|part| format!("%gs_passed_{part}{position}"))
}

/// The declaration of a variant's appended parameter, unless that is empty.
pub fn bounds_parameter(layout: &Layout) -> Option<String> {
    let bytes = layout.size();
    (bytes > 0).then(|| format!(".param .align 8 .b8 {EXTRA}[{bytes}]"))
}

/// The declarations for a device function that takes the bounds of this many `pointers`.
pub fn hidden_parameters(pointers: usize) -> impl Iterator<Item = String> {
    let names = (0..pointers).flat_map(hidden_names);
    names.map(|name| format!(".reg .b64 {name}"))
}
