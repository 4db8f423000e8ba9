//! Gives pointers to [local arrays](crate::device::frames) their tags, and takes those off again.
//!
//! [`insert`] runs before the analyses. It writes each change of tag as a copy to a register with a
//! reserved name, so that they follow the pointer through it. [`lower()`] runs after them.

mod deltas;
mod lower;

use std::fmt::Write;

use rustc_hash::FxHashMap;

use deltas::{Shadows, is_from_local};
pub use lower::lower;

use super::Result;
use crate::Options;
use crate::device::frames::{
    self, Array, DELTA, Escaping, Frame, LATEST, TAGGED, gets_plain_pointers,
};
use crate::device::symbol;
use crate::device::template::{self, Descriptor};
use crate::flow::CallGraph;
use crate::ir::{
    At, Body, Editor, Edits, Function, InstId, Instruction, Names, Operand, RegId, StateSpace,
    Statement, SymbolKind,
};
use crate::pipeline::Context;

/// `mov PLAINn, p` takes the tag off `p`.
const PLAIN: &str = "%gs_plain";
/// `mov UNWIND, p` ends the epochs of the `alloca`s below the local address `p`.
const UNWIND: &str = "%gs_unwind";
/// The most bytes of arguments that `printf` reads.
const MAX_PRINTED_BYTES: u64 = 32 * 8;

/// The function that takes the tags off `printf`'s arguments. Only a module with tags declares it.
fn print_symbol(options: &Options) -> String {
    symbol(options.tag, "print")
}

pub fn insert(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor,
        options,
        link,
        ..
    } = context;
    let module = &editor.module;
    let is_exposed = |own: &Function<'_>| own.body.is_some() && link.exposed.contains(own.name);
    let exposed = module
        .ids()
        .filter(|id| is_exposed(&module.functions[id.index()]));
    let exposed: Vec<_> = exposed.collect();
    if exposed.is_empty() {
        return Ok(());
    }
    let (frames, calls) = (frames::frames(module), CallGraph::new(module));
    let escaping = frames::escaping(module, &frames, &calls, options.has_neighbours());
    let (print, none) = (print_symbol(options), Escaping::default());
    editor.insert(
        0,
        &format!(".extern .func {print}(.reg .b64 buffer, .reg .b64 bytes);"),
    )?;
    for id in exposed {
        editor.edit(id, |editor, function, body, edits| {
            let (frame, tags) = (&frames[id.index()], link.tagging.contains(function.name));
            let mut tagger = Tagger {
                editor,
                edits,
                print: &print,
                body,
                frame,
                escaping: if tags { &escaping[id.index()] } else { &none },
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
            tagger.enter();
            for (id, inst) in body.iter() {
                tagger.instruction(id, inst);
            }
            *tagger.edits.at(At::Start) = tagger.declarations();
        })?;
    }
    Ok(())
}

/// Plans the edits to a function that makes or may meet tags.
struct Tagger<'f, 'a> {
    editor: &'f Editor<'a>,
    edits: &'f mut Edits<'a>,
    print: &'f str,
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

impl<'a> Tagger<'_, 'a> {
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
        let declares = |statement: &Statement<'_>| matches!(statement, Statement::Variables(_, own) if self.frame.depot.is_some_and(|depot| own.contains(&depot)));
        if let Some(index) = self.body.statements.iter().position(declares) {
            *self.edits.at(At::AfterStatement(index)) = text;
        }
    }

    fn describe(&self, text: &mut String, array: &str, size: &str, [delta, previous]: [&str; 2]) {
        let values = [
            ("previous", previous),
            ("array", array),
            ("size", size),
            ("delta", delta),
            ("epoch", self.epoch),
        ];
        template::expand(
            text,
            include_str!("../../device/frames/describe.ptx"),
            &[&values],
        );
    }

    fn instruction(&mut self, id: InstId, inst: &Instruction<'_>) {
        let guard = &*Names::declared(self.body).prefix(inst);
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
                let plain = self.untag(id, 1);
                if let Some((plain, shadow)) = plain.zip(to.and_then(|to| self.shadows.of(to))) {
                    let from = self.body[*from].name;
                    let _ = writeln!(
                        self.edits.at(At::Before(id)),
                        "{guard}sub.s64 {shadow}, {from}, {plain};"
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
                    self.edits.at(At::Before(id)).push_str(&before);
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
            ("ret" | "exit", ..) => self.leave(id, guard),
            ("stackrestore", [Operand::Register(saved)], _) => {
                self.unwind(id, guard, self.body[*saved].name)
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
                let base = (0..)
                    .zip(&inst.operands)
                    .find_map(|(index, operand)| match operand {
                        Operand::Address(base, _) => Some((index, base.register()?)),
                        _ => None,
                    });
                if let Some((index, _)) = base.filter(|&(_, base)| Some(base) != self.frame.generic)
                {
                    self.untag(id, index);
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
        self.edits.at(At::After(id)).push_str(&after);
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

    /// Makes an instruction use a copy without a tag for the register in its operand `index`.
    fn untag(&mut self, id: InstId, index: usize) -> Option<String> {
        let mut inst = self.body[id].clone();
        let pointer = match &mut inst.operands[index] {
            Operand::Address(base, _) => &mut **base,
            other => other,
        };
        let register = &self.body[pointer.register()?];
        if register.ty.bits != 64 || !register.ty.is_integer() {
            return None;
        }
        let plain = format!("{PLAIN}{}", self.next_copy());
        *pointer = Operand::Special(self.editor.keep(&plain));
        let _ = writeln!(
            self.edits.at(At::Before(id)),
            "mov.b64 {plain}, {};",
            register.name
        );
        self.edits.set(id, inst);
        Some(plain)
    }

    /// Ends the epoch of every array of the frame.
    fn leave(&mut self, at: InstId, guard: &str) {
        let mut text = String::new();
        for offset in descriptor_offsets().take(self.escaping.arrays.len()) {
            let values = [("guard", guard), ("offset", &offset.to_string())];
            template::expand(
                &mut text,
                include_str!("../../device/frames/leave.ptx"),
                &[&values],
            );
        }
        self.edits.at(At::Before(at)).push_str(&text);
        self.unwind(at, guard, "-1");
    }

    /// Ends the epoch of every `alloca` below `limit`.
    fn unwind(&mut self, at: InstId, guard: &str, limit: &str) {
        if !self.escaping.allocas.is_empty() {
            let text = format!(
                "mov.u64 %gs_fresh, 0;\n\t{guard}mov.u64 %gs_fresh, {limit};\n\tmov.b64 {UNWIND}, %gs_fresh;\n\t"
            );
            self.edits.at(At::Before(at)).push_str(&text);
        }
    }

    /// CUDA's functions get plain pointers, and so does `printf` in its buffer.
    fn call(&mut self, inst: &Instruction<'_>) {
        let stores = std::mem::take(&mut self.arguments);
        let functions = &self.editor.module.functions;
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
                 \tcall {}, (%gs_array, {});\n\t",
                self.print,
                size.min(MAX_PRINTED_BYTES)
            );
            self.edits
                .at(At::Before(*format.min(store)))
                .push_str(&text);
        }
        for (store, _) in stores.into_iter().flatten() {
            self.untag(store, 1);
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
