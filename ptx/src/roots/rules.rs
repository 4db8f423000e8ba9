//! What each instruction does to the pointers that it is given.

use super::Root;
use super::trace::{Origin, Pointer, Tracer, address_form};
use crate::flow::{Definition, ValueId};
use crate::ir::{InstId, Linkage, Operand, StateSpace, Symbol, SymbolKind};

/// The coarsest alignment that masking a pointer is taken for. Wider masks pick bits apart.
const MAX_ALIGNMENT: i64 = 1 << 16;

impl Tracer<'_, '_> {
    pub fn operand(&self, inst: InstId, operand: &Operand<'_>) -> Origin {
        match *operand {
            Operand::Register(register) => self
                .flow
                .ssa
                .read(inst, register)
                .map_or(Origin::Null, |value| self.origins[value.index()]),
            Operand::Symbol(symbol, offset) => self
                .symbol(symbol)
                .map_or(Origin::Number, |pointer| pointer.moved(Some(offset))),
            Operand::Int(0) => Origin::Null,
            _ => Origin::Number,
        }
    }

    fn symbol(&self, symbol: Symbol<'_>) -> Option<Pointer> {
        let variable = self.module.variable(self.function, symbol.kind)?;
        let dynamic = variable.space == StateSpace::Shared && variable.linkage == Linkage::Extern;
        let size = variable.size.filter(|&size| size != 0 || !dynamic);
        let sized = size.is_some_and(|size| {
            size < 1 << 62 && (size < 1 << 31 || variable.space == StateSpace::Global)
        });
        // A device function's parameter moves to its stack when its address is taken.
        let stays = variable.space != StateSpace::Param
            || (self.function.is_kernel && matches!(symbol.kind, SymbolKind::Param(_)));
        let known = (sized && variable.linkage != Linkage::Common) || (dynamic && size.is_none());
        let root = Root::Variable {
            symbol: symbol.kind,
            space: variable.space,
            offset: 0,
            size,
        };
        Origin::start(root, true)
            .pointer()
            .filter(|_| known && stays && !variable.nested)
    }

    /// The origin of what an instruction computes, were it not guarded.
    pub fn result(&self, value: ValueId) -> Origin {
        let Definition::Instruction { inst, index, .. } = self.flow.ssa[value].definition else {
            return self.opaque(value);
        };
        let instruction = &self.body[inst];
        let origin = |operand| self.operand(inst, operand);
        let integer = instruction.types().all(|ty| ty.is_integer());
        if let Some(array) = self.local_array(value, inst) {
            return Origin::Pointer(array);
        }
        match (instruction.opcode, &instruction.operands[..]) {
            ("ld" | "ldu", _) if instruction.ty().is_some_and(|ty| ty.bits < 64) => Origin::Number,
            ("ld", [to, Operand::Address(base, offset), ..])
                if instruction.space() == StateSpace::Param =>
            {
                let whole = self.bits(value) == 64;
                let offset = offset.wrapping_add(8 * index as i64);
                let plain = whole
                    && to
                        .elements()
                        .iter()
                        .all(|element| element.register().is_some());
                plain
                    .then(|| self.parameter(value, inst, base, offset))
                    .flatten()
                    .unwrap_or(self.opaque(value))
            }
            (_, [Operand::Vector(_), ..]) | ("mov", [_, Operand::Vector(_)]) => self.opaque(value),
            ("mov", [_, Operand::Symbol(..) | Operand::Special(_)])
                if origin(&instruction.operands[1]) == Origin::Number =>
            {
                self.opaque(value)
            }
            ("mov", [_, from]) => origin(from),
            ("cvta", [_, from]) => self.converted(value, inst, from),
            ("cvt", [_, from]) => match origin(from) {
                Origin::Pointer(pointer)
                    if integer
                        && instruction.types().all(|ty| ty.bits >= 32)
                        && pointer.space != StateSpace::Generic =>
                {
                    origin(from)
                }
                _ => Origin::Number,
            },
            ("add", [_, a, b]) if integer => {
                self.sum(value, [(origin(a), b.int()), (origin(b), a.int())])
            }
            ("mad", [_, _, _, addend]) if integer && !instruction.has("hi") => {
                self.sum(value, [(origin(addend), None), (Origin::Number, None)])
            }
            ("sub", [_, a, b]) if integer => match (origin(a), origin(b)) {
                (_, Origin::Pointer(subtracted)) if subtracted.sure => Origin::Number,
                (Origin::Pointer(pointer), Origin::Pointer(_))
                    if !pointer.sure || pointer.space == StateSpace::Generic =>
                {
                    self.opaque(value)
                }
                (Origin::Pointer(pointer), _) => pointer.moved(b.int().and_then(i64::checked_neg)),
                _ => Origin::Number,
            },
            ("and" | "or" | "xor", [_, a, b]) => {
                self.masked(value, instruction.opcode, [(origin(a), b), (origin(b), a)])
            }
            ("mul" | "shl" | "shr" | "div" | "rem" | "neg" | "not" | "abs" | "bfe", _) => {
                Origin::Number
            }
            ("min" | "max", [_, a, b]) if origin(a).root().or(origin(b).root()).is_none() => {
                Origin::Number
            }

            _ => self.opaque(value),
        }
    }

