//! What is known about the distance of a pointer from its root, and about plain numbers.

use super::Root;
use super::trace::{Pointer, Tracer};
use crate::flow::{Definition, ValueId};
use crate::ir::{InstId, Operand, SymbolKind};

/// More low zero bits than any access needs.
const MAX_ZEROS: u32 = 8;

/// Facts about a number, or about a pointer less its root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offset {
    /// This many low bits are zero.
    pub zeros: u32,
    /// It depends on 64 bits from a parameter or from memory.
    pub wide: bool,
    /// The objects whose addresses it depends on, as a set of [`mark`]s. It can take a pointer
    /// from its own object to another only if it cancels that object's address.
    pub addresses: u64,
}

impl Offset {
    /// The distance of a root from itself.
    pub const NONE: Self = Self {
        zeros: MAX_ZEROS,
        wide: false,
        addresses: 0,
    };
    const ANY_NUMBER: Self = Self {
        zeros: 0,
        ..Self::NONE
    };

    fn join(self, other: Self) -> Self {
        Self {
            zeros: self.zeros.min(other.zeros),
            wide: self.wide | other.wide,
            addresses: self.addresses | other.addresses,
        }
    }

    fn constant(value: i64) -> Self {
        Self {
            zeros: value.trailing_zeros().min(MAX_ZEROS),
            wide: value.unsigned_abs() > u64::from(u32::MAX),
            addresses: 0,
        }
    }
}

/// The bits that stand for the object of a root. Variables may share one, and all other roots
/// may be any object.
pub(super) fn mark(root: Root) -> u64 {
    match root {
        // Dynamic shared arrays are all one object.
        Root::Variable { size: None, .. } => 1,
        Root::Variable {
            symbol: SymbolKind::Module(index),
            ..
        } => 1 << (index % 32),
        Root::Variable {
            symbol: SymbolKind::Body(index),
            offset,
            ..
        } => 1 << (32 + (index as u64 + offset / 4) % 31),
        _ => u64::MAX,
    }
}

/// Finds the facts of every value, by weakening the strongest ones until they hold.
pub(super) fn measure(tracer: &Tracer<'_, '_>) -> Vec<Offset> {
    let ssa = &tracer.flow.ssa;
    let mut measure = Measure {
        tracer,
        offsets: vec![Offset::NONE; ssa.values.len()],
        merged: vec![Offset::NONE; ssa.values.len()],
    };
    for index in 0..ssa.values.len() {
        measure.pass_on(ValueId::new(index));
    }
    let mut pending: Vec<_> = (0..ssa.values.len()).rev().map(ValueId::new).collect();
    let mut is_pending = vec![true; ssa.values.len()];
    while let Some(value) = pending.pop() {
        is_pending[value.index()] = false;
        let known = measure.offsets[value.index()];
        let weaker = known.join(measure.of(value));
        if weaker != known {
            measure.offsets[value.index()] = weaker;
            measure.pass_on(value);
            let results = ssa.users(value).iter().flat_map(|&user| ssa.results(user));
            let affected = ssa.merged_into(value).iter().copied().chain(results);
            let is_new = |own: &ValueId| !std::mem::replace(&mut is_pending[own.index()], true);
            pending.extend(affected.filter(is_new));
        }
    }
    measure.offsets
}

struct Measure<'m, 't, 'a> {
    tracer: &'m Tracer<'t, 'a>,
    offsets: Vec<Offset>,
    /// What each value gets from those that it merges. It is kept up to date input by input, since a
    /// phi may have thousands.
    merged: Vec<Offset>,
}

