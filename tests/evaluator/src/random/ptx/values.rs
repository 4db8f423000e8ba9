//! Prints what computes numbers, conditions and pointers.

use super::{Address, Printer, address_type, setp};
use crate::random::kernel::*;
use gpusafe_ptx::ir::StateSpace::{self, Generic, Shared};

impl Printer {
    pub(super) fn widen(&mut self, value: &str, signed: bool) -> String {
        self.compute(
            "%rd",
            if signed { "cvt.s64.s32" } else { "cvt.u64.u32" },
            value,
        )
    }

    pub(super) fn number(&mut self, number: &Number) -> String {
        match number {
            Number::Constant(value) => value.to_string(),
            Number::Argument(index) => format!("%n{index}"),
            Number::Variable(index) => format!("%v{index}"),
            Number::Special(name, _) => self.compute("%r", "mov.u32", name),
            Number::Counter(depth) if self.loops[*depth as usize].1 => {
                self.compute("%r", "cvt.u32.u64", &format!("%w{depth}"))
            }
            Number::Counter(depth) => format!("%i{depth}"),
            Number::Binary(operator, operands) => {
                let (mnemonic, operands) = match (*operator, &**operands) {
                    (ADD, [Number::Binary(MUL, factors), addend]) => {
                        ("mad.lo.s32", vec![&factors[0], &factors[1], addend])
                    }
                    (_, [a, b]) => (operator.0, vec![a, b]),
                };
                let sources: Vec<_> = operands
                    .into_iter()
                    .map(|operand| self.number(operand))
                    .collect();
                self.compute("%r", mnemonic, &sources.join(", "))
            }
            Number::Select(parts) => {
                let sources = [
                    self.number(&parts.1),
                    self.number(&parts.2),
                    self.condition(&parts.0),
                ];
                self.compute("%r", "selp.b32", &sources.join(", "))
            }
        }
    }

    pub(super) fn condition(&mut self, condition: &Condition) -> String {
        let (mnemonic, sources) = match condition {
            Condition::Compare(test, a, b) => (setp(*test, 32), [self.number(a), self.number(b)]),
            Condition::Join(both, parts) => {
                let mnemonic = if *both { "and.pred" } else { "or.pred" };
                (
                    mnemonic.to_owned(),
                    parts.each_ref().map(|part| self.condition(part)),
                )
            }
        };
        self.compute("%p", &mnemonic, &sources.join(", "))
    }

    /// A register with the whole pointer, as an address of its own space or a generic one.
    pub(super) fn pointer_in(&mut self, pointer: &Pointer, wanted: StateSpace) -> String {
        let address = self.pointer(pointer);
        self.flatten(address, wanted)
    }

    fn flatten(
        &mut self,
        Address {
            mut register,
            offset,
            space,
        }: Address,
        wanted: StateSpace,
    ) -> String {
        let (bits, stem) = address_type(space);
        if offset != 0 {
            register = self.compute(
                stem,
                &format!("add.s{bits}"),
                &format!("{register}, {offset}"),
            );
        }
        if space == wanted {
            return register;
        }
        if space == Shared {
            register = self.widen(&register, false);
        }
        self.compute("%rd", &format!("cvta{}.u64", space.modifier()), &register)
    }

    pub(super) fn pointer(&mut self, pointer: &Pointer) -> Address {
        let (register, space) = match pointer {
            Pointer::Array(array) => (self.array(*array), array.space()),
            Pointer::Variable(index) => (format!("%q{index}"), POINTERS[*index as usize].0),
            Pointer::Bytes(base, bytes) => {
                let base = self.pointer(base);
                return Address {
                    offset: base.offset + bytes,
                    ..base
                };
            }
            Pointer::Element(base, index, stride) => {
                let base = self.pointer(base);
                let (bits, stem) = address_type(base.space);
                let sources = format!("{}, {}", base.register, self.offset(index, *stride, bits));
                return Address {
                    register: self.compute(stem, &format!("add.s{bits}"), &sources),
                    ..base
                };
            }
            Pointer::Select(parts) => {
                let (holds, a, b) = (
                    self.condition(&parts.0),
                    self.pointer(&parts.1),
                    self.pointer(&parts.2),
                );
                let space = if a.space == b.space { a.space } else { Generic };
                let (bits, stem) = address_type(space);
                let sources = [self.flatten(a, space), self.flatten(b, space), holds];
                (
                    self.compute(stem, &format!("selp.b{bits}"), &sources.join(", ")),
                    space,
                )
            }
        };
        Address {
            register,
            offset: 0,
            space,
        }
    }

    pub(super) fn array(&mut self, array: Array) -> String {
        match array {
            Array::Argument(index) => self.parameter(["a", "b", "pair"][index as usize]),
            Array::Shared(index) => self.compute("%r", "mov.u32", &format!("shared{index}")),
            Array::DynamicShared => self.compute("%r", "mov.u32", "dynamic"),
            Array::Local(index) => {
                let offset = 4 * LOCAL_WORDS[..index].iter().sum::<u32>();
                self.compute("%rd", "add.u64", &format!("%SPL, {offset}"))
            }
            Array::Global => self.compute("%rd", "mov.u64", "global_array"),
            Array::Constant => self.compute("%rd", "mov.u64", "constant_array"),
        }
    }

    /// A register of `bits` bits with the index times `stride`.
    fn offset(&mut self, index: &Index, stride: u32, bits: u32) -> String {
        let unscaled = match (index, bits) {
            (Index::Signed(number) | Index::Unsigned(number), 32) => self.number(number),
            (Index::Product(a, b), 32) => {
                self.number(&Number::Binary(MUL, Box::new([a.clone(), b.clone()])))
            }
            (Index::Counter(depth), 32) => self.number(&Number::Counter(*depth)),
            (Index::Signed(number) | Index::Unsigned(number), _) => {
                let (value, signed) = (self.number(number), matches!(index, Index::Signed(_)));
                if stride != 1 {
                    return self.compute(
                        "%rd",
                        if signed {
                            "mul.wide.s32"
                        } else {
                            "mul.wide.u32"
                        },
                        &format!("{value}, {stride}"),
                    );
                }
                self.widen(&value, signed)
            }
            (Index::Product(a, b), _) => {
                let sources = [self.number(a), self.number(b)];
                self.compute("%rd", "mul.wide.s32", &sources.join(", "))
            }
            (Index::Counter(depth), _) if self.loops[*depth as usize].1 => format!("%w{depth}"),
            (Index::Counter(depth), _) => self.widen(&format!("%i{depth}"), true),
        };
        let stem = if bits == 32 { "%r" } else { "%rd" };
        match stride {
            1 => unscaled,
            _ if stride.is_power_of_two() => self.compute(
                stem,
                &format!("shl.b{bits}"),
                &format!("{unscaled}, {}", stride.ilog2()),
            ),
            _ => self.compute(
                stem,
                &format!("mul.lo.s{bits}"),
                &format!("{unscaled}, {stride}"),
            ),
        }
    }
}
