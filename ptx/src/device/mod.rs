//! The code that gpusafe adds to a module: bounds lookup, the cold verdict, records and the heap.
//!
//! It is kept as PTX templates beside this file, so building needs no CUDA toolkit.

pub mod frames;
mod template;
#[cfg(test)]
mod tests;

use std::fmt::Write;
use std::mem::offset_of;

use gpusafe_uapi::device::{Metadata, Space};

use crate::Options;
use template::Flag;

/// How sure it is that an access belongs to the object whose bounds it was checked against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// A variable: leaving it is a finding.
    Exact,
    /// A pointer from a parameter or from memory, plus an offset too narrow to reach another
    /// object on purpose.
    Pointer,
    /// Such a pointer plus a full 64-bit value, which may be the distance between two objects.
    Ambiguous,
}

/// An access that failed its fast check. Operands are 64-bit registers or immediates.
#[derive(Clone, Copy, Debug)]
pub struct Failed<'a> {
    /// Index into [`crate::ModulePlan::sites`].
    pub site: u32,
    /// First byte of the access.
    pub address: &'a str,
    /// Bytes accessed.
    pub length: &'a str,
    /// The power of two that the address must be a multiple of.
    pub align: u32,
    /// The space that `address` and `base` are in, or `None` if they are generic.
    pub space: Option<Space>,
    /// First byte of the root's object; zero with `size` if the root is unknown.
    pub base: &'a str,
    /// Size of the root's object; zero if it is dead.
    pub size: &'a str,
    /// How far to trust `base` and `size`.
    pub root: Root,
    /// Suppressing the access could hang the kernel, so a finding traps.
    pub fatal: bool,
}

/// The part of the library that a module uses.
#[derive(Clone, Debug, Default)]
pub struct Linked {
    /// Declarations and functions, to follow the module's header.
    pub text: String,
    /// See [`crate::ModulePlan::env_symbol`].
    pub env_symbol: Option<String>,
    /// See [`crate::ModulePlan::hits_symbol`].
    pub hits_symbol: Option<String>,
    /// See [`crate::ModulePlan::uses_heap`].
    pub uses_heap: bool,
}

/// Writes calls into the library for one module, and remembers which parts they need.
#[derive(Clone, Debug)]
pub struct Library {
    tag: u64,
    metadata: u64,
    sm: u32,
    /// Functions are compiled apart from their callers, and can be given a register limit.
    lean: bool,
    tags: bool,
    env_space: &'static str,
    env: String,
    lookups: bool,
    verdicts: bool,
    mallocs: bool,
    frees: bool,
    prints: bool,
}

impl Library {
    /// A library for a module whose `.target` is `sm`, and whose `.version` is `version`.
    pub fn new(options: &Options, sm: u32, version: (u32, u32)) -> Self {
        Self {
            tag: options.tag,
            metadata: options.metadata_address,
            sm,
            lean: options.relocatable && version >= (8, 8),
            tags: false,
            env_space: "const",
            env: symbol(options.tag, "env"),
            lookups: false,
            verdicts: false,
            mallocs: false,
            frees: false,
            prints: false,
        }
    }

    /// Keeps the module's `Env` in global memory. Call this before anything is written.
    pub fn without_constant_bank(&mut self) {
        self.env_space = "global";
    }

    /// Sets the registers `base` and `size` to the generic bounds of `pointer`, which may hold
    /// any value. The code branches around a call, which stands between the two texts of `around`.
    pub fn lookup(
        &mut self,
        out: &mut String,
        pointer: &str,
        base: &str,
        size: &str,
        around: [&str; 2],
    ) {
        self.lookups = true;
        let values = [
            ("pointer", pointer),
            ("base", base),
            ("size", size),
            ("env", &self.env),
            ("env_space", self.env_space),
            ("resolve", &symbol(self.tag, "resolve")),
            ("before", around[0]),
            ("after", around[1]),
        ];
        template::expand(out, include_str!("slot.ptx"), &[&values]);
    }

    /// Sets the predicate `ok` if the access is legal after all, and else reports it.
    pub fn verdict(&mut self, out: &mut String, failed: &Failed<'_>, ok: &str) {
        self.verdicts = true;
        let root = match failed.root {
            Root::Exact => Flag::EXACT,
            Root::Pointer => 0,
            Root::Ambiguous => Flag::AMBIGUOUS,
        };
        let flags = failed.space.unwrap_or(Space::Global) as u32
            | root
            | if failed.fatal { Flag::FATAL } else { 0 }
            | failed.align.saturating_sub(1) << Flag::ALIGN_SHIFT;
        let values = [
            ("verdict", &*symbol(self.tag, "verdict")),
            ("site", &failed.site.to_string()),
            ("flags", &flags.to_string()),
            ("address", failed.address),
            ("length", failed.length),
            ("base", failed.base),
            ("size", failed.size),
            ("ok", ok),
        ];
        template::expand(out, include_str!("ask.ptx"), &[&values]);
    }

