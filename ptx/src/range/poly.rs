//! Polynomials with integer coefficients. Their arithmetic is exact: it never wraps.

use std::ops::{Add, Mul, Neg, Sub};

/// An unknown integer. [`super::atoms::Atoms`] says what it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Atom(pub u16);

const MAX_DEGREE: usize = 8;
const MAX_TERMS: usize = 48;

/// A product of atoms: their numbers in falling order, then zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Monomial([u16; MAX_DEGREE]);

impl Monomial {
    pub const ONE: Self = Self([0; MAX_DEGREE]);

    pub fn atoms(self) -> impl Iterator<Item = Atom> {
        self.0.into_iter().take_while(|&n| n != 0).map(Atom)
    }

    fn of(atoms: impl Iterator<Item = Atom>) -> Option<Self> {
        let mut numbers = [0; MAX_DEGREE];
        for (index, atom) in atoms.enumerate() {
            *numbers.get_mut(index)? = atom.0;
        }
        numbers.sort_unstable_by(|a, b| b.cmp(a));
        Some(Self(numbers))
    }

    /// The product without one factor `atom`, if it has one.
    pub fn without(mut self, atom: Atom) -> Option<Self> {
        let index = self.0.iter().position(|&n| n == atom.0)?;
        self.0.copy_within(index + 1.., index);
        self.0[MAX_DEGREE - 1] = 0;
        Some(self)
    }

    fn over(self, divisor: Self) -> Option<Self> {
        divisor.atoms().try_fold(self, Self::without)
    }

    fn common(self, mut other: Self) -> Self {
        let shared = |&atom: &Atom| other.without(atom).map(|rest| other = rest).is_some();
        Self::of(self.atoms().filter(shared)).unwrap_or(Self::ONE)
    }
}

/// A sum of terms in falling order, or the lost value that follows an overflow.
///
/// Like a NaN, the lost value spreads through every operation, so callers test only results.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Poly {
    terms: Vec<(Monomial, i64)>,
    lost: bool,
}

impl Poly {
    pub const ZERO: Self = Self {
        terms: Vec::new(),
        lost: false,
    };
    pub const LOST: Self = Self {
        terms: Vec::new(),
        lost: true,
    };

    pub fn term(monomial: Monomial, coefficient: i64) -> Self {
        Self::sum(vec![(monomial, coefficient)])
    }

    pub fn sum(mut terms: Vec<(Monomial, i64)>) -> Self {
        terms.sort_unstable_by_key(|term| std::cmp::Reverse(term.0));
        let mut lost = false;
        terms.dedup_by(|next, kept| {
            let same = next.0 == kept.0;
            if same {
                let (total, overflowed) = kept.1.overflowing_add(next.1);
                (kept.1, lost) = (total, lost || overflowed);
            }
            same
        });
        terms.retain(|term| term.1 != 0);
        // Without `i64::MIN`, every coefficient can be negated.
        if lost || terms.len() > MAX_TERMS || terms.iter().any(|term| term.1 == i64::MIN) {
            return Self::LOST;
        }
        Self { terms, lost }
    }

    pub fn is_lost(&self) -> bool {
        self.lost
    }

    pub fn is_zero(&self) -> bool {
        !self.lost && self.terms.is_empty()
    }

    pub fn terms(&self) -> &[(Monomial, i64)] {
        &self.terms
    }

