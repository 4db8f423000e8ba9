//! Splices descriptors, tags and their removal into a module's text.

use std::fmt::Write;

use rustc_hash::FxHashMap;

use super::escape::Escaping;
use super::shadow::{Shadows, is_from_local};
use super::{Array, DELTA, Frame, LATEST, PLAIN, PRINT, TAGGED, UNWIND, gets_plain_pointers};
use crate::device::template::{self, Descriptor};
use crate::syntax::{
    Body, Function, InstId, Instruction, Module, Operand, RegId, Span, StateSpace, SymbolKind,
};
use crate::text::{offset_in, splice};

/// The most bytes of arguments that `printf` reads.
const MAX_PRINTED_BYTES: u64 = 32 * 8;

/// Changes to a module's text. Those at one place apply in the order they were made.
pub(super) struct Edits<'e, 'a> {
    module: &'e Module<'a>,
    changes: Vec<(Span, String)>,
}

impl<'e, 'a> Edits<'e, 'a> {
    pub fn new(module: &'e Module<'a>) -> Self {
        Self {
            module,
            changes: Vec::new(),
        }
    }

    /// Edits a function that makes or may meet tags.
    pub fn function(
        &mut self,
        function: &Function<'a>,
        body: &Body<'a>,
        frame: &Frame,
        escaping: &Escaping,
    ) {
        let mut editor = Editor {
            edits: self,
            body,
            frame,
            escaping,
            // All threads of a grid agree on a kernel's epoch, as they do on its frame's address.
            epoch: if function.is_kernel {
                "%gridid"
            } else {
                "%clock64"
            },
            shadows: Shadows::new(body, frame),
            copies: 0,
            arrays: FxHashMap::default(),
            arguments: FxHashMap::default(),
        };
        let top = editor.edits.past(function.header.name.end, '{');
        let declarations = editor.edits.changes.len();
        editor.edits.insert(top, String::new());
        editor.enter();
        for (id, inst) in body.iter() {
            editor.instruction(id, inst);
        }
        self.changes[declarations].1 = editor.declarations();
    }

    pub fn apply(mut self) -> String {
        let prototype = format!("\n.extern .func {PRINT}(.reg .b64 buffer, .reg .b64 bytes);\n");
        self.insert(self.module.header_end, prototype);
        splice(self.module.text, self.changes)
    }

    fn insert(&mut self, at: usize, text: String) {
        self.changes.push((at..at, text));
    }

    /// Where a slice of the module's text starts.
    fn position(&self, slice: &str) -> usize {
        offset_in(self.module.text, slice)
    }

    /// The place after the first `mark` from `from` on.
    fn past(&self, from: usize, mark: char) -> usize {
        self.module.text[from..]
            .find(mark)
            .map_or(from, |at| from + at + 1)
    }

    /// An instruction, from its guard to its semicolon.
    fn span(&self, inst: &Instruction<'_>) -> Span {
        let mnemonic = self.position(inst.mnemonic);
        let guard = inst
            .guard
            .and_then(|_| self.module.text[..mnemonic].rfind('@'));
        guard.unwrap_or(mnemonic)..self.past(mnemonic, ';')
    }
}

struct Editor<'f, 'e, 'a> {
    edits: &'f mut Edits<'e, 'a>,
    body: &'f Body<'a>,
    frame: &'f Frame,
    escaping: &'f Escaping,
    /// The special register that tells this call from others.
    epoch: &'static str,
    shadows: Shadows,
    /// Registers made so far for pointers that lose or gain a tag.
    copies: usize,
    /// The array that a register was last given the start of.
    arrays: FxHashMap<RegId, Array>,
    /// The last store to each argument of a call, and the register stored.
    arguments: FxHashMap<SymbolKind, (InstId, RegId)>,
}

impl<'a> Editor<'_, '_, 'a> {
    fn declarations(&self) -> String {
        let mut text = format!(
            "\n\t.reg .b64 {PLAIN}<{count}>, {TAGGED}<{count}>, {DELTA}<{count}>;\n\
             \t.reg .b64 %gs_array, %gs_descriptor, %gs_fresh;\n\t.reg .pred %gs_order;\n",
            count = self.copies.max(1)
        );
        let deltas = self.escaping.arrays.iter().map(delta_of);
        for name in deltas.chain(self.shadows.names()) {
            let _ = writeln!(text, "\t.reg .b64 {name};\n\tmov.b64 {name}, 0;");
        }
        if !self.escaping.allocas.is_empty() {
            let _ = writeln!(
                text,
                "\t.reg .b64 {UNWIND};\n\t.reg .b32 {LATEST};\n\tmov.b32 {LATEST}, -1;"
            );
        }
        let bytes = self.escaping.arrays.len() * Descriptor::BYTES as usize;
        if bytes != 0 {
            let _ = writeln!(
                text,
                "\t.local .align {} .b8 gs_descriptors[{bytes}];",
                Descriptor::BYTES
            );
        }
        text
    }

