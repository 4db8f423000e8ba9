//! Finds the shared arrays whose pointers get away from their bounds, and how far outside its array
//! such a pointer may then lie. The order of instructions is ignored.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::ir::{
    Body, Function, Instruction, Module, Operand, RegId, StateSpace, SymbolKind, TypeKind, Variable,
};

/// Rounds after which a function's registers are given up on.
const MAX_ROUNDS: usize = 32;

/// What some functions do with pointers that may be to shared memory.
#[derive(Clone, Debug, Default)]
pub struct Escapes {
    /// The arrays whose pointers get away, and whether one of those may lie outside its array.
    pub arrays: BTreeMap<String, bool>,
    /// A pointer of unknown origin is moved, so it may lie anywhere above its array, or just below.
    pub has_ends: bool,
    /// One may be moved backwards or by the distance between two others, or is looked up half-way
    /// through its arithmetic. So it may lie anywhere.
    pub has_strays: bool,
}

impl Escapes {
    /// Whether the module makes a generic pointer to shared memory.
    pub fn are_possible(module: &Module<'_>) -> bool {
        let mut all = module.functions.iter().flat_map(Function::instructions);
        all.any(is_from_shared)
    }

    /// Those of one function.
    pub fn new<'a>(module: &Module<'a>, function: &Function<'a>) -> Self {
        let Some(body) = &function.body else {
            return Self::default();
        };
        let mut tracer = Tracer {
            module,
            function,
            body,
            arrays: Vec::new(),
            indexes: FxHashMap::default(),
            values: vec![None; body.registers.len()],
        };
        for register in function.params.iter().filter_map(|param| param.register) {
            tracer.values[register.index()] = Some(Value::unknown());
        }
        let mut escapes = Self {
            has_strays: !(0..MAX_ROUNDS).any(|_| tracer.settles()),
            ..Self::default()
        };
        for inst in &body.instructions {
            tracer.note(inst, &mut escapes);
        }
        escapes
    }

    /// Whether a pointer to an array gets away.
    pub fn has_arrays(&self) -> bool {
        !self.arrays.is_empty()
    }

    /// Adds those of another function.
    pub fn add(&mut self, other: &Self) {
        for (name, &is_loose) in &other.arrays {
            *self.arrays.entry(name.clone()).or_default() |= is_loose;
        }
        self.has_ends |= other.has_ends;
        self.has_strays |= other.has_strays;
    }
}

/// What a register may hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Value {
    /// The shared arrays that it may point to, as indexes into [`Tracer::arrays`].
    arrays: BTreeSet<usize>,
    /// It may be a generic pointer to one of them.
    is_generic: bool,
    /// It may be made from a pointer from elsewhere.
    is_unknown: bool,
    /// It may be made from 64 bits of a kernel's parameters. Those are no pointer to shared memory,
    /// but a check cannot tell.
    is_given: bool,
    sum: Sum,
    /// The least and the most by which it was moved, if those are known.
    moved: Option<(i64, i64)>,
    /// A term on the way was subtracted, or may be negative.
    is_reduced: bool,
    /// That may have been a pointer.
    is_distance: bool,
}

/// How a value is related to a sum of which either term may be the pointer. A check looks such a sum
/// up, though only the finished address need lie in an array: nvcc makes `(p + n) - 1` of `p[n - 1]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Sum {
    #[default]
    Unrelated,
    Itself,
    Moved,
}

impl Sum {
    /// That of the result of an instruction.
    fn after(opcode: &str, inputs: &[Value]) -> Self {
        let carried = match opcode {
            "mad" => inputs.last().map(|addend| addend.sum),
            _ => inputs.iter().map(|input| input.sum).max(),
        };
        match (opcode, inputs, carried.unwrap_or_default()) {
            (_, _, carried) if CHOICES.contains(&opcode) => carried,
            (_, _, Self::Itself | Self::Moved) => Self::Moved,
            ("add", [a, b], _) if a.is_opaque() && b.is_opaque() => Self::Itself,
            ("sub", [_, b], _) if b.is_opaque() => Self::Itself,
            _ => Self::Unrelated,
        }
    }
}

impl Value {
    fn unknown() -> Self {
        Self {
            is_unknown: true,
            moved: Some((0, 0)),
            ..Self::default()
        }
    }

    fn is_pointer(&self) -> bool {
        self.is_unknown || !self.arrays.is_empty()
    }

    /// Whether the code does not show if it is a pointer or a number, nor its sign.
    fn is_opaque(&self) -> bool {
        self.is_unknown || self.is_given
    }

    fn or(mut self, other: Self) -> Self {
        self.moved = match (self.is_pointer(), other.is_pointer()) {
            (true, false) => self.moved,
            (false, true) => other.moved,
            _ => (self.moved.zip(other.moved)).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))),
        };
        self.arrays.extend(other.arrays);
        self.is_generic |= other.is_generic;
        self.is_unknown |= other.is_unknown;
        self.is_given |= other.is_given;
        self.sum = self.sum.max(other.sum);
        self.is_reduced |= other.is_reduced;
        self.is_distance |= other.is_distance;
        self
    }
}