    /// Every occurrence of an atom.
    pub fn atoms(&self) -> impl Iterator<Item = Atom> + '_ {
        self.terms.iter().flat_map(|term| term.0.atoms())
    }

    pub fn as_constant(&self) -> Option<i64> {
        (!self.lost && self.atoms().next().is_none()).then(|| self.constant_term())
    }

    pub fn as_atom(&self) -> Option<Atom> {
        self.atoms().next().filter(|&atom| *self == atom.into())
    }

    pub fn constant_term(&self) -> i64 {
        match self.terms.last() {
            Some(&(Monomial::ONE, constant)) => constant,
            _ => 0,
        }
    }

    /// The terms that satisfy `first`, and the others.
    pub fn partition(&self, first: impl Fn(Monomial, i64) -> bool) -> (Self, Self) {
        let (yes, no) = self.terms.iter().partition(|term| first(term.0, term.1));
        let part = |terms| Self {
            terms,
            lost: self.lost,
        };
        (part(yes), part(no))
    }

    /// `(coefficient, rest)` such that the polynomial is `coefficient * atom + rest`.
    pub fn around(&self, atom: Atom) -> (Self, Self) {
        let (with, rest) = self.partition(|monomial, _| monomial.without(atom).is_some());
        (with.over(&atom.into()).unwrap_or(Self::LOST), rest)
    }

    /// The polynomial with `value` in place of one factor `atom` of each term.
    pub fn substitute(&self, atom: Atom, value: &Self) -> Self {
        let (coefficient, rest) = self.around(atom);
        coefficient * value + rest
    }

    /// The greatest term that divides all of `polys`, with a positive coefficient.
    pub fn content<'a>(polys: impl IntoIterator<Item = &'a Self>) -> Self {
        let terms = polys
            .into_iter()
            .flat_map(|poly| poly.terms.iter().copied());
        let common = terms.reduce(|a, b| (a.0.common(b.0), gcd(a.1, b.1)));
        common.map_or(1.into(), |(monomial, factor)| {
            Self::term(monomial, factor.abs())
        })
    }

    /// The polynomial without the constant factor that all its terms share.
    pub fn primitive(&self) -> Self {
        self.over(&Self::content([self]).leading().into())
            .unwrap_or(Self::LOST)
    }

    /// The coefficient of the first term, or zero.
    pub fn leading(&self) -> i64 {
        self.terms.first().map_or(0, |term| term.1)
    }

    /// The quotient, if `divisor` leaves no remainder.
    pub fn over(&self, divisor: &Self) -> Option<Self> {
        let &(lead, factor) = divisor.terms.first().filter(|_| !self.lost)?;
        let divide = |&(monomial, coefficient): &(Monomial, i64)| {
            let quotient = monomial.over(lead).filter(|_| coefficient % factor == 0)?;
            Some((quotient, coefficient / factor))
        };
        if divisor.terms.len() == 1 {
            return self
                .terms
                .iter()
                .map(divide)
                .collect::<Option<_>>()
                .map(Self::sum);
        }
        let (mut rest, mut quotient) = (self.clone(), Vec::new());
        while let Some(first) = rest.terms.first().filter(|_| quotient.len() < MAX_TERMS) {
            let (monomial, coefficient) = divide(first)?;
            quotient.push((monomial, coefficient));
            rest = rest - Self::term(monomial, coefficient) * divisor;
        }
        rest.is_zero().then(|| Self::sum(quotient))
    }

    fn plus(&self, other: &Self, sign: i64) -> Self {
        if self.lost || other.lost {
            return Self::LOST;
        }
        let signed = other.terms.iter().map(|term| (term.0, term.1 * sign));
        Self::sum(self.terms.iter().copied().chain(signed).collect())
    }

    fn times(&self, other: &Self) -> Self {
        if self.lost || other.lost {
            return Self::LOST;
        }
        let pairs = self
            .terms
            .iter()
            .flat_map(|a| other.terms.iter().map(move |b| (a, b)));
        let product = |(a, b): (&(Monomial, i64), &(Monomial, i64))| {
            Some((
                Monomial::of(a.0.atoms().chain(b.0.atoms()))?,
                a.1.checked_mul(b.1)?,
            ))
        };
        pairs
            .map(product)
            .collect::<Option<_>>()
            .map_or(Self::LOST, Self::sum)
    }
}

/// The greatest common divisor of two coefficients.
pub fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

impl From<i64> for Poly {
    fn from(constant: i64) -> Self {
        Self::term(Monomial::ONE, constant)
    }
}

impl From<Atom> for Poly {
    fn from(atom: Atom) -> Self {
        Monomial::of([atom].into_iter()).map_or(Self::LOST, |monomial| Self::term(monomial, 1))
    }
}

/// Implements an operator for polynomials, owned or borrowed, and with a constant on the right.
macro_rules! operator {
    ($name:ident, $method:ident, $body:expr) => {
        operator!($name, $method, $body, Poly);
        operator!($name, $method, $body, &Poly);
    };
    ($name:ident, $method:ident, $body:expr, $left:ty) => {
        operator!($name, $method, $body, $left, Poly, |right| right);
        operator!($name, $method, $body, $left, &Poly, |right| right);
        operator!($name, $method, $body, $left, i64, Poly::from);
    };
    ($name:ident, $method:ident, $body:expr, $left:ty, $right:ty, $convert:expr) => {
        impl $name<$right> for $left {
            type Output = Poly;
            fn $method(self, right: $right) -> Poly {
                let (body, convert): (fn(&Poly, &Poly) -> Poly, _) = ($body, $convert);
                body(&self, &convert(right))
            }
        }
    };
}

operator!(Add, add, |a, b| a.plus(b, 1));
operator!(Sub, sub, |a, b| a.plus(b, -1));
operator!(Mul, mul, Poly::times);

impl Neg for Poly {
    type Output = Self;
    fn neg(mut self) -> Self {
        self.terms.iter_mut().for_each(|term| term.1 = -term.1);
        self
    }
}

impl Neg for &Poly {
    type Output = Poly;
    fn neg(self) -> Poly {
        -self.clone()
    }
}