    /// Fills in a descriptor for each escaping array, right after the depot is declared.
    fn enter(&mut self) {
        let Some(depot) = self.depot() else {
            return;
        };
        let mut text = String::from("\n");
        for (array, at) in self.escaping.arrays.iter().zip(descriptor_offsets()) {
            let _ = writeln!(text, "\tmov.u64 %gs_array, {depot}+{};", array.offset);
            let _ = writeln!(text, "\tmov.u64 %gs_descriptor, gs_descriptors+{at};");
            self.describe(
                &mut text,
                "%gs_array",
                &array.size.to_string(),
                [&delta_of(array), "0"],
            );
        }
        let declared = self.edits.past(self.edits.position(depot), ';');
        self.edits.insert(declared, text);
    }

    fn describe(&self, text: &mut String, array: &str, size: &str, [delta, previous]: [&str; 2]) {
        let values = [
            ("previous", previous),
            ("array", array),
            ("size", size),
            ("delta", delta),
            ("epoch", self.epoch),
        ];
        template::expand(text, include_str!("describe.ptx"), &[&values]);
    }

    fn instruction(&mut self, id: InstId, inst: &Instruction<'_>) {
        let span = self.edits.span(inst);
        let guard = &self.edits.module.text[span.start..self.edits.position(inst.mnemonic)];
        let to = inst.destination().and_then(Operand::register);
        // What the destination's shadow becomes, where that is not a matter of arithmetic.
        let mut delta = None;
        let mut after = String::new();
        match (inst.opcode, &inst.operands[..], self.frame.array_at(id)) {
            (_, [Operand::Register(to), base, _], Some(array)) => {
                self.arrays.insert(*to, array);
                let own = self
                    .escaping
                    .arrays
                    .contains(&array)
                    .then(|| delta_of(&array));
                if base.register() != self.frame.generic {
                    delta = own;
                } else if let Some(own) = own {
                    self.tag(&mut after, guard, *to, &own);
                }
                delta.get_or_insert_with(|| "0".into());
            }
            ("cvta", [Operand::Register(to), Operand::Register(from)], _)
                if is_from_local(inst) =>
            {
                if let Some(&array) = self.arrays.get(from) {
                    self.arrays.insert(*to, array);
                }
                if let Some(shadow) = self.shadows.of(*from) {
                    self.tag(&mut after, guard, *to, &shadow);
                }
                delta = Some("0".into());
            }
            ("cvta" | "isspacep", [_, Operand::Register(from)], _)
                if inst.opcode == "isspacep" || (inst.has("to") && inst.has("local")) =>
            {
                let plain = self.untag(inst, ',', *from);
                if let Some((plain, shadow)) = plain.zip(to.and_then(|to| self.shadows.of(to))) {
                    let from = self.body[*from].name;
                    self.edits.insert(
                        span.start,
                        format!("{guard}sub.s64 {shadow}, {from}, {plain};\n\t"),
                    );
                    return;
                }
            }
            ("alloca", [Operand::Register(to), size, ..], _)
                if self.escaping.allocas.contains(&id) && guard.is_empty() =>
            {
                // The size is read first, as the result may take its register.
                let size = size.register().map(|id| self.body[id].name.to_owned());
                let size = size.or_else(|| Some(inst.operands[1].int()?.to_string()));
                if let Some(size) = size {
                    let bytes = Descriptor::BYTES;
                    let before = format!(
                        "mov.b64 %gs_array, {size};\n\talloca.u64 %gs_descriptor, {bytes}, {bytes};\n\t"
                    );
                    self.edits.insert(span.start, before);
                    self.describe(
                        &mut after,
                        self.body[*to].name,
                        "%gs_array",
                        ["%gs_fresh", LATEST],
                    );
                    let _ = writeln!(after, "\tcvt.u32.u64 {LATEST}, %gs_descriptor;");
                    delta = Some("%gs_fresh".into());
                }
            }
            ("ret" | "exit", ..) => self.leave(span.start, guard),
            ("stackrestore", [Operand::Register(saved)], _) => {
                self.unwind(span.start, guard, self.body[*saved].name)
            }
            ("call", ..) => self.call(inst),
            ("st", [Operand::Address(base, 0), Operand::Register(value)], _)
                if inst.space() == StateSpace::Param =>
            {
                if let Operand::Symbol(symbol, _) = **base {
                    self.arguments.insert(symbol.kind, (id, *value));
                }
            }
            _ if inst.space() == StateSpace::Generic => {
                let base = inst.operands.iter().find_map(|operand| match operand {
                    Operand::Address(base, _) => base.register(),
                    _ => None,
                });
                if let Some(base) = base.filter(|&base| Some(base) != self.frame.generic) {
                    self.untag(inst, '[', base);
                }
            }
            _ => {}
        }
        for shadow in inst
            .writes()
            .into_iter()
            .filter_map(|id| self.shadows.of(id))
        {
            let update = match &delta {
                Some(delta) => format!("mov.b64 {shadow}, {delta};"),
                None => self.shadows.follow(self.body, inst, &shadow),
            };
            let _ = writeln!(after, "\t{guard}{update}");
        }
        if !after.is_empty() {
            self.edits.insert(span.end, format!("\n{after}"));
        }
    }

