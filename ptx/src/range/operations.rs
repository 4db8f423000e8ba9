//! What each integer instruction gives.

use super::eliminate::is_mixed;
use super::facts::{Needs, Value};
use super::interval::Interval;
use super::poly::Poly;
use super::program::LaunchValue;
use super::ring::{Kind, Ring, integer_type, is_signed};
use super::symbolic::{Scope, Special, Symbolic, Unique};
use crate::analysis::Analysis;
use crate::flow::{BlockId, Cfg, ValueId};
use crate::ir::{InstId, Operand, StateSpace, SymbolKind, Type};

/// How many instructions after a shuffle may show that the whole warp is there.
const MAX_LOOKAHEAD: usize = 256;

/// A value that is `dividend * factor / 2^shift`, rounded down: half of a division by a constant.
#[derive(Clone, Debug)]
pub struct Reciprocal {
    dividend: Value,
    factor: i128,
    shift: u32,
}

impl Symbolic<'_> {
    /// Result `index` of an instruction, which is the value `id`.
    pub(super) fn result(&mut self, id: ValueId, inst: InstId, index: usize) -> Option<Value> {
        let Analysis { body, flow, .. } = self.analysis;
        let (instruction, block) = (&body[inst], flow.cfg.block_of(inst));
        let (ty, bits) = (integer_type(instruction)?, self.bits(id));
        if matches!(self.scope, Scope::Loop(_)) && self.is_fixed(inst) {
            return self.repeated(inst, id);
        } else if let Some(ring) = Ring::decode(body, instruction) {
            let value = self.ring(inst, ring, bits)?;
            return Some(self.narrowed(value, bits));
        }
        let destination = instruction.operands.first()?;
        let whole = destination
            .elements()
            .iter()
            .all(|element| element.register().is_some());
        match instruction.opcode {
            _ if !whole => None,
            "shfl" if index == 0 => self.broadcast(inst, block),
            "ld" | "ldu" => {
                let loaded = self.param(inst, index, ty).unwrap_or_else(|| {
                    let narrow = ty.bits < bits || ty.bits < 32;
                    let signed = is_signed(ty) || !narrow;
                    self.atoms().data(if signed {
                        Interval::signed(ty.bits)
                    } else {
                        Interval::unsigned(ty.bits)
                    })
                });
                Some(self.extend(loaded.into(), ty, bits, block))
            }
            "mov" if index == 0 && destination.elements().len() > 1 => {
                self.operand(inst, 1, ty.bits)
            }
            _ if destination.register().is_none() => None,
            "cvt" => {
                let source = self.exact_operand(inst, 1, ty)?;
                Some(self.extend(source, instruction.types().next()?, bits, block))
            }
            "popc" | "clz" => Some(self.atoms().data(Interval::new(0, ty.bits)).into()),
            _ if ty.bits != bits => None,
            "cvta" if matches!(self.scope, Scope::Launch(_)) && bits == 64 => {
                let window = self.unique(Unique::Window(instruction.space())).into();
                let source = self.operand(inst, 1, bits)?;
                Some(if instruction.has("to") {
                    source.minus(&window)
                } else {
                    source.plus(&window)
                })
            }
            "selp" => self.select(id),
            "min" | "max" if instruction.operands.len() == 3 => {
                let (a, b) = (
                    self.exact_operand(inst, 1, ty)?,
                    self.exact_operand(inst, 2, ty)?,
                );
                let sign = if instruction.opcode == "min" { 1 } else { -1 };
                let least = self.minimum(&(&a.poly * sign), &(&b.poly * sign), block);
                Some(a.join(&b, &least.poly * sign).needing(&least.needs))
            }
            "abs" => {
                let a = self.exact_operand(inst, 1, ty)?;
                Some(a.with(self.atoms().max(&a.poly, &-&a.poly)))
            }
            "div" | "rem" => self.divide(inst, ty, block),
            "mul" | "mad" if instruction.has("hi") => self.high_half(inst, ty, block),
            "shl" | "shr" | "bfe" | "and" | "or" | "xor" => self.bitwise(id, inst, ty, block),
            _ => None,
        }
    }

    /// Whether an instruction reads no register, and gives one thread the same number each time.
    pub(super) fn is_fixed(&self, inst: InstId) -> bool {
        let instruction = &self.analysis.body[inst];
        let [Operand::Register(_), source] = &instruction.operands[..] else {
            return false;
        };
        match (instruction.opcode, source) {
            _ if instruction.guard.is_some() => false,
            ("mov", Operand::Special(name)) => Special::parse(name).is_some(),
            ("mov", Operand::Symbol(symbol, _)) => {
                matches!(symbol.kind, SymbolKind::Module(_)) || self.is_shared(symbol.kind)
            }
            ("ld", _) => self.kernel_param(inst).is_some(),
            _ => false,
        }
    }

    /// The parameter of the kernel that a load names, and the offset in it.
    fn kernel_param(&self, inst: InstId) -> Option<(usize, i64)> {
        let instruction = &self.analysis.body[inst];
        let Operand::Address(base, offset) = instruction.operands.get(1)? else {
            return None;
        };
        let Operand::Symbol(symbol, inner) = **base else {
            return None;
        };
        let SymbolKind::Param(index) = symbol.kind else {
            return None;
        };
        let is_param = self.analysis.function.is_kernel && instruction.space() == StateSpace::Param;
        is_param.then_some((index, offset.checked_add(inner)?))
    }

    /// Element `lane` of a load, if it comes from the launch's parameters.
    fn param(&mut self, inst: InstId, lane: usize, ty: Type) -> Option<Poly> {
        let Scope::Launch(params) = self.scope else {
            return None;
        };
        let (index, offset) = self.kernel_param(inst)?;
        let (param, bytes) = (params.get(index)?, ty.bytes());
        let start = u32::try_from(offset)
            .ok()?
            .checked_add(u32::try_from(lane).ok()? * bytes)?;
        let offset = param
            .offset
            .checked_add(start)
            .filter(|_| start.saturating_add(bytes) <= param.size)?;
        let signed = bytes >= 4 || is_signed(ty);
        Some(self.launch_value(LaunchValue::Param {
            offset,
            bytes: bytes.try_into().ok()?,
            signed,
        }))
    }

    /// `value` without its terms beyond `bits`, if it then always fits. Compilers leave the bits that
    /// will be cut off out of a remainder's mask.
    pub(super) fn narrowed(&mut self, value: Value, bits: u32) -> Value {
        let (low, high) = (value.poly).partition(|_, factor| factor.trailing_zeros() < bits);
        let is_better = !value.poly.is_lost()
            && !high.is_zero()
            && (self.fits_anywhere(&low, bits)).is_some_and(|needs| needs.conditions().is_empty());
        if is_better { value.with(low) } else { value }
    }

    /// A result of type `ty` in a register of `bits`, which may be wider.
    fn extend(&mut self, value: Value, ty: Type, bits: u32, block: BlockId) -> Value {
        if bits > ty.bits {
            self.read(&value, ty.bits, is_signed(ty), block)
        } else {
            value
        }
    }

    fn ring(&mut self, inst: InstId, ring: Ring, bits: u32) -> Option<Value> {
        let (mut needs, mut operands) = (Needs::default(), Vec::new());
        for index in 1..self.analysis.body[inst].operands.len() {
            let operand = match ring.extends(index) {
                Some(ty) => self.exact_operand(inst, index, ty)?,
                None => self.operand(inst, index, bits)?,
            };
            needs.add(&operand.needs);
            operands.push(operand.poly);
        }
        if let (Kind::Multiply | Kind::MultiplyAdd, [a, b, ..]) = (ring.kind, &operands[..]) {
            for (stride, index) in [(a, b), (b, a)] {
                if is_mixed(stride)
                    && self.atoms().is_known(stride)
                    && !self.atoms().is_known(index)
                {
                    self.solver.strides.insert(stride.primitive());
                }
            }
        }
        let result = Value {
            poly: ring.apply(&operands),
            needs,
        };
        if let (Kind::Multiply, Some(ty), Some(factor)) = (
            ring.kind,
            ring.extends(1),
            operands.get(1).and_then(Poly::as_constant),
        ) && factor >> (ty.bits - 4) > 0
        {
            let dividend = result.with(operands[0].clone());
            self.reciprocals.insert(
                (result.poly.clone(), bits),
                Reciprocal {
                    dividend,
                    factor: factor.into(),
                    shift: 0,
                },
            );
        }
        match &operands[..] {
            [a, b, addend @ ..] if !self.atoms().is_linear(&result.poly) => {
                let product = self
                    .product(a, b)
                    .filter(|_| matches!(ring.kind, Kind::Multiply | Kind::MultiplyAdd))?;
                Some(
                    result.join(
                        &product,
                        addend
                            .iter()
                            .fold(product.poly.clone(), |sum, addend| sum + addend),
                    ),
                )
            }
            _ => Some(result),
        }
    }

    /// A value of the warp's first lane, which is how code tells the compiler that a warp shares it.
    fn broadcast(&mut self, inst: InstId, block: BlockId) -> Option<Value> {
        let Analysis { body, flow, .. } = self.analysis;
        // Before the first branch of a kernel, that lane is sure to take part.
        let is_first =
            self.analysis.function.is_kernel && flow.cfg[block].predecessors[..] == [Cfg::ENTRY];
        // So it is before a product, which needs all lanes.
        let mut later = (inst.index()..flow.cfg[block].range.end).take(MAX_LOOKAHEAD);
        let is_whole = is_first
            || later.any(|index| {
                let instruction = &body.instructions[index];
                instruction.opcode == "wgmma" && instruction.guard.is_none()
            });
        (is_whole && body[inst].has("idx") && body[inst].guard.is_none()).then_some(())?;
        for (index, expected) in [(2, 0), (3, 31), (4, -1)] {
            self.operand(inst, index, 32)
                .filter(|operand| *operand == expected.into())?;
        }
        let source = self.operand(inst, 1, 32)?;
        let most = self.natural_bound(&source.poly)?;
        Some(source.join(&most, self.atoms().up_to(&most.poly)))
    }

    /// The lesser of two numbers. Compilers often ask for it where a guard has already decided.
    fn minimum(&mut self, a: &Poly, b: &Poly, block: BlockId) -> Value {
        let context = self.context(block);
        let decided = [(a, b), (b, a)].into_iter().find_map(|(less, more)| {
            let fact = context
                .facts
                .iter()
                .find(|fact| self.solver.atoms.is_natural(&(more - less - &fact.poly)))?;
            Some(fact.with(less.clone()))
        });
        decided.unwrap_or_else(|| self.atoms().min(a, b).into())
    }

    /// The product of two varying numbers, of which only a bound is kept.
    fn product(&mut self, a: &Poly, b: &Poly) -> Option<Value> {
        let (a, b) = (self.natural_bound(a)?, self.natural_bound(b)?);
        let product = self.atoms().data_below(&[&a.poly * &b.poly]);
        Some(a.join(&b, product))
    }

    /// A known bound on `poly`, with the need that `poly` is never negative.
    pub(super) fn natural_bound(&mut self, poly: &Poly) -> Option<Value> {
        let needs = self.solver.prove(poly, &[])?;
        Some(self.solver.upper(poly, &[])?.needing(&needs))
    }

    fn divide(&mut self, inst: InstId, ty: Type, block: BlockId) -> Option<Value> {
        let divisor = self.exact_operand(inst, 2, ty)?;
        let dividend = self.exact_operand(inst, 1, ty)?;
        let positive = self.prove(&(&divisor.poly - 1), block)?;
        let natural = self.prove(&dividend.poly, block)?;
        let is_quotient = self.analysis.body[inst].opcode == "div";
        let poly = if self.atoms().is_known(&divisor.poly) {
            let quotient = self.atoms().div(&dividend.poly, &divisor.poly);
            if is_quotient {
                quotient
            } else {
                &dividend.poly - quotient * &divisor.poly
            }
        } else {
            let highs = [dividend.poly.clone(), &divisor.poly - 1];
            self.atoms()
                .data_below(&highs[..if is_quotient { 1 } else { 2 }])
        };
        let result = dividend.join(&divisor, poly);
        Some(result.needing(&positive).needing(&natural))
    }

    /// `mul.hi` and `mad.hi` by a constant, which compilers use to divide.
    fn high_half(&mut self, inst: InstId, ty: Type, block: BlockId) -> Option<Value> {
        let instruction = &self.analysis.body[inst];
        let factor = i128::from(super::ring::wrap(
            instruction.operands.get(2)?.int()?,
            ty.bits,
        ));
        let dividend = self.exact_operand(inst, 1, ty)?;
        let mut reciprocal = Reciprocal {
            dividend,
            factor: factor.rem_euclid(1 << ty.bits),
            shift: ty.bits,
        };
        let half = self.unknown(ty.bits);
        // Where the factor reads as negative, the code adds the dividend to make up for it.
        let is_short = factor < 0 && is_signed(ty) && !reciprocal.dividend.poly.is_zero();
        let whole = if is_short {
            &half.poly + &reciprocal.dividend.poly
        } else {
            half.poly.clone()
        };
        let addend = if instruction.opcode == "mad" {
            self.operand(inst, 3, ty.bits)?
        } else {
            0.into()
        };
        reciprocal.dividend.needs.add(&addend.needs);
        let result = match self.quotient(&reciprocal, 0, block).filter(|_| !is_short) {
            Some(quotient) => quotient,
            None => {
                self.reciprocals.insert((whole, ty.bits), reciprocal);
                half
            }
        };
        Some(result.plus(&addend))
    }

    /// A reciprocal, shifted right by `shift` more bits, as the division that it stands for.
    pub(super) fn quotient(
        &mut self,
        reciprocal: &Reciprocal,
        shift: u32,
        block: BlockId,
    ) -> Option<Value> {
        let Reciprocal {
            dividend, factor, ..
        } = reciprocal;
        let scale = 1i128
            .checked_shl(reciprocal.shift + shift)
            .filter(|&scale| scale > 0 && *factor > 0)?;
        let divisor = (scale - 1) / factor + 1;
        // The error of the factor, times the dividend, must stay below one step of the quotient.
        let most = i64::try_from((scale - 1) / (factor * divisor - scale).max(1))
            .unwrap_or(i64::MAX)
            .min(1 << 62);
        if most < 1 << 28 {
            return None;
        }
        let needs = self
            .prove(&dividend.poly, block)?
            .and(&self.prove(&(-&dividend.poly + most), block)?);
        let quotient = self
            .atoms()
            .div(&dividend.poly, &i64::try_from(divisor).ok()?.into());
        Some(dividend.with(quotient).needing(&needs))
    }

    /// What makes the top bit of a reciprocal of `bits` clear.
    pub(super) fn has_no_sign(
        &mut self,
        reciprocal: &Reciprocal,
        bits: u32,
        block: BlockId,
    ) -> Option<Needs> {
        let dividend = &reciprocal.dividend;
        let most = (u128::MAX >> (129 - bits - reciprocal.shift))
            / reciprocal.factor.unsigned_abs().max(1);
        let most = i64::try_from(most.min(1 << 62)).ok()?;
        let small = self.prove(&(-&dividend.poly + most), block)?;
        Some(
            self.prove(&dividend.poly, block)?
                .and(&small)
                .and(&dividend.needs),
        )
    }
}
