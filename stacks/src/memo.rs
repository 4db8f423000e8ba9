//! Tables of fixed size that need no lock, so a `fork` or a signal cannot leave them held.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

/// Adds `word` to the hash `state`.
pub(crate) fn mix(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

/// Remembers a non-zero word for each hash. When it is crowded, it forgets some.
pub(crate) struct Memo<const N: usize>([Slot; N]);

/// Halves from two racing writers fit no key, so they read as a miss.
struct Slot {
    key_xor_value: AtomicU64,
    value: AtomicU64,
}

impl<const N: usize> Memo<N> {
    const PROBES: usize = 32;

    pub const fn new() -> Self {
        Self(
            [const {
                Slot {
                    key_xor_value: AtomicU64::new(0),
                    value: AtomicU64::new(0),
                }
            }; N],
        )
    }

    fn slot(&self, key: u64, probe: usize) -> &Slot {
        &self.0[((key >> 32) as usize + probe) % N]
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<u64> {
        for probe in 0..Self::PROBES {
            let slot = self.slot(key, probe);
            match slot.value.load(Acquire) {
                0 => break,
                value if slot.key_xor_value.load(Relaxed) ^ value == key => return Some(value),
                _ => {}
            }
        }
        None
    }

    pub fn insert(&self, key: u64, value: u64) {
        let mut slots = (0..Self::PROBES).map(|probe| self.slot(key, probe));
        let free = slots.find(|slot| slot.value.load(Relaxed) == 0);
        let slot = free.unwrap_or(self.slot(key, 0));
        slot.key_xor_value.store(key ^ value, Relaxed);
        slot.value.store(value, Release);
    }
}

/// Keeps up to `N` values for good, numbered from 1 and found by a 64-bit hash.
pub(crate) struct Interner<T, const N: usize> {
    numbers: Memo<N>,
    values: [AtomicPtr<T>; N],
    count: AtomicU32,
}

impl<T: Sync, const N: usize> Interner<T, N> {
    pub const fn new() -> Self {
        Self {
            numbers: Memo::new(),
            values: [const { AtomicPtr::new(ptr::null_mut()) }; N],
            count: AtomicU32::new(0),
        }
    }

    #[inline]
    pub fn find(&self, key: u64) -> Option<u32> {
        self.numbers.get(key)?.try_into().ok()
    }

    /// Numbers the value that `make` gives, if there is room.
    pub fn add(&self, key: u64, make: impl FnOnce() -> T) -> Option<u32> {
        let next = |count| ((count as usize) < N).then_some(count + 1);
        let index = self.count.fetch_update(Relaxed, Relaxed, next).ok()?;
        self.values[index as usize].store(Box::into_raw(Box::new(make())), Release);
        self.numbers.insert(key, u64::from(index) + 1);
        Some(index + 1)
    }

    pub fn get(&self, number: u32) -> Option<&T> {
        let value = self.values.get(number.checked_sub(1)? as usize)?;
        // SAFETY: the pointer is null or comes from a box that is never freed or changed.
        unsafe { value.load(Acquire).as_ref() }
    }

    /// The value for `key`, made now if there is none.
    pub fn intern(&self, key: u64, make: impl FnOnce() -> T) -> Option<&T> {
        self.get(self.find(key).or_else(|| self.add(key, make))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowded_memo_forgets_but_never_lies() {
        let memo = Memo::<64>::new();
        for n in 1..1000 {
            memo.insert(mix(0, n), n);
            assert_eq!(memo.get(mix(0, n)), Some(n));
        }
        assert!((1..2000).all(|n| memo.get(mix(0, n)).is_none_or(|value| value == n)));
    }

    #[test]
    fn a_full_interner_keeps_what_it_has() {
        let interner = Interner::<u64, 4>::new();
        let kept: Vec<_> = (1..=6)
            .map(|n| interner.intern(mix(0, n), || n).copied())
            .collect();
        assert_eq!(kept, [Some(1), Some(2), Some(3), Some(4), None, None]);
        assert_eq!(interner.intern(mix(0, 2), || 0), Some(&2));
        assert_eq!(interner.get(0), None);
    }
}