struct Tracer<'t, 'a> {
    module: &'t Module<'a>,
    function: &'t Function<'a>,
    body: &'t Body<'a>,
    arrays: Vec<&'t Variable<'a>>,
    /// Where each is in `arrays`.
    indexes: FxHashMap<SymbolKind, usize>,
    values: Vec<Option<Value>>,
}

/// Opcodes whose result is one of their operands.
const CHOICES: [&str; 4] = ["mov", "cvta", "cvt", "selp"];
/// Opcodes whose result may be one of their operands, moved.
const MOVES: [&str; 8] = ["add", "sub", "mad", "and", "or", "xor", "min", "max"];
/// Opcodes whose result is a number.
const NUMBERS: [&str; 12] = [
    "mul",
    "shl",
    "shr",
    "div",
    "rem",
    "neg",
    "not",
    "abs",
    "bfe",
    "setp",
    "isspacep",
    "getctarank",
];

fn is_from_shared(inst: &Instruction<'_>) -> bool {
    let is_shared = matches!(inst.space(), StateSpace::Shared | StateSpace::SharedCluster);
    inst.opcode == "cvta" && is_shared && !inst.has("to")
}

/// Whether an instruction may move a pointer that no register holds.
fn adds_in_memory(inst: &Instruction<'_>) -> bool {
    let is_wide = inst.ty().is_some_and(|ty| ty.is_integer() && ty.bits == 64);
    matches!(inst.opcode, "atom" | "red") && inst.has("add") && is_wide
}

/// Whether an instruction with a 64-bit result makes it from a narrower signed number.
fn extends_sign(inst: &Instruction<'_>) -> bool {
    (inst.ty()).is_some_and(|ty| ty.kind == TypeKind::Signed && ty.bits < 64)
}

/// Whether the values of an instruction's operands are followed into its result.
fn is_followed(inst: &Instruction<'_>) -> bool {
    let mut opcodes = CHOICES.iter().chain(&MOVES).chain(&NUMBERS);
    let is_vector = |operand: &Operand<'_>| matches!(operand, Operand::Vector(_));
    opcodes.any(|&opcode| opcode == inst.opcode) && !inst.operands.iter().any(is_vector)
}

impl Tracer<'_, '_> {
    /// Goes through the function once, and tells whether that changed nothing.
    fn settles(&mut self) -> bool {
        let mut settled = true;
        for inst in &self.body.instructions {
            for register in inst.writes() {
                let ty = self.body[register].ty;
                if !ty.is_integer() || ty.bits < 32 {
                    continue;
                }
                let mut new = self.result(inst, register);
                if let Some(old) = self.values[register.index()].clone() {
                    new = new.or(old.clone());
                    // A pointer that a loop moves would else never settle.
                    if old.is_pointer() && new.moved != old.moved && !CHOICES.contains(&inst.opcode)
                    {
                        new.moved = None;
                    }
                    if new == old {
                        continue;
                    }
                }
                self.values[register.index()] = Some(new);
                settled = false;
            }
        }
        settled
    }

    fn value(&mut self, operand: &Operand<'_>) -> Value {
        match *operand {
            Operand::Register(id) => self.values[id.index()].clone().unwrap_or_default(),
            Operand::Int(constant) => Value {
                is_reduced: constant < 0,
                ..Value::default()
            },
            Operand::Symbol(symbol, offset) => {
                let variable = self.module.variable(self.function, symbol.kind);
                let Some(array) = variable.filter(|own| own.space == StateSpace::Shared) else {
                    return Value::default();
                };
                let index = *self.indexes.entry(symbol.kind).or_insert_with(|| {
                    self.arrays.push(array);
                    self.arrays.len() - 1
                });
                Value {
                    arrays: [index].into(),
                    moved: Some((offset, offset)),
                    ..Value::default()
                }
            }
            _ => Value::default(),
        }
    }

