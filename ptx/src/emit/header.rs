//! Writes the header of a function, with the parameters that it gains.

use crate::syntax::{Function, Header};

/// The name of the appended parameter of a variant.
pub(super) const EXTRA: &str = "__gpusafe_bounds";

/// The names of the base and the size that a device function takes at `position`.
pub(super) fn hidden_names(position: usize) -> [String; 2] {
    ["base", "size"].map(|part| format!("%gs_passed_{part}{position}"))
}

/// How the header of one copy differs from the original's.
#[derive(Clone, Copy, Debug)]
pub struct Signature<'s> {
    /// Its name.
    pub name: &'s str,
    /// Bytes of a kernel's appended parameter.
    pub extra: u32,
    /// Pointers whose bounds a device function takes.
    pub hidden: usize,
    /// The most registers that it may use.
    pub registers: Option<u32>,
}

impl Signature<'_> {
    /// The whole definition of a copy of `function`, whose module is `text`.
    pub fn definition(&self, text: &str, function: &Function<'_>, body: &str) -> String {
        let Header { span, name, params } = &function.header;
        let mut out = [&text[span.start..name.start], self.name, "("].concat();
        out.push_str(params.clone().map_or("", |params| &text[params]));
        out.push_str(&added_params(function, self.extra, self.hidden));
        out.push_str("\n)\n");
        let cap = if function.is_kernel {
            "maxnreg"
        } else {
            "local_maxnreg"
        };
        let own_cap = function.directive(cap).is_some();
        for directive in &function.directives {
            out.extend([directive.text, "\n"]);
        }
        if let Some(registers) = self.registers.filter(|_| !own_cap) {
            out.push_str(&format!(".{cap} {registers}\n"));
        }
        out.extend(["{\n", body, "}"]);
        out
    }
}

/// What a prototype of a device function gains at the end of its parameter list.
pub fn prototype(function: &Function<'_>, hidden: usize) -> String {
    added_params(function, 0, hidden)
}

fn added_params(function: &Function<'_>, extra: u32, hidden: usize) -> String {
    let extra = (extra > 0).then(|| format!(".param .align 8 .b8 {EXTRA}[{extra}]"));
    let hidden = (0..hidden)
        .flat_map(hidden_names)
        .map(|name| format!(".reg .b64 {name}"));
    let mut out = String::new();
    for param in extra.into_iter().chain(hidden) {
        let comma = if function.params.is_empty() && out.is_empty() {
            ""
        } else {
            ","
        };
        out.extend([comma, "\n\t", &param]);
    }
    out
}
