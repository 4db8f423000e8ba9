//! The operations that polynomials alone cannot express. Each makes a new atom only if it must.

use super::atoms::{Atoms, Definition};
use super::interval::Interval;
use super::poly::Poly;
use super::program::Function;

/// How many minima, one inside the other, a division is moved into.
const MAX_MINIMA: u32 = 64;

impl Atoms {
    pub fn min(&mut self, a: &Poly, b: &Poly) -> Poly {
        if self.is_natural(&(b - a)) {
            return a.clone();
        } else if self.is_natural(&(a - b)) {
            return b.clone();
        }
        // One atom serves all minima that differ only by a constant offset and factor.
        let mut pair = [a, b];
        pair.sort_by_cached_key(|&poly| poly - poly.constant_term());
        let offset = pair[1].constant_term();
        let pair = pair.map(|poly| poly - offset);
        let factor = Poly::from(Poly::content(&pair).leading());
        let [a, b] = pair.map(|poly| poly.over(&factor).unwrap_or(Poly::LOST));
        self.apply(Function::Min, [a, b, Poly::ZERO]) * factor + offset
    }

    pub fn max(&mut self, a: &Poly, b: &Poly) -> Poly {
        -self.min(&-a, &-b)
    }

    /// The quotient, rounded down. `divisor` is known, and the caller sees to it that it is positive.
    pub fn div(&mut self, dividend: &Poly, divisor: &Poly) -> Poly {
        self.div_within(dividend, divisor, MAX_MINIMA)
    }

    fn div_within(&mut self, dividend: &Poly, divisor: &Poly, depth: u32) -> Poly {
        if let Some(quotient) = dividend.over(divisor) {
            return quotient;
        }
        let divisible = |monomial, factor| Poly::term(monomial, factor).over(divisor).is_some();
        let (whole, rest) = dividend.partition(divisible);
        let whole = whole.over(divisor).unwrap_or(Poly::LOST);
        let positive = Interval::new(self.range(divisor).low.max(1), self.range(divisor).high);
        for (whole, rest) in [(&Poly::ZERO, dividend), (&whole, &rest)] {
            let range = self.range(rest).over(positive);
            if range.low == range.high {
                return whole + i64::try_from(range.low).map_or(Poly::LOST, Poly::from);
            }
        }
        if let Some(quotient) = self.div_minimum(&rest, divisor, depth) {
            return whole + quotient;
        }
        // A remainder inside the dividend stays in one piece, for the solver to recognise.
        let is_quotient = |atom| {
            !self[atom].known
                && matches!(self[atom].definition, Definition::Apply(Function::Div, _))
        };
        let (inside, whole) = whole.partition(|monomial, _| monomial.atoms().any(is_quotient));
        let rest = rest + inside * divisor;
        let variable = &rest - rest.constant_term();
        let factor = Poly::content([&variable, divisor]).leading();
        let [variable, divisor] =
            [&variable, divisor].map(|poly| poly.over(&factor.into()).unwrap_or(Poly::LOST));
        let rest = variable + rest.constant_term().div_euclid(factor);
        whole + self.apply(Function::Div, [rest, divisor, Poly::ZERO])
    }

    /// The quotient of a known minimum as the minimum of quotients, if one of them then comes out even.
    fn div_minimum(&mut self, dividend: &Poly, divisor: &Poly, depth: u32) -> Option<Poly> {
        let depth = depth.checked_sub(1)?;
        let constant = dividend.constant_term();
        let atom = (dividend - constant)
            .as_atom()
            .filter(|&atom| self[atom].known)?;
        let Definition::Apply(Function::Min, [a, b, _]) = self[atom].definition.clone() else {
            return None;
        };
        let is_even = |poly: &Poly| {
            poly.as_constant().is_none() && (poly - poly.constant_term()).over(divisor).is_some()
        };
        (is_even(&a) || is_even(&b)).then(|| {
            let [a, b] = [a, b].map(|poly| self.div_within(&(poly + constant), divisor, depth));
            self.min(&a, &b)
        })
    }

    /// At least `poly`, with each dividend in place of a quotient times its divisor, if that is not
    /// constant and `allowed`. The divisors must be positive.
    pub fn undivided(&self, poly: &Poly, allowed: impl Fn(&Poly) -> bool) -> Poly {
        poly.atoms().fold(poly.clone(), |poly, atom| {
            let Definition::Apply(Function::Div, [dividend, divisor, _]) = &self[atom].definition
            else {
                return poly;
            };
            let (factor, rest) = poly.around(atom);
            match factor.over(divisor).and_then(|times| times.as_constant()) {
                Some(times) if times > 0 && divisor.as_constant().is_none() && allowed(divisor) => {
                    rest + dividend * times
                }
                _ => poly,
            }
        })
    }

    /// `then` if the known `test` is not negative, and else `otherwise`.
    pub fn when(&mut self, test: &Poly, then: &Poly, otherwise: &Poly) -> Poly {
        if then == otherwise || self.is_natural(test) {
            then.clone()
        } else if self.is_natural(&(-test - 1)) {
            otherwise.clone()
        } else {
            self.apply(Function::When, [test, then, otherwise].map(Poly::clone))
        }
    }

    /// `conditions` without those that plainly hold, or that follow from another but for constants.
    pub fn distinct(&self, conditions: impl IntoIterator<Item = Poly>) -> Vec<Poly> {
        let mut conditions: Vec<_> = conditions
            .into_iter()
            .filter(|condition| !self.is_natural(condition))
            .map(|condition| {
                let (variable, constant) = (
                    &condition - condition.constant_term(),
                    condition.constant_term(),
                );
                let factor = Poly::content([&variable]).leading();
                (
                    variable.over(&factor.into()).unwrap_or(Poly::LOST),
                    constant.div_euclid(factor),
                )
            })
            .collect();
        conditions.sort_unstable();
        conditions.dedup_by(|weaker, stronger| weaker.0 == stronger.0);
        conditions
            .into_iter()
            .map(|(variable, constant)| variable + constant)
            .collect()
    }

    /// A polynomial that is negative just if one of the known `conditions` is.
    pub fn all(&mut self, conditions: impl IntoIterator<Item = Poly>) -> Poly {
        let conditions = self.distinct(conditions).into_iter();
        let both = |a, b| self.apply(Function::Min, [a, b, Poly::ZERO]);
        conditions.reduce(both).unwrap_or(Poly::ZERO)
    }
}
