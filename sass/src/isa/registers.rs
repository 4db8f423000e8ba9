//! The four register files, and sets over all of them.

use std::ops::{BitAnd, BitOr, BitOrAssign, Not, Sub};

/// The general register that reads as zero.
pub const RZ: u8 = 255;
/// The uniform register that reads as zero.
pub const URZ: u8 = 63;
/// The predicate that is always true.
const PT: u8 = 7;

/// A predicate as an operand, which may be negated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Predicate(u8);

impl Predicate {
    /// Always true.
    pub const TRUE: Self = Self(PT);
    /// Always false.
    pub const FALSE: Self = Self(PT | 8);
    /// How many a thread has.
    pub const COUNT: u8 = PT;

    /// A bit for each.
    pub const ALL: u8 = (1 << PT) - 1;

    /// Those with a bit in `mask`.
    pub fn each(mask: u8) -> impl Iterator<Item = Self> {
        (0..PT)
            .filter(move |number| mask >> number & 1 == 1)
            .map(Self)
    }

    /// A bit for each of `predicates`.
    pub fn mask(predicates: &[Self]) -> u8 {
        predicates
            .iter()
            .fold(0, |mask, predicate| mask | 1 << predicate.number())
    }

    /// `P0` to `P6`.
    pub const fn new(number: u8) -> Self {
        Self(number)
    }

    pub(super) fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    pub(super) fn bits(self) -> u8 {
        self.0
    }

    /// Its number, whether negated or not.
    pub fn number(self) -> u8 {
        self.0 & 7
    }

    /// Its register.
    pub fn register(self) -> Register {
        Register::Predicate(self.number())
    }
}

impl Not for Predicate {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0 ^ 8)
    }
}

/// A register of any file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Register {
    /// `R`: 32 bits for each thread.
    General(u8),
    /// `UR`: 32 bits for the warp.
    Uniform(u8),
    /// `P`: a bit for each thread.
    Predicate(u8),
    /// `UP`: a bit for the warp.
    UniformPredicate(u8),
}

impl Register {
    /// One more than the greatest [`Register::index`].
    pub(crate) const COUNT: usize = 336;

    /// Its place among all registers. None for those that hold a constant.
    pub(crate) fn index(self) -> Option<usize> {
        let (first, number, constant) = match self {
            Self::General(number) => (0, number, RZ),
            Self::Uniform(number) => (256, number, URZ),
            Self::Predicate(number) => (320, number, PT),
            Self::UniformPredicate(number) => (328, number, PT),
        };
        (number < constant).then_some(first + usize::from(number))
    }

    fn from_index(index: usize) -> Self {
        let low = index.to_le_bytes()[0];
        match index {
            ..256 => Self::General(low),
            256..320 => Self::Uniform(low),
            320..328 => Self::Predicate(low & 7),
            _ => Self::UniformPredicate(low & 7),
        }
    }

    /// The register `count` places on. A constant one stays as it is.
    #[must_use]
    pub fn after(self, count: u8) -> Self {
        match self {
            Self::General(number) => Self::General(number.saturating_add(count)),
            Self::Uniform(number) => Self::Uniform(number.saturating_add(count).min(URZ)),
            predicate => predicate,
        }
    }
}

/// A set of registers. It never holds a constant one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterSet([u64; 6]);

impl RegisterSet {
    /// Adds `register`.
    pub fn insert(&mut self, register: Register) {
        if let Some(index) = register.index() {
            self.0[index / 64] |= 1 << (index % 64);
        }
    }

    /// Adds `count` registers from `first`.
    pub fn insert_run(&mut self, first: Register, count: u8) {
        (0..count).for_each(|step| self.insert(first.after(step)));
    }

    /// Whether it holds `register`.
    pub fn contains(&self, register: Register) -> bool {
        let holds = |index: usize| self.0[index / 64] >> (index % 64) & 1 == 1;
        register.index().is_some_and(holds)
    }

    /// Whether it holds nothing.
    pub fn is_empty(&self) -> bool {
        self.0 == [0; 6]
    }

    /// Whether the two have a register in common.
    pub fn meets(&self, other: &Self) -> bool {
        !(*self & *other).is_empty()
    }

    /// Its predicates `P0` to `P6`, a bit each.
    pub fn predicates(&self) -> u8 {
        self.0[5].to_le_bytes()[0]
    }

    /// Without predicates of either kind.
    #[must_use]
    pub fn without_predicates(mut self) -> Self {
        self.0[5] = 0;
        self
    }

    /// Without uniform registers and predicates.
    #[must_use]
    pub fn without_uniform(mut self) -> Self {
        (self.0[4], self.0[5]) = (0, self.predicates().into());
        self
    }

    /// Its registers, in order.
    pub fn iter(&self) -> impl Iterator<Item = Register> + use<> {
        let (mut words, mut at) = (self.0, 0);
        std::iter::from_fn(move || {
            while *words.get(at)? == 0 {
                at += 1;
            }
            let bit = words[at].trailing_zeros() as usize;
            words[at] &= words[at] - 1;
            Some(Register::from_index(at * 64 + bit))
        })
    }

    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|at| combine(self.0[at], other.0[at])))
    }
}

impl FromIterator<Register> for RegisterSet {
    fn from_iter<I: IntoIterator<Item = Register>>(registers: I) -> Self {
        let mut set = Self::default();
        registers.into_iter().for_each(|one| set.insert(one));
        set
    }
}

impl BitOr for RegisterSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.zip(other, |a, b| a | b)
    }
}

impl BitOrAssign for RegisterSet {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

impl BitAnd for RegisterSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.zip(other, |a, b| a & b)
    }
}

impl Sub for RegisterSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a & !b)
    }
}
