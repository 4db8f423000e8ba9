//! The kernel that paints the shadow memory of pools. `shadow_find.ptx` reads the result.

use std::ffi::CStr;

use super::template;

/// The kernel of [`painter`]. It takes the shadow's address, the count of arrivals, and
/// [`gpusafe_uapi::device::shadow::STROKES`] strokes, of which row `y` of the grid paints the `y`th.
pub const PAINT: &CStr = c"gpusafe_paint_shadow";

/// A PTX module with the kernel [`PAINT`].
pub fn painter() -> String {
    let mut text = String::new();
    let name = PAINT.to_string_lossy();
    template::expand(&mut text, include_str!("paint.ptx"), &[&[("name", &name)]]);
    text
}
