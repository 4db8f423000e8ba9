//! Shifts and masks, as the divisions and sums that they stand for.

use super::facts::{Needs, Value};
use super::interval::Interval;
use super::poly::Poly;
use super::program::Function;
use super::ring::is_signed;
use super::solver::Solver;
use super::symbolic::Symbolic;
use crate::flow::{BlockId, ValueId};
use crate::ir::{InstId, Type};

/// The number whose lowest `bits` are set.
fn ones(bits: u32) -> u64 {
    u64::MAX.checked_shr(64 - bits).unwrap_or(0)
}

fn power(exponent: u32) -> Poly {
    if exponent < 63 {
        (1 << exponent).into()
    } else {
        Poly::LOST
    }
}

impl Symbolic<'_> {
    pub(super) fn bitwise(
        &mut self,
        id: ValueId,
        inst: InstId,
        ty: Type,
        block: BlockId,
    ) -> Option<Value> {
        let opcode = self.analysis.body[inst].opcode;
        if matches!(opcode, "and" | "or" | "xor") {
            return self.logic(id, inst, ty.bits, block);
        }
        let (value, amount) = (self.operand(inst, 1, ty.bits)?, self.operand(inst, 2, 32)?);
        let count = |value: &Value| {
            u32::try_from(value.poly.as_constant()?)
                .ok()
                .filter(|&count| count < ty.bits)
        };
        let result = match (opcode, count(&amount)) {
            // The sign of an index that is shifted left, as a signed division by a power of two takes it.
            ("bfe", Some(bit)) if is_signed(ty) => {
                let length = self.operand(inst, 3, 32)?;
                (count(&length)? == 1).then_some(())?;
                let natural = self.prove(&value.poly, block)?;
                let below = self.prove(&(power(bit) - 1 - &value.poly), block)?;
                (value.join(&length, Poly::ZERO).needing(&natural)).needing(&below)
            }
            ("bfe", low) => {
                let length = self.operand(inst, 3, 32)?;
                let high = Some(low? + count(&length)?).filter(|&high| high <= ty.bits)?;
                self.field(&value, low?, high, ty.bits)
                    .needing(&length.needs)
            }
            ("shr", Some(shift)) => self.shift_right(&value, shift, ty, block)?,
            ("shr", None) => {
                let value = self.read(&value, ty.bits, is_signed(ty), block);
                let amount = self.read(&amount, 32, false, block);
                if self.atoms().is_known(&amount.poly) {
                    let scale = self.two_to_the(&amount)?;
                    value.join(&scale, self.atoms().div(&value.poly, &scale.poly))
                } else {
                    let most = self.natural_bound(&value.poly)?;
                    value.join(&most, self.atoms().up_to(&most.poly))
                }
            }
            _ => {
                let amount = self.read(&amount, 32, false, block);
                let scale = self.two_to_the(&amount)?;
                value.join(&scale, &value.poly * &scale.poly)
            }
        };
        Some(result.needing(&amount.needs))
    }

    /// Two to a power that is not negative. If that varies, only the range is kept.
    fn two_to_the(&mut self, exponent: &Value) -> Option<Value> {
        let most = self
            .solver
            .upper(&exponent.poly, &[])?
            .needing(&exponent.needs);
        let in_range = self.solver.prove(&(-&most.poly + 62), &[])?;
        let atoms = self.atoms();
        let mut power = atoms.apply(Function::Power, [most.poly.clone(), Poly::ZERO, Poly::ZERO]);
        if !atoms.is_known(&exponent.poly) {
            power = atoms.data_below(&[power - 1]) + 1;
        }
        Some(most.with(power).needing(&in_range))
    }

    fn logic(&mut self, id: ValueId, inst: InstId, bits: u32, block: BlockId) -> Option<Value> {
        let opcode = self.analysis.body[inst].opcode;
        let (mut a, mut b) = (self.operand(inst, 1, bits)?, self.operand(inst, 2, bits)?);
        let masks = [
            self.mask(inst, 1, &mut a, bits),
            self.mask(inst, 2, &mut b, bits),
        ];
        let mask = if opcode == "and" {
            masks[0] & masks[1]
        } else {
            masks[0] | masks[1]
        };
        let result = match (opcode, b.poly.as_constant()) {
            ("and", Some(_)) => self.masked(&a, masks[1], masks[0], bits),
            ("and", None) if mask & 1 == 1 => self.below([&b, &a], bits, block),
            ("and", None) => None,
            _ if masks[0] & masks[1] == 0 => Some(a.plus(&b)),
            ("xor", Some(-1)) => Some((-&a.poly - 1).into()),
            _ => self.mixed(&a, &b, mask, bits, block),
        };
        let needs = a.needs.and(&b.needs);
        let result = result
            .unwrap_or_else(|| self.within(mask, bits))
            .needing(&needs);
        self.masks.insert(id, (mask, needs));
        Some(result)
    }

    /// The bits that may be set in operand `index`, which is `value`.
    fn mask(&mut self, inst: InstId, index: usize, value: &mut Value, bits: u32) -> u64 {
        if let Some(constant) = value.poly.as_constant() {
            return constant.cast_unsigned() & ones(bits);
        }
        let zeros = Poly::content([&value.poly]).leading().trailing_zeros();
        let range = self.atoms().range(&value.poly);
        let width = if range.low >= 0 {
            bits.min(128 - range.high.leading_zeros())
        } else {
            bits
        };
        let id = self
            .analysis
            .flow
            .ssa
            .operand(inst, &self.analysis.body[inst].operands[index]);
        ones(width)
            & !ones(zeros)
            & id.map_or(u64::MAX, |id| self.recorded_mask(id, 4, &mut value.needs))
    }

    /// The bits that logic and shifts by constants leave possible in a value that was evaluated.
    fn recorded_mask(&self, id: ValueId, depth: u32, needs: &mut Needs) -> u64 {
        if let Some((mask, own)) = self.masks.get(&id) {
            needs.add(own);
            return *mask;
        }
        let (ssa, body) = (&self.analysis.flow.ssa, self.analysis.body);
        let mut shifted = || {
            let inst = ssa.defining(id).filter(|_| depth > 0)?;
            let [_, source, count] = &body[inst].operands[..] else {
                return None;
            };
            let (count, source) = (
                u32::try_from(count.int()?).ok()?,
                ssa.operand(inst, source)?,
            );
            let mask = self.recorded_mask(source, depth - 1, needs) & ones(self.bits(source));
            let has_sign = is_signed(body[inst].ty()?) && mask >> (self.bits(source) - 1) != 0;
            match body[inst].opcode {
                "shl" => mask.checked_shl(count),
                "shr" if !has_sign => mask.checked_shr(count),
                _ => None,
            }
        };
        let outside = self.is_outside(self.analysis.flow.block_of_value(id));
        shifted().filter(|_| !outside).unwrap_or(u64::MAX)
    }

    /// A new value that has no bits outside `mask`.
    fn within(&mut self, mask: u64, bits: u32) -> Value {
        let zeros = mask.trailing_zeros().min(bits - 1);
        let range = if mask >> (bits - 1) == 0 {
            Interval::new(0, mask >> zeros)
        } else {
            Interval::signed(bits - zeros)
        };
        (self.atoms().data(range) * power(zeros)).into()
    }

    fn shift_right(
        &mut self,
        value: &Value,
        shift: u32,
        ty: Type,
        block: BlockId,
    ) -> Option<Value> {
        let is_sign = shift == ty.bits - 1;
        if let Some(reciprocal) = self
            .reciprocals
            .get(&(value.poly.clone(), ty.bits))
            // Lost polynomials are all equal, whatever they stood for.
            .filter(|_| !value.poly.is_lost())
            .cloned()
        {
            // Without a sign, it does not matter how the shift treats one.
            let natural = self.has_no_sign(
                &reciprocal,
                ty.bits + u32::from(!is_signed(ty) && !is_sign),
                block,
            );
            let result = if is_sign {
                Some(0.into())
            } else {
                self.quotient(&reciprocal, shift, block)
            };
            if let (Some(natural), Some(result)) = (natural, result) {
                return Some(result.needing(&natural).needing(&value.needs));
            }
        }
        if is_sign {
            let signed = self.read(value, ty.bits, true, block);
            if let Some(natural) = self.prove(&signed.poly, block) {
                return Some(signed.with(Poly::ZERO).needing(&natural));
            }
        }
        let exact = self.read(value, ty.bits, is_signed(ty), block);
        Some(exact.with(self.atoms().div(&exact.poly, &power(shift))))
    }

    /// The number that bits `low..high` of `value` make.
    fn field(&mut self, value: &Value, low: u32, high: u32, bits: u32) -> Value {
        if high == bits || self.fits_anywhere(&value.poly, bits).is_none() {
            return self.atoms().data(Interval::unsigned(high - low)).into();
        }
        let [above_low, above_high] =
            [low, high].map(|bit| self.atoms().div(&value.poly, &power(bit)));
        value.with(above_low - above_high * power(high - low))
    }

    /// `value & mask`, if the mask keeps one run of the bits that are `possible` in the value.
    fn masked(&mut self, value: &Value, mask: u64, possible: u64, bits: u32) -> Option<Value> {
        let kept = mask & possible;
        if kept == 0 || kept == possible {
            return Some(if kept == 0 { 0.into() } else { value.clone() });
        }
        let (low, high) = (kept.trailing_zeros(), 64 - kept.leading_zeros());
        if ones(high) & !ones(low) & possible != kept {
            return None;
        }
        let field = if high == bits {
            self.fits_anywhere(&value.poly, bits)?;
            self.atoms().div(&value.poly, &power(low)).into()
        } else {
            self.field(value, low, high, bits)
        };
        Some(field.with(&field.poly * power(low)))
    }

    /// The bits that two values share, which make no more than either does if it is not negative.
    fn below(&mut self, operands: [&Value; 2], bits: u32, block: BlockId) -> Option<Value> {
        let (mut needs, mut highs) = (Needs::default(), Vec::new());
        // A known mask, such as a table's size less one, is all that a program relies on.
        let known = operands
            .into_iter()
            .find(|operand| self.solver.atoms.is_known(&operand.poly));
        for operand in operands
            .into_iter()
            .filter(|&operand| known.is_none_or(|known| known == operand))
        {
            let operand = self.read(operand, bits, true, block);
            let prove = if known.is_some() {
                Solver::prove
            } else {
                Solver::prove_always
            };
            if let Some(natural) = prove(&mut self.solver, &operand.poly, &[]) {
                needs = needs.and(&natural).and(&operand.needs);
                highs.push(operand.poly);
            }
        }
        let first = highs.first()?;
        let poly = if known.is_some() {
            self.atoms().up_to(first)
        } else {
            self.atoms().data_below(&highs)
        };
        Some(Value { poly, needs })
    }

    /// `a | b` or `a ^ b`, which has no bit above the highest of either.
    fn mixed(
        &mut self,
        a: &Value,
        b: &Value,
        mask: u64,
        bits: u32,
        block: BlockId,
    ) -> Option<Value> {
        let (a, b) = (
            self.read(a, bits, true, block),
            self.read(b, bits, true, block),
        );
        let (most_a, most_b) = (self.natural_bound(&a.poly)?, self.natural_bound(&b.poly)?);
        let most = self.atoms().max(&most_a.poly, &most_b.poly);
        let filled = self
            .atoms()
            .apply(Function::Fill, [most, Poly::ZERO, Poly::ZERO]);
        let step = power(mask.trailing_zeros());
        let filled = self
            .atoms()
            .min(&filled, &i64::try_from(mask).unwrap_or(i64::MAX).into());
        let steps = self.atoms().div(&filled, &step);
        let result = self.atoms().up_to(&steps) * step;
        Some(
            most_a
                .join(&most_b, result)
                .needing(&a.needs)
                .needing(&b.needs),
        )
    }
}
