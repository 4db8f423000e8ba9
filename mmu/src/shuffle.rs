//! An endless walk through `0..2^bits` in a secret order, in constant memory.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Enough for a Feistel network whose halves have only a few bits.
const ROUNDS: u32 = 8;

/// Yields every number once, and then repeats that order, so the oldest comes back first.
pub(crate) struct Shuffle {
    key: u128,
    bits: u32,
    drawn: u64,
}

impl Shuffle {
    pub fn new(key: u128, bits: u32) -> Self {
        Self {
            key,
            bits,
            drawn: 0,
        }
    }

    /// How many numbers there are.
    pub fn period(&self) -> u64 {
        1 << self.bits
    }

    /// The next number: the count of draws, enciphered by a Feistel network over SipHash.
    pub fn draw(&mut self) -> u64 {
        let mut value = self.drawn;
        self.drawn = (self.drawn + 1) % self.period();
        let mut low_bits = self.bits / 2;
        for round in 0..ROUNDS {
            let high_bits = self.bits - low_bits;
            let low = value % (1 << low_bits);
            let mut hasher = DefaultHasher::new();
            (self.key, round, low).hash(&mut hasher);
            let high = ((value >> low_bits) ^ hasher.finish()) % (1 << high_bits);
            value = (low << high_bits) | high;
            low_bits = high_bits;
        }
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lap(shuffle: &mut Shuffle) -> Vec<u64> {
        (0..shuffle.period()).map(|_| shuffle.draw()).collect()
    }

    #[test]
    fn every_number_comes_once_and_then_the_oldest() {
        for bits in 0..10 {
            let mut shuffle = Shuffle::new(7, bits);
            let mut first = lap(&mut shuffle);
            assert_eq!(first, lap(&mut shuffle));
            first.sort_unstable();
            assert!(first.into_iter().eq(0..1 << bits));
        }
    }

    #[test]
    fn the_order_depends_on_the_key() {
        assert_ne!(lap(&mut Shuffle::new(1, 8)), lap(&mut Shuffle::new(2, 8)));
    }
}
