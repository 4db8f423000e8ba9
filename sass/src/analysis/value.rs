//! What is known of the 32 bits in a register, and what arithmetic makes of that.

use std::ops::{BitAnd, BitOr};

/// Roots, by their index in [`super::Addresses::roots`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RootSet([u64; 4]);

impl RootSet {
    /// The most roots that are told apart in one kernel.
    pub const CAPACITY: usize = 256;

    fn of(index: usize) -> Self {
        let mut set = Self::default();
        set.0[index / 64] = 1 << (index % 64);
        set
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..Self::CAPACITY).filter(move |index| self.0[index / 64] >> (index % 64) & 1 == 1)
    }
}

impl BitOr for RootSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] | other.0[at]))
    }
}

impl BitAnd for RootSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & other.0[at]))
    }
}

/// The exact value, where that is the same in every thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Known {
    Nothing,
    Constant(u32),
    /// So far from a thread's first stack pointer.
    Stack(i32),
}

/// Whether a root is among a value's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The value is zero, which may stand for no pointer at all.
    Null,
    /// On every path.
    Rooted,
    /// Not on every path.
    Other,
}

/// The instruction that read a term which may be a pointer, though it is no root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    /// From an array among the parameters.
    Indexed(u32),
    /// From memory, or as a function's result.
    Loaded(u32),
    None,
}

/// The steps by which an address is rounded down to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    None,
    /// The lowest bits of something.
    Remainder,
    /// Something without its lowest bits.
    Down,
    /// Something that the kernel has aligned, whatever its roots are.
    Aligned,
}

/// The variable in shared memory whose address is among a value's terms.
///
/// Cubins have no symbols for these. But sm_90 code takes the address of each by itself, when it puts
/// the block's rank on top of the variable's offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    None,
    /// The value is the block's rank in its cluster.
    Rank,
    /// The one that starts at this offset, on every path.
    At(u32),
    Unclear,
}