    /// The 64-bit result of an instruction that is not followed.
    fn fresh(&self, inst: &Instruction<'_>) -> Value {
        let is_own = |operand: &Operand<'_>| {
            matches!(operand, Operand::Address(base, _)
                if matches!(**base, Operand::Symbol(own, _) if matches!(own.kind, SymbolKind::Param(_))))
        };
        if inst.opcode == "ld" && inst.ty().is_some_and(|ty| ty.bits < 64) {
            Value {
                is_reduced: extends_sign(inst),
                ..Value::default()
            }
        } else if self.function.is_kernel && inst.operands.iter().any(is_own) {
            Value {
                is_given: true,
                ..Value::default()
            }
        } else {
            Value::unknown()
        }
    }

    fn result(&mut self, inst: &Instruction<'_>, to: RegId) -> Value {
        let is_wide = self.body[to].ty.bits == 64;
        match (is_followed(inst), is_wide) {
            (true, _) => {}
            (false, true) => return self.fresh(inst),
            (false, false) => return Value::default(),
        }
        let operands = inst.operands.get(1..).unwrap_or_default();
        let inputs: Vec<_> = operands.iter().map(|own| self.value(own)).collect();
        let subtracts_pointer = inputs.last().is_some_and(Value::is_pointer);
        let sum = Sum::after(inst.opcode, &inputs);
        let scales_opaque = match (inst.opcode, &inputs[..]) {
            ("mul" | "mad" | "shl", [a, b, ..]) => a.is_opaque() || b.is_opaque(),
            _ => false,
        };
        let mut value = inputs.into_iter().reduce(Value::or).unwrap_or_default();
        value.sum = sum;
        value.is_reduced |= sum != Sum::Unrelated || scales_opaque;
        value.is_reduced |= is_wide && extends_sign(inst);
        if matches!(inst.opcode, "sub" | "neg" | "not") {
            value.is_reduced = true;
            value.is_distance |= subtracts_pointer;
        }
        match (inst.opcode, operands) {
            ("cvta", _) if is_from_shared(inst) && !value.is_pointer() => Value {
                is_unknown: true,
                moved: None,
                is_reduced: true,
                ..value
            },
            ("cvta", _) if matches!(inst.space(), StateSpace::Global | StateSpace::Local) => {
                Value::default()
            }
            ("cvta", _) => Value {
                is_generic: is_from_shared(inst),
                ..value
            },
            ("cvt", _) if inst.types().any(|ty| ty.bits < 64) => Value {
                is_unknown: false,
                is_given: false,
                ..value
            },
            (opcode, _) if CHOICES.contains(&opcode) => value,
            ("add", [_, Operand::Int(by)]) => Value {
                moved: (value.moved)
                    .and_then(|(least, most)| least.checked_add(*by).zip(most.checked_add(*by))),
                ..value
            },
            (opcode, _) if MOVES.contains(&opcode) => Value {
                moved: None,
                ..value
            },
            _ => Value {
                is_reduced: value.is_reduced,
                is_distance: value.is_distance,
                ..Value::default()
            },
        }
    }

    /// Notes what an instruction lets get away, and the results that a check would look up.
    fn note(&mut self, inst: &Instruction<'_>, escapes: &mut Escapes) {
        let sources = &inst.operands[usize::from(inst.destination().is_some())..];
        if is_followed(inst) {
            let wide = |id: &RegId| self.body[*id].ty.bits == 64;
            let wide = sources.iter().filter_map(Operand::register).filter(wide);
            let mut inputs = wide.filter_map(|id| self.values[id.index()].as_ref());
            escapes.has_ends |= match inst.opcode {
                "add" => inputs.filter(|input| input.is_unknown).count() > 1,
                "and" | "or" | "xor" | "min" | "max" => inputs.any(Value::is_pointer),
                _ => is_from_shared(inst) && inputs.any(|input| input.arrays.is_empty()),
            };
            return;
        }
        for operand in sources {
            if let Operand::Address(base, offset) = operand {
                let address = self.value(base);
                let is_past_sum =
                    address.sum == Sum::Moved || (address.sum == Sum::Itself && *offset != 0);
                escapes.has_strays |= address.is_unknown && address.is_distance;
                escapes.has_strays |=
                    is_past_sum && address.is_pointer() && inst.space() != StateSpace::Global;
                continue;
            }
            for element in operand.elements() {
                let is_wide = (element.register()).is_some_and(|id| self.body[id].ty.bits == 64);
                if is_wide {
                    let value = self.value(element);
                    self.leak(&value, escapes);
                }
            }
        }
        if let (true, Some(term)) = (adds_in_memory(inst), sources.get(1)) {
            let term = self.value(term);
            escapes.has_ends = true;
            escapes.has_strays |= term.is_reduced || term.is_opaque();
        }
    }

    fn leak(&self, value: &Value, escapes: &mut Escapes) {
        if value.is_unknown && value.moved != Some((0, 0)) {
            escapes.has_ends = true;
            escapes.has_strays |= value.moved.map_or(value.is_reduced, |(least, _)| least < 0);
        }
        escapes.has_strays |= value.is_distance && !value.arrays.is_empty();
        for &index in value.arrays.iter().filter(|_| value.is_generic) {
            let array = self.arrays[index];
            let size = array.size.filter(|&size| size != 0).unwrap_or(u64::MAX);
            let is_inside = |(least, most): (i64, i64)| least >= 0 && most.cast_unsigned() < size;
            *escapes.arrays.entry(array.name.to_owned()).or_default() |=
                !value.moved.is_some_and(is_inside);
        }
    }
}