    /// Whether [`Library::heap_call`] replaces calls to the external function `callee`.
    pub fn replaces(callee: &str) -> bool {
        matches!(callee, "malloc" | "free")
    }

    /// Writes the `call` that replaces one to `malloc` (which has a `result`) or `free`.
    /// Operands are those of the original; a guard may precede the text.
    pub fn heap_call(&mut self, out: &mut String, result: Option<&str>, argument: &str, site: u32) {
        let _ = if let Some(result) = result {
            self.mallocs = true;
            let malloc = symbol(self.tag, "malloc");
            writeln!(out, "\tcall ({result}), {malloc}, ({argument});")
        } else {
            self.frees = true;
            let free = symbol(self.tag, "free");
            writeln!(out, "\tcall {free}, ({site}, {argument});")
        };
    }

    /// Completes the instrumented `text` of a module that [`frames::rewrite`] changed. Call this
    /// before [`Library::finish`].
    pub fn lower(&mut self, text: &str) -> String {
        self.tags = true;
        let mut out = String::with_capacity(text.len());
        for line in text.split_inclusive('\n') {
            let operands = line.trim().strip_prefix("mov.b64 ");
            match operands.and_then(|operands| operands.strip_suffix(';')?.split_once(", ")) {
                Some((plain, tagged)) if plain.starts_with(frames::PLAIN) => {
                    let values = [("plain", plain), ("tagged", tagged)];
                    template::expand(&mut out, include_str!("untag.ptx"), &[&values]);
                }
                Some((to @ frames::TAGGED, from)) => {
                    let _ = writeln!(out, "\tadd.s64 {to}, {from}, %gs_delta;");
                }
                Some((frames::PRINTED, buffer)) => {
                    self.prints = true;
                    let print = symbol(self.tag, "print");
                    let _ = writeln!(out, "\tcall {print}, ({buffer}, %gs_delta);");
                }
                _ => out.push_str(line),
            }
        }
        out
    }

    /// The text that the calls written so far need, for a module with this many sites.
    pub fn finish(&self, sites: usize) -> Linked {
        let records = self.verdicts || self.frees;
        let resolves = records || self.lookups || self.prints;
        let uses_heap = self.mallocs || self.frees;
        let tables = (self.metadata + offset_of!(Metadata, tables) as u64).to_string();
        let log = (self.metadata + offset_of!(Metadata, log) as u64).to_string();
        let tag = format!("{:#x}", self.tag);
        let hit_count = sites.max(1).to_string();
        let clusters = self.sm >= 90;
        let cold = [("resolve", self.lookups), ("verdict", self.verdicts)];
        let cold = cold.iter().filter(|(_, used)| *used);
        let cold: Vec<_> = cold.map(|(name, _)| symbol(self.tag, name)).collect();
        // Left alone, a function takes many more registers than its kernels may have.
        let lean = if self.lean { ".local_maxnreg 32" } else { "" };
        let settings = [
            ("lean", lean),
            // The operands of `untag.ptx` where the library itself includes it.
            ("tagged", "address"),
            ("plain", "word"),
            ("tags", if self.tags { "yes" } else { "" }),
            ("cold_functions", &cold.join(", ")),
            ("env_space", self.env_space),
            ("host_tables", &tables),
            ("host_log", &log),
            ("tag", &tag),
            ("sites", &hit_count),
            ("system_scope", if self.sm >= 60 { ".sys" } else { "" }),
            (
                "shared_window",
                if clusters {
                    "shared::cluster"
                } else {
                    "shared"
                },
            ),
        ];
        let parts = [
            ("env", resolves || uses_heap, include_str!("env.ptx")),
            ("hits", records, include_str!("hits.ptx")),
            ("resolve", resolves, include_str!("resolve.ptx")),
            ("record", records, include_str!("record.ptx")),
            ("verdict", self.verdicts, include_str!("verdict.ptx")),
            ("malloc", self.mallocs, include_str!("malloc.ptx")),
            ("free", self.frees, include_str!("free.ptx")),
            ("print", self.prints, include_str!("print.ptx")),
            ("abi", !cold.is_empty(), include_str!("abi.ptx")),
        ];
        let symbols = parts.map(|(name, ..)| (name, symbol(self.tag, name)));
        let symbols = symbols.each_ref().map(|(name, symbol)| (*name, &**symbol));
        let mut text = String::new();
        for (_, _, part) in parts.iter().filter(|(_, used, _)| *used) {
            template::expand(&mut text, part, &[&settings, &symbols]);
        }
        Linked {
            text,
            env_symbol: (resolves || uses_heap).then(|| self.env.clone()),
            hits_symbol: records.then(|| symbol(self.tag, "hits")),
            uses_heap,
        }
    }
}

fn symbol(tag: u64, name: &str) -> String {
    format!("__gpusafe_{name}_{tag:x}")
}
