//! Keeps the stack pointer right in functions that use `alloca`.
//!
//! When registers are short, ptxas 13.0 takes a saved stack pointer for a value that it can read
//! again later, so the stack is never given back. Checks make registers short.
//!
//! A frame pointer mends that, but has a fault of its own: if the function must spill its caller's
//! convergence barriers, it stores them through the frame pointer before it has set it. So such
//! functions also get as many registers as a launch allows.

use super::frames::has_alloca;
use super::{Library, symbol, template};
use crate::syntax::{Function, Module};

/// Whether `function` returns by a frame pointer once it is instrumented.
pub fn has_frame_pointer(function: &Function<'_>) -> bool {
    !function.is_kernel && function.body.as_ref().is_some_and(has_alloca)
}

impl Library {
    /// What must follow the module's functions. Taking the address of each that has an `alloca`
    /// gives it the standard calling convention, which returns by a frame pointer.
    pub fn trailer(&self, module: &Module<'_>) -> String {
        let functions = module
            .functions
            .iter()
            .filter(|function| has_frame_pointer(function));
        let names: Vec<_> = functions.map(|function| function.name).collect();
        if names.is_empty() {
            return String::new();
        }
        let table = symbol(self.tag, "allocas");
        format!(
            "\n.global .align 8 .u64 {table}[] = {{{}}};\n",
            names.join(", ")
        )
    }
}

/// A function's `body`, with each `stacksave` hidden from ptxas.
pub(super) fn protect(body: String) -> String {
    if !body.contains("stacksave") {
        return body;
    }
    let mut out = String::new();
    for line in body.split_inclusive('\n') {
        out.push_str(line);
        if let Some((guard, rest)) = line.split_once("stacksave.u64 ") {
            let values = [
                ("guard", guard),
                ("saved", rest.trim_end().trim_end_matches(';')),
            ];
            template::expand(&mut out, include_str!("launder.ptx"), &[&values]);
        }
    }
    out
}