    /// The start of an array of the frame, or of an `alloca`.
    fn local_array(&self, value: ValueId, inst: InstId) -> Option<Pointer> {
        let instruction = &self.body[inst];
        if instruction.opcode == "alloca" && instruction.guard.is_none() {
            let own = self.opaque(value).pointer()?;
            return Some(Pointer {
                space: StateSpace::Local,
                sure: true,
                ..own
            });
        }
        let array = self.frame.array_at(inst)?;
        let depot = self.operand(inst, &instruction.operands[1]).pointer()?;
        let Root::Variable { symbol, space, .. } = depot.root else {
            return None;
        };
        let root = Root::Variable {
            symbol,
            space,
            offset: array.offset,
            size: Some(array.size),
        };
        Some(Pointer { root, ..depot })
    }

    /// Eight bytes read from the function's own parameters at a fixed place.
    fn parameter(
        &self,
        value: ValueId,
        inst: InstId,
        base: &Operand<'_>,
        offset: i64,
    ) -> Option<Origin> {
        let (symbol, offset) = match (base, self.operand(inst, base).pointer()) {
            (Operand::Symbol(symbol, _), _) => (symbol.kind, offset),
            (
                _,
                Some(Pointer {
                    root: Root::Variable { symbol, .. },
                    offset: Some(start),
                    ..
                }),
            ) => (symbol, start.checked_add(offset)?),
            _ => return None,
        };
        let SymbolKind::Param(index) = symbol else {
            return None;
        };
        if !self.function.is_kernel {
            return self.flow.ssa.defining(value).map(|_| {
                Origin::start(
                    Root::Argument {
                        value,
                        index,
                        offset,
                    },
                    false,
                )
            });
        }
        let param = self.layout[index];
        let within = u32::try_from(offset)
            .ok()
            .filter(|within| within % 8 == 0 && within.saturating_add(8) <= param.size)?;
        let root = Root::Param {
            offset: param.offset.checked_add(within)?,
            index,
        };
        Some(Origin::start(root, self.function.params[index].is_pointer))
    }

    fn converted(&self, value: ValueId, inst: InstId, from: &Operand<'_>) -> Origin {
        let instruction = &self.body[inst];
        let named = address_form(instruction.space());
        let (source, target) = if instruction.has("to") {
            (StateSpace::Generic, named)
        } else {
            (named, StateSpace::Generic)
        };
        match (self.operand(inst, from), self.opaque(value)) {
            (Origin::Pointer(pointer), _)
                if pointer.space == source && [source, target].contains(&pointer.root.space()) =>
            {
                Origin::Pointer(Pointer {
                    space: target,
                    sure: true,
                    ..pointer
                })
            }
            (_, Origin::Pointer(own)) if target == StateSpace::Generic => {
                Origin::Pointer(Pointer { sure: true, ..own })
            }
            _ => Origin::Number,
        }
    }

    /// The sum of two terms, each given with the other's value if that is constant.
    fn sum(&self, value: ValueId, terms: [(Origin, Option<i64>); 2]) -> Origin {
        match terms.map(|(origin, other)| (origin.pointer(), other)) {
            [(None, _), (None, _)] => Origin::Number,
            [(Some(pointer), by), (None, _)] | [(None, _), (Some(pointer), by)] => {
                pointer.moved(by)
            }
            [(Some(a), _), (Some(b), _)] if a.sure != b.sure => {
                (if a.sure { a } else { b }).moved(None)
            }
            [(Some(a), _), (Some(b), _)]
                if a.space == StateSpace::Generic && b.space == a.space =>
            {
                self.opaque(value)
            }
            _ => Origin::Number,
        }
    }

    /// A bitwise operation. Aligning keeps a root, and so does swizzling in shared memory. Anything
    /// else may pack or unpack a pointer.
    fn masked(&self, value: ValueId, opcode: &str, terms: [(Origin, &Operand<'_>); 2]) -> Origin {
        let (pointer, other) = match terms.map(|(origin, other)| (origin.pointer(), other)) {
            [(Some(pointer), other), (None, _)] | [(None, _), (Some(pointer), other)] => {
                (pointer, other.int())
            }
            [(None, _), (None, _)] => return Origin::Number,
            _ => return self.opaque(value),
        };
        let signed = |mask: i64| {
            if self.bits(value) == 32 {
                (mask << 32) >> 32
            } else {
                mask
            }
        };
        match (opcode, other.map(signed)) {
            ("and", Some(mask)) if (-MAX_ALIGNMENT..0).contains(&mask) => pointer.moved(None),
            ("and", Some(mask)) if (0..=i64::from(u32::MAX)).contains(&mask) => Origin::Number,
            ("or" | "xor", Some(bits)) if (0..MAX_ALIGNMENT).contains(&bits) => pointer.moved(None),
            ("or" | "xor", None) if pointer.space == StateSpace::Shared => pointer.moved(None),
            _ if pointer.space == StateSpace::Generic => self.opaque(value),
            _ => Origin::Number,
        }
    }
}