impl Measure<'_, '_, '_> {
    /// Weakens the values that `input` is merged into.
    fn pass_on(&mut self, input: ValueId) {
        for &value in self.tracer.flow.ssa.merged_into(input) {
            self.merged[value.index()] = self.merged[value.index()].join(self.input(value, input));
        }
    }

    fn of(&self, value: ValueId) -> Offset {
        let root = self.tracer.origins[value.index()].root();
        let own = match self.tracer.flow.ssa[value].definition {
            _ if self.tracer.bits(value) == 0 => return Offset::ANY_NUMBER,
            _ if root == Some(Root::Value(value)) => return Offset::NONE,
            Definition::Entry => Offset::ANY_NUMBER,
            Definition::Phi { .. } => Offset::NONE,
            Definition::Instruction { inst, .. } if self.tracer.frame.array_at(inst).is_some() => {
                Offset::NONE
            }
            Definition::Instruction { inst, .. } => self.result(value, inst),
        };
        own.join(self.merged[value.index()])
    }

    /// What `input` adds to `value`: its offset if its root carries over, and else all of it.
    fn input(&self, value: ValueId, input: ValueId) -> Offset {
        let offset = self.offsets[input.index()];
        match self.tracer.origins[input.index()].pointer() {
            Some(pointer) if !self.carries(value, pointer.root) => Offset {
                zeros: 0,
                wide: true,
                addresses: offset.addresses | self.addresses(pointer),
            },
            _ => offset,
        }
    }

    /// Whether two pointers are in one object, so that their difference holds no address.
    fn same_root(&self, inst: InstId, operands: [&Operand<'_>; 2]) -> bool {
        let [a, b] = operands.map(|operand| {
            self.tracer
                .operand(inst, operand)
                .pointer()
                .map(|pointer| (pointer.root, pointer.space))
        });
        a.is_some() && a == b
    }

    /// The objects whose address a pointer brings along when it is used as a number.
    fn addresses(&self, pointer: Pointer) -> u64 {
        let Tracer { body, flow, .. } = self.tracer;
        // What the kernel itself fetched and then subtracted may be any address.
        let is_distance = |value| {
            let inst = flow
                .ssa
                .defining(value)
                .filter(|&inst| body[inst].opcode == "sub")?;
            self.tracer
                .operand(inst, body[inst].operands.last()?)
                .root()?
                .value()
        };
        match pointer.root {
            root if pointer.sure => mark(root),
            Root::Value(value) if is_distance(value).is_some() => u64::MAX,
            _ => 0,
        }
    }

    fn carries(&self, value: ValueId, root: Root) -> bool {
        let own = self.tracer.origins[value.index()].root();
        own == Some(root) || matches!(own, Some(Root::Merge { value: merge, .. }) if merge == value)
    }

    fn operand(&self, value: ValueId, inst: InstId, operand: &Operand<'_>) -> Offset {
        match *operand {
            Operand::Int(constant) => Offset::constant(constant),
            Operand::Symbol(_, offset) => match self.tracer.operand(inst, operand).root() {
                Some(root) if self.carries(value, root) => Offset::constant(offset),
                root => Offset {
                    addresses: root.map_or(u64::MAX, mark),
                    ..Offset::ANY_NUMBER
                },
            },
            _ => self
                .tracer
                .flow
                .ssa
                .operand(inst, operand)
                .map_or(Offset::ANY_NUMBER, |input| self.input(value, input)),
        }
    }

    fn result(&self, value: ValueId, inst: InstId) -> Offset {
        let instruction = &self.tracer.body[inst];
        let of = |operand| self.operand(value, inst, operand);
        let with_zeros = |offset: Offset, zeros: u32| Offset {
            zeros: zeros.min(MAX_ZEROS),
            ..offset
        };
        let product = |a, b| with_zeros(of(a).join(of(b)), of(a).zeros + of(b).zeros);
        let rooted = self.tracer.origins[value.index()].root().is_some();
        let exact = instruction.types().all(|ty| ty.is_integer())
            && !instruction.has("hi")
            && !instruction.has("sat");
        let offset = match (instruction.opcode, &instruction.operands[..]) {
            ("ld" | "ldu" | "atom", _) => {
                return if rooted {
                    Offset::NONE
                } else {
                    Offset::ANY_NUMBER
                };
            }
            (_, [Operand::Vector(_), ..]) => Offset::ANY_NUMBER,
            ("sub", [_, a, b]) if exact && self.same_root(inst, [a, b]) => {
                let offsets = [a, b].map(|pointer| self.tracer.flow.ssa.operand(inst, pointer));
                offsets
                    .into_iter()
                    .flatten()
                    .map(|input| self.offsets[input.index()])
                    .fold(Offset::ANY_NUMBER, Offset::join)
            }
            ("mov" | "cvta" | "cvt" | "neg", [_, from]) if exact => of(from),
            ("add" | "sub" | "or" | "xor" | "min" | "max", [_, a, b]) | ("selp", [_, a, b, _])
                if exact =>
            {
                of(a).join(of(b))
            }
            ("and", [_, a, b]) => {
                let small = [a, b]
                    .iter()
                    .any(|mask| mask.int().is_some_and(|mask| (0..1 << 16).contains(&mask)));
                with_zeros(
                    if small {
                        Offset::NONE
                    } else {
                        of(a).join(of(b))
                    },
                    of(a).zeros.max(of(b).zeros),
                )
            }
            ("mul", [_, a, b]) if exact => product(a, b),
            ("mad", [_, a, b, c]) if exact => product(a, b).join(of(c)),
            ("shl", [_, a, by]) => with_zeros(
                of(a),
                of(a).zeros
                    + by.int()
                        .and_then(|by| u8::try_from(by).ok())
                        .map_or(0, u32::from),
            ),
            (_, operands) => operands
                .iter()
                .skip(1)
                .map(of)
                .fold(Offset::ANY_NUMBER, Offset::join),
        };
        // Halves that are put together, and doubles, can carry a distance too.
        let by = instruction.operands.last().and_then(Operand::int);
        let by_half = by.is_some_and(|by| by >= 32);
        let wide = match instruction.opcode {
            "shl" if by_half => true,
            "cvt" if instruction.has("f64") => true,
            // These are how an `int` is taken from a 64-bit register.
            "shr" if by_half => false,
            "cvt" if instruction.ty().is_some_and(|from| from.bits < 64) => false,
            _ => offset.wide,
        };
        Offset {
            wide: wide && self.tracer.bits(value) == 64,
            ..offset
        }
    }
}
