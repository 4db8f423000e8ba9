//! Finds the arrays whose address goes where static bounds cannot follow it.
//!
//! A tag too many costs time, and one too few leaves a pointer that is checked against the whole
//! stack. So the order of instructions is ignored.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Array, Frame, gets_plain_pointers};
use crate::flow::CallGraph;
use crate::ir::{
    Body, InstId, Instruction, Linkage, Module, Operand, RegId, StateSpace, SymbolKind,
};

/// What in one function needs a tag.
#[derive(Debug, Default)]
pub(crate) struct Escaping {
    pub arrays: BTreeSet<Array>,
    pub allocas: BTreeSet<InstId>,
    /// It cannot take a tagged pointer, as when it keeps data of its own in the high bits.
    pub refuses: bool,
}

impl Escaping {
    pub fn is_empty(&self) -> bool {
        self.arrays.is_empty() && self.allocas.is_empty()
    }
}

/// Something that can hold a pointer. The numbers are indexes of functions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Holder {
    Register(usize, RegId),
    /// A parameter, a result, or an argument of a call.
    Param(usize, SymbolKind),
    /// Memory, or a function that has to look its parameters up.
    Outside,
    /// The address of an access.
    Address,
    /// An operation that moves a pointer's bits about.
    Packer,
}

/// Opcodes whose result may be one of their operands, moved.
const CARRIERS: [&str; 10] = [
    "mov", "cvta", "add", "sub", "mad", "selp", "and", "or", "min", "max",
];

/// For each function, what escapes from it.
pub(crate) fn escaping(
    module: &Module<'_>,
    frames: &[Frame],
    calls: &CallGraph,
    has_neighbours: bool,
) -> Vec<Escaping> {
    let mut graph = Graph {
        module,
        calls,
        has_neighbours,
        sources: FxHashMap::default(),
        unpacked: Vec::new(),
    };
    for (index, function) in module.functions.iter().enumerate() {
        if let Some(body) = &function.body {
            for inst in &body.instructions {
                graph.add(index, body, inst);
            }
        }
    }
    let [escaped, addresses, packed] = [Holder::Outside, Holder::Address, Holder::Packer]
        .map(|end| upstream(&graph.sources, [end]));
    let of_function = |(index, frame): (usize, &Frame)| {
        let mut escaping = Escaping::default();
        for (id, inst) in module.functions[index].body.iter().flat_map(Body::iter) {
            let to = inst.operands.first().and_then(Operand::register);
            let to = to.map(|to| Holder::Register(index, to));
            if to.is_some_and(|to| escaped.contains(&to) && !packed.contains(&to)) {
                escaping.arrays.extend(frame.array_at(id));
                escaping
                    .allocas
                    .extend((inst.opcode == "alloca").then_some(id));
            }
        }
        let body = module.functions[index].body.as_ref();
        escaping.refuses = body.is_some_and(|body| prints_from_elsewhere(module, body, frame));
        escaping
    };
    let mut all: Vec<_> = frames.iter().enumerate().map(of_function).collect();
    for holder in graph.unpacked.iter().filter(|own| addresses.contains(own)) {
        if let Holder::Register(function, _) = *holder {
            all[function].refuses = true;
        }
    }
    all
}

/// Whether it gives `vprintf` a buffer that is no array of its own frame, and so would keep its tags.
fn prints_from_elsewhere(module: &Module<'_>, body: &Body<'_>, frame: &Frame) -> bool {
    // The registers that hold an array's start or null, and the arguments that were given one.
    let (mut registers, mut arguments) = (FxHashSet::default(), FxHashMap::default());
    for (id, inst) in body.iter() {
        let is_known = |operand: &Operand<'_>| match operand {
            Operand::Register(register) => registers.contains(register),
            other => other.int() == Some(0),
        };
        if let Some(call) = inst.call() {
            let name = call.callee().map(|id| module.functions[id.index()].name);
            let is_own = matches!(call.arguments, [_, Operand::Symbol(buffer, _)]
                if arguments.get(&buffer.kind) == Some(&true));
            if name == Some("vprintf") && !is_own {
                return true;
            }
        }
        match (inst.opcode, &inst.operands[..]) {
            ("st", [Operand::Address(to, 0), value]) => {
                if let Operand::Symbol(symbol, _) = **to {
                    arguments.insert(symbol.kind, is_known(value));
                }
            }
            ("cvta", [Operand::Register(to), from])
            | ("mov", [Operand::Register(to), from @ Operand::Int(_)])
                if is_known(from) =>
            {
                registers.insert(*to);
            }
            (_, [Operand::Register(to), ..]) if frame.array_at(id).is_some() => {
                registers.insert(*to);
            }
            _ => {}
        }
    }
    false
}

