//! The library's part in finding reads of [unwritten memory](gpusafe_uapi::device::unwritten).

use std::fmt::Write;

use super::{Library, template};
use crate::ir::{Module, Variable};

/// The local array in which a cold path lists its matches.
pub const MATCHES: &str = "gs_matches";

/// Instructions that may write shared memory with data that no check sees.
const COPYING: [&str; 3] = ["cp", "stmatrix", "wmma"];

/// What a cold path tells the library of one access, in four words: its address, its site, and what
/// [`Match::details`] gives, or zero if its data is not the pattern. A shared address takes only the
/// first word, and the second has the start of its array, or zero.
pub struct Match;

impl Match {
    /// The most that one cold path lists.
    pub const MAX: u32 = 8;
    pub const BYTES: u32 = 16;
    /// Stands for the site of a write.
    pub const WRITE: u32 = u32::MAX;
    /// The width of a length or an offset within an access.
    pub(super) const FIELD_BITS: u32 = 6;
    pub(super) const SHARED: u32 = 1 << (2 * Self::FIELD_BITS);
    /// From this bit up, the details have the size of the shared array.
    pub const SIZE_SHIFT: u32 = 2 * Self::FIELD_BITS + 1;

    /// The declaration of [`MATCHES`].
    pub fn declaration() -> String {
        format!(
            ".local .align 16 .b8 {MATCHES}[{}];",
            Self::MAX * Self::BYTES
        )
    }

    /// For an access of `bytes`, whose first word that matches is at `offset`.
    pub fn details(bytes: u32, offset: u32, is_shared: bool) -> u32 {
        let space = if is_shared { Self::SHARED } else { 0 };
        (bytes - offset) | offset << Self::FIELD_BITS | space
    }
}

/// Whether a word of shared memory may hold the pattern by chance, and have no mark.
pub(super) fn has_unseen_writes(module: &Module<'_>) -> bool {
    let mut instructions = module.functions.iter().flat_map(|own| own.instructions());
    instructions.any(|own| COPYING.contains(&own.opcode) || own.has("async"))
}

impl Library {
    /// Records the reads and marks the writes among `count` matches at the local address `first`.
    /// `launch` is one more than the number of the launch, or zero.
    pub fn judge_matches(&mut self, out: &mut String, first: &str, count: usize, launch: &str) {
        self.used[self.convention as usize].judge = true;
        let judge = self.function("judge", self.convention);
        let _ = writeln!(out, "\tcall {judge}, ({first}, {count}, {launch});");
    }

    /// What a kernel starts with, to fill its shared `arrays` with the pattern.
    pub fn fill_shared(&self, arrays: &[&Variable<'_>]) -> String {
        let (mut loops, mut text) = (String::new(), String::new());
        for array in arrays {
            let size = super::shared::size_operand(array);
            let values = [("array", array.name), ("size", &size)];
            template::expand(&mut loops, include_str!("fill_array.ptx"), &[&values]);
        }
        let has_proxy = self.sm >= 90 && self.version >= (8, 0);
        let values = [("loops", &*loops), ("has_proxy", template::flag(has_proxy))];
        if !arrays.is_empty() {
            template::expand(&mut text, include_str!("fill.ptx"), &[&values]);
        }
        text
    }
}