impl Array {
    pub fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::None | Self::Rank, Self::None | Self::Rank) => Self::None,
            (Self::None, one) | (one, Self::None) => one,
            _ => Self::Unclear,
        }
    }

    /// After arithmetic other than addition.
    pub fn obscured(self) -> Self {
        self.plus(self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// The roots that may be added into it unscaled.
    pub roots: RootSet,
    pub origin: Origin,
    /// How many different roots it may be based on, depending on the path.
    pub choices: u8,
    /// A root has been subtracted from it, so it may belong to any of the others.
    pub subtracts: bool,
    pub source: Source,
    pub known: Known,
    pub array: Array,
    /// Low bits that are zero, if that many are in each root.
    pub zeros: u8,
    /// It is no less, with sign, unless arithmetic has overflowed.
    pub least: Option<u16>,
    /// As a high word: its terms other than one root come from 32-bit numbers.
    pub narrow: bool,
    pub rounding: Rounding,
    /// An instruction that a scoreboard tracks may have written it.
    pub is_async: bool,
    /// It may depend on what was read from memory, other than the parameters.
    pub is_loaded: bool,
}

/// Alignment beyond this many bits is of no use.
const ALL_ZEROS: u8 = 32;
/// Choices beyond this many are not counted.
const MAX_CHOICES: u8 = 8;

impl Value {
    pub const UNKNOWN: Self = Self {
        roots: RootSet([0; 4]),
        origin: Origin::Other,
        choices: 0,
        subtracts: false,
        source: Source::None,
        known: Known::Nothing,
        array: Array::None,
        zeros: 0,
        least: None,
        narrow: false,
        rounding: Rounding::None,
        is_async: false,
        is_loaded: false,
    };
    /// The high word of a 32-bit number, or of a product of two.
    pub const NARROW: Self = Self {
        narrow: true,
        ..Self::UNKNOWN
    };

    /// A number that is not negative.
    pub const NATURAL: Self = Self {
        least: Some(0),
        ..Self::UNKNOWN
    };

    pub fn constant(value: u32) -> Self {
        Self {
            origin: if value == 0 {
                Origin::Null
            } else {
                Origin::Other
            },
            known: Known::Constant(value),
            zeros: value.trailing_zeros().to_le_bytes()[0],
            least: (value.cast_signed() >= 0).then(|| value.try_into().unwrap_or(u16::MAX)),
            ..Self::NARROW
        }
    }

    pub fn root(index: usize) -> Self {
        Self {
            roots: RootSet::of(index),
            origin: Origin::Rooted,
            choices: 1,
            zeros: ALL_ZEROS,
            ..Self::NARROW
        }
    }

    pub fn from(source: Source) -> Self {
        Self {
            source,
            ..Self::UNKNOWN
        }
    }

    pub fn as_constant(self) -> Option<u32> {
        match self.known {
            Known::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// The same number, in a place where it cannot be a pointer.
    pub fn scalar(self) -> Self {
        match self.as_constant() {
            Some(value) => Self::constant(value),
            None if self.roots.is_empty() => Self {
                zeros: self.zeros,
                least: self.least,
                narrow: self.narrow,
                ..Self::UNKNOWN
            },
            None => Self::UNKNOWN,
        }
    }

    pub fn within(self, array: Array) -> Self {
        Self { array, ..self }
    }

    pub fn plus(self, other: Self) -> Self {
        let array = self.array.plus(other.array);
        let known = match (self.known, other.known) {
            (Known::Constant(0), _) => return other.within(array),
            (_, Known::Constant(0)) => return self.within(array),
            (Known::Constant(a), Known::Constant(b)) => {
                return Self::constant(a.wrapping_add(b)).within(array);
            }
            (Known::Stack(a), Known::Constant(b)) | (Known::Constant(b), Known::Stack(a)) => {
                Known::Stack(a.wrapping_add(b.cast_signed()))
            }
            _ => Known::Nothing,
        };
        let is_rooted = |term: Self| term.origin == Origin::Rooted;
        // It may be the pointer, and the other term only an offset among the parameters.
        let is_choice = |term: Self| term.origin == Origin::Other && !term.roots.is_empty();
        let rounding = match (self.rounding, other.rounding) {
            (Rounding::Down, _) | (_, Rounding::Down) => Rounding::Down,
            (Rounding::Aligned, _) | (_, Rounding::Aligned) => Rounding::Aligned,
            _ => Rounding::None,
        };
        Self {
            roots: self.roots | other.roots,
            origin: if is_rooted(self) && !is_choice(other) || is_rooted(other) && !is_choice(self)
            {
                Origin::Rooted
            } else {
                Origin::Other
            },
            subtracts: self.subtracts || other.subtracts,
            choices: self.choices.max(other.choices),
            source: self.source.min(other.source),
            known,
            array,
            zeros: self.zeros.min(other.zeros),
            least: self
                .least
                .zip(other.least)
                .map(|(a, b)| a.saturating_add(b)),
            narrow: self.narrow
                && other.narrow
                && (self.roots.is_empty() || other.roots.is_empty()),
            rounding,
            is_async: false,
            is_loaded: self.is_loaded || other.is_loaded,
        }
    }

    /// Negated, or for the high word of a subtraction, inverted.
    pub fn negated(self, is_high: bool) -> Self {
        let negated = match (self.as_constant(), self.rounding) {
            (Some(value), _) => Self::constant(if is_high {
                !value
            } else {
                value.wrapping_neg()
            }),
            // What it is added to loses its lowest bits.
            (None, Rounding::Remainder) => Self {
                rounding: Rounding::Down,
                ..Self::UNKNOWN
            },
            (None, _) => Self {
                least: None,
                subtracts: !self.roots.is_empty(),
                ..self.scalar()
            },
        };
        negated.within(self.array.obscured())
    }

    pub fn times(self, other: Self) -> Self {
        let array = self.array.plus(other.array).obscured();
        match (self.as_constant(), other.as_constant()) {
            (Some(1), _) => other,
            (_, Some(1)) => self,
            (_, Some(u32::MAX)) => self.negated(false),
            (Some(a), Some(b)) => Self::constant(a.wrapping_mul(b)).within(array),
            (Some(0), _) | (_, Some(0)) => Self::constant(0),
            _ => {
                let (a, b) = (self.scalar(), other.scalar());
                let least = a.least.zip(b.least).map(|(a, b)| a.saturating_mul(b));
                Self {
                    zeros: (a.zeros + b.zeros).min(ALL_ZEROS),
                    least,
                    array,
                    narrow: a.narrow && b.narrow,
                    ..Self::UNKNOWN
                }
            }
        }
    }

    pub fn shifted_left(self, count: u32) -> Self {
        self.times(Self::constant(1_u32.checked_shl(count).unwrap_or(0)))
    }

    pub fn masked(self, mask: u32) -> Self {
        let zeros = mask.trailing_zeros().to_le_bytes()[0];
        match self.as_constant() {
            Some(value) => Self::constant(value & mask),
            // Aligning a pointer leaves it a pointer.
            None if mask.leading_ones() >= 16 => Self {
                known: Known::Nothing,
                zeros: self.zeros.max(zeros),
                least: self.least.map(|_| 0),
                rounding: if matches!(!mask, 2 | 3) {
                    Rounding::Down
                } else {
                    Rounding::Aligned
                },
                ..self
            },
            None => Self {
                zeros: self.scalar().zeros.max(zeros),
                least: self
                    .least
                    .or((mask.cast_signed() >= 0).then_some(0))
                    .map(|_| 0),
                rounding: if mask < 4 {
                    Rounding::Remainder
                } else {
                    Rounding::None
                },
                ..Self::UNKNOWN
            },
        }
    }

    /// Either of the two. Repeated merging comes to rest.
    pub fn or(self, other: Self) -> Self {
        if self == other {
            return self;
        }
        let roots = self.roots | other.roots;
        let is_new = roots != self.roots && roots != other.roots;
        Self {
            roots,
            origin: self.origin.max(other.origin),
            subtracts: self.subtracts || other.subtracts,
            choices: if is_new {
                (self.choices + other.choices).min(MAX_CHOICES)
            } else {
                self.choices.max(other.choices)
            },
            source: self.source.min(other.source),
            known: if self.known == other.known {
                self.known
            } else {
                Known::Nothing
            },
            array: if self.array == other.array {
                self.array
            } else {
                Array::Unclear
            },
            zeros: self.zeros.min(other.zeros),
            least: self.least.min(other.least),
            narrow: self.narrow && other.narrow,
            rounding: match (self.rounding, other.rounding) {
                (a, b) if a == b => a,
                (Rounding::Aligned, _) | (_, Rounding::Aligned) => Rounding::Aligned,
                _ => Rounding::None,
            },
            is_async: self.is_async || other.is_async,
            is_loaded: self.is_loaded || other.is_loaded,
        }
    }
}