    /// Adds `delta` to the generic pointer in a register.
    fn tag(&mut self, text: &mut String, guard: &str, register: RegId, delta: &str) {
        let (name, number) = (self.body[register].name, self.next_copy());
        let _ = writeln!(
            text,
            "\tmov.b64 {DELTA}{number}, {delta};\n\
             \tsetp.ne.u64 %gs_order, {DELTA}{number}, 0;\n\
             \tselp.b64 {TAGGED}{number}, {name}, {name}, %gs_order;\n\
             \t{guard}mov.b64 {name}, {TAGGED}{number};"
        );
    }

    fn next_copy(&mut self) -> usize {
        self.copies += 1;
        self.copies - 1
    }

    /// Makes an instruction use a copy without a tag for the register that follows `mark` in it.
    fn untag(&mut self, inst: &Instruction<'_>, mark: char, register: RegId) -> Option<String> {
        let (span, register) = (self.edits.span(inst), &self.body[register]);
        if register.ty.bits != 64 || !register.ty.is_integer() {
            return None;
        }
        let from = self.edits.past(span.start, mark);
        let at = from
            + self
                .edits
                .module
                .text
                .get(from..span.end)?
                .find(register.name)?;
        let plain = format!("{PLAIN}{}", self.next_copy());
        self.edits.insert(
            span.start,
            format!("\n\tmov.b64 {plain}, {};\n\t", register.name),
        );
        self.edits
            .changes
            .push((at..at + register.name.len(), plain.clone()));
        Some(plain)
    }

    /// Ends the epoch of every array of the frame.
    fn leave(&mut self, at: usize, guard: &str) {
        let mut text = String::new();
        for offset in descriptor_offsets().take(self.escaping.arrays.len()) {
            let values = [("guard", guard), ("offset", &offset.to_string())];
            template::expand(&mut text, include_str!("leave.ptx"), &[&values]);
        }
        self.edits.insert(at, text);
        self.unwind(at, guard, "-1");
    }

    /// Ends the epoch of every `alloca` below `limit`.
    fn unwind(&mut self, at: usize, guard: &str, limit: &str) {
        if !self.escaping.allocas.is_empty() {
            let text = format!(
                "mov.u64 %gs_fresh, 0;\n\t{guard}mov.u64 %gs_fresh, {limit};\n\tmov.b64 {UNWIND}, %gs_fresh;\n\t"
            );
            self.edits.insert(at, text);
        }
    }

    /// CUDA's functions get plain pointers, and so does `printf` in its buffer.
    fn call(&mut self, inst: &Instruction<'_>) {
        let stores = std::mem::take(&mut self.arguments);
        let functions = &self.edits.module.functions;
        let Some((call, callee)) = inst
            .call()
            .and_then(|call| Some((call, &functions[call.callee()?.index()])))
        else {
            return;
        };
        if !gets_plain_pointers(callee) {
            return;
        }
        let stored = |argument: &Operand<'_>| match argument {
            Operand::Symbol(symbol, _) => stores.get(&symbol.kind).copied(),
            _ => None,
        };
        let stores: Vec<_> = call.arguments.iter().map(stored).collect();
        if let ("vprintf", Some(depot), [Some((format, _)), Some((store, buffer))]) =
            (callee.name, self.depot(), &stores[..])
            && let Some(&Array { offset, size }) = self.arrays.get(buffer)
        {
            let text = format!(
                "mov.u64 %gs_array, {depot}+{offset};\n\tcvta.local.u64 %gs_array, %gs_array;\n\
                 \tcall {PRINT}, (%gs_array, {});\n\t",
                size.min(MAX_PRINTED_BYTES)
            );
            let first = self.edits.span(&self.body[*format.min(store)]);
            self.edits.insert(first.start, text);
        }
        for (store, register) in stores.into_iter().flatten() {
            self.untag(&self.body[store], ',', register);
        }
    }

    fn depot(&self) -> Option<&'a str> {
        Some(self.body.variables[self.frame.depot?].name)
    }
}

/// The register that holds what tags a pointer to `array`.
fn delta_of(array: &Array) -> String {
    format!("%gs_tag_at{}", array.offset)
}

fn descriptor_offsets() -> impl Iterator<Item = u32> {
    (0..).step_by(Descriptor::BYTES as usize)
}
