//! Ranges of integers.

/// The integers from `low` to `high`. Arithmetic saturates, far beyond any 64-bit value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Interval {
    pub low: i128,
    pub high: i128,
}

/// Stands for infinity. A sum never moves a bound back from it.
const FAR: i128 = 1 << 120;

impl Interval {
    pub const ANY: Self = Self {
        low: -FAR,
        high: FAR,
    };

    pub fn new(low: impl Into<i128>, high: impl Into<i128>) -> Self {
        let (low, high) = (low.into(), high.into());
        // A huge bound is kept only in the direction in which saturating weakens it.
        Self {
            low: low.clamp(-FAR, FAR >> 8),
            high: high.clamp(-FAR >> 8, FAR),
        }
    }

    pub fn point(value: i64) -> Self {
        Self::new(value, value)
    }

    pub fn signed(bits: u32) -> Self {
        Self::new(-1i128 << (bits - 1), (1i128 << (bits - 1)) - 1)
    }

    pub fn unsigned(bits: u32) -> Self {
        Self::new(0, (1i128 << bits) - 1)
    }

    pub fn within(self, outer: Self) -> bool {
        outer.low <= self.low && self.high <= outer.high
    }

    pub fn magnitude(self) -> i128 {
        self.high.max(-self.low)
    }

    pub fn hull(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    pub fn min(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.min(other.high))
    }

    pub fn plus(self, other: Self) -> Self {
        let add = |a: i128, b: i128, far| if a == far || b == far { far } else { a + b };
        Self::new(
            add(self.low, other.low, -FAR),
            add(self.high, other.high, FAR),
        )
    }

    pub fn times(self, other: Self) -> Self {
        self.corners(other, i128::saturating_mul)
    }

    /// Rounds down. A divisor below one counts as one.
    pub fn over(self, divisor: Self) -> Self {
        self.corners(divisor, |a, b| {
            if a.abs() == FAR {
                a
            } else {
                a.div_euclid(b.max(1))
            }
        })
    }

    fn corners(self, other: Self, apply: impl Fn(i128, i128) -> i128) -> Self {
        let row = |a| [apply(a, other.low), apply(a, other.high)];
        let ([a, b], [c, d]) = (row(self.low), row(self.high));
        Self::new(a.min(b).min(c).min(d), a.max(b).max(c).max(d))
    }
}