/// `ends`, and all that flows into them.
pub(crate) fn upstream<T: Copy + Eq + std::hash::Hash>(
    sources: &FxHashMap<T, Vec<T>>,
    ends: impl IntoIterator<Item = T>,
) -> FxHashSet<T> {
    let mut found = FxHashSet::default();
    let mut pending: Vec<_> = ends.into_iter().collect();
    while let Some(next) = pending.pop() {
        if found.insert(next) {
            pending.extend(sources.get(&next).into_iter().flatten());
        }
    }
    found
}

struct Graph<'g, 'a> {
    module: &'g Module<'a>,
    calls: &'g CallGraph,
    has_neighbours: bool,
    /// What flows into each holder.
    sources: FxHashMap<Holder, Vec<Holder>>,
    /// Results that have had their high bits cleared or extended.
    unpacked: Vec<Holder>,
}

impl Graph<'_, '_> {
    fn add(&mut self, function: usize, body: &Body<'_>, inst: &Instruction<'_>) {
        let holder = |operand: &Operand<'_>| match operand {
            Operand::Register(id) if body[*id].ty.bits == 64 && body[*id].ty.is_integer() => {
                Some(Holder::Register(function, *id))
            }
            Operand::Symbol(symbol, _) => Some(Holder::Param(function, symbol.kind)),
            _ => None,
        };
        let holders = |operands: &[Operand<'_>]| -> Vec<Holder> {
            operands
                .iter()
                .flat_map(Operand::elements)
                .filter_map(holder)
                .collect()
        };
        let in_params = inst.space() == StateSpace::Param;
        if let Some(call) = inst.call() {
            for (position, argument) in call.arguments.iter().enumerate() {
                let to = match call.callee() {
                    Some(callee) => self.parameter(callee.index(), position),
                    None => Some(Holder::Outside),
                };
                self.flow(to, holder(argument));
            }
            return;
        }
        for operand in &inst.operands {
            if let Operand::Address(base, _) = operand {
                self.flow(Some(Holder::Address), holder(base));
            }
        }
        if unpacks(inst) {
            self.unpacked.extend(holder(&inst.operands[0]));
        }
        match (inst.opcode, &inst.operands[..]) {
            ("ld", [to, Operand::Address(from, _), ..]) if in_params => {
                for to in to.elements() {
                    self.flow(holder(to), holder(from));
                }
            }
            ("st", [Operand::Address(to, _), values @ ..]) if in_params => {
                let to = match holder(to) {
                    argument @ Some(Holder::Param(_, SymbolKind::Body(_))) => argument,
                    _ => Some(Holder::Outside),
                };
                self.flow(to, holders(values));
            }
            ("st", [_, values @ ..]) | ("atom", [_, _, values @ ..]) => {
                self.flow(Some(Holder::Outside), holders(values));
            }
            ("shl" | "bfi", [_, from @ ..]) => self.flow(Some(Holder::Packer), holders(from)),
            // What is read through the address of a parameter has no bounds with it.
            ("mov", [_, param @ Operand::Symbol(..)]) => {
                self.flow(Some(Holder::Outside), holder(param))
            }
            // A difference is no pointer, but the minuend may be one.
            ("sub", [to, from, _]) => self.flow(holder(to), holder(from)),
            (opcode, [to, from @ ..]) if CARRIERS.contains(&opcode) => {
                self.flow(holder(to), holders(from));
            }
            _ => {}
        }
    }

    /// Where an argument of a direct call goes. The known external functions keep no pointer.
    fn parameter(&self, callee: usize, position: usize) -> Option<Holder> {
        let function = &self.module.functions[callee];
        if gets_plain_pointers(function) {
            return None;
        }
        let shared = self.has_neighbours && function.linkage != Linkage::Internal;
        // Unoptimised code often hides which operand is the pointer, and is slow anyway.
        let gets_bounds = !shared && !self.calls.address_taken[callee] && !self.module.debug;
        Some(match function.params.get(position) {
            Some(param) if gets_bounds && param.register.is_none() => {
                Holder::Param(callee, SymbolKind::Param(position))
            }
            _ => Holder::Outside,
        })
    }

    fn flow(&mut self, to: Option<Holder>, from: impl IntoIterator<Item = Holder>) {
        if let Some(to) = to {
            self.sources.entry(to).or_default().extend(from);
        }
    }
}

/// Whether an instruction keeps just the 48 or so low bits that an address needs.
fn unpacks(inst: &Instruction<'_>) -> bool {
    match (inst.opcode, &inst.operands[..]) {
        ("and", [_, _, Operand::Int(mask)]) => *mask >= 1 << 46,
        ("bfe", [_, _, _, Operand::Int(bits)]) => *bits >= 47,
        ("shr", [_, _, Operand::Int(16)]) => inst.has("s64"),
        _ => false,
    }
}
