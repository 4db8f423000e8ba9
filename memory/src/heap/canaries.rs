//! Keyed bytes in the slack at both ends of a placed object, where guard pages cannot reach.
//!
//! Exact checks protect the slack already, so canaries are written only when a kernel without
//! them is about to run. They are read while kernels run, at free, and when a context ends.

use std::collections::BTreeMap;
use std::ops::Range;

use gpusafe_mmu::Vmm;

use super::{Heap, Notice};
use crate::driver::Driver;
use crate::objects::Object;

/// The most bytes on each side.
const SIDE_BYTES: u64 = 512;
/// Objects that one round of the background scan reads.
const SCAN_STEP: usize = 32;

#[derive(Clone)]
struct Canary {
    base: u64,
    size: u64,
    sides: [Range<u64>; 2],
    device: i32,
    /// The position at which it was written.
    written_at: u64,
    /// The launches before this position were done when it was last seen whole.
    since: u64,
    /// The background scan reads it. Tensors are too many for that.
    scanned: bool,
}

impl Canary {
    fn of(object: &Object, scanned: bool) -> Self {
        let head = object
            .base
            .saturating_sub(SIDE_BYTES)
            .max(object.extent.start)..object.base;
        let tail = object.end()..(object.end() + SIDE_BYTES).min(object.extent.end);
        Self {
            base: object.base,
            size: object.size,
            sides: [head, tail],
            device: object.device,
            written_at: 0,
            since: 0,
            scanned,
        }
    }

    /// Each side's first address and bytes. None is 0x00 or 0xff, the likeliest stray values.
    fn contents(&self, key: &[u8; 32]) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let mut hasher = blake3::Hasher::new_keyed(key);
        let mut stream = hasher
            .update(&self.base.to_le_bytes())
            .update(&self.size.to_le_bytes())
            .finalize_xof();
        self.sides
            .iter()
            .filter(|side| !side.is_empty())
            .map(move |side| {
                let mut bytes = vec![0; side.clone().count()];
                stream.fill(&mut bytes);
                bytes
                    .iter_mut()
                    .for_each(|byte| *byte = (*byte | 0x80) & 0xfe);
                (side.start, bytes)
            })
    }

    /// The changed byte nearest to the object. None if it cannot be read.
    fn damage(&self, key: &[u8; 32], driver: &dyn Driver) -> Option<Option<u64>> {
        for (address, expected) in self.contents(key) {
            let mut found = vec![0; expected.len()];
            driver
                .read(self.device, address, &mut found)
                .then_some(())?;
            let changed = (address..)
                .zip(found.iter().zip(&expected))
                .filter(|(_, (found, expected))| found != expected);
            if let Some(nearest) = changed
                .map(|(address, _)| address)
                .min_by_key(|address| address.abs_diff(self.base))
            {
                return Some(Some(nearest));
            }
        }
        Some(None)
    }
}

/// A canary that was overwritten.
#[derive(Clone, Debug)]
pub struct Damage {
    /// Whose it is.
    pub object: Option<Object>,
    /// The changed byte nearest to that.
    pub address: u64,
    /// The launch that did it has this position or a later one.
    pub since: u64,
}

#[derive(Default)]
pub struct Canaries {
    unwritten: BTreeMap<u64, Canary>,
    written: BTreeMap<u64, Canary>,
    /// Where the background scan goes on.
    cursor: u64,
    /// The position after the last launch without exact checks.
    suspects_end: u64,
}

impl<V: Vmm> Heap<V> {
    pub(super) fn add_canary(&mut self, object: &Object, scanned: bool) {
        let canary = Canary::of(object, scanned);
        if self.settings.canary_key.is_some() && canary.sides.iter().any(|side| !side.is_empty()) {
            self.canaries.unwritten.insert(object.base, canary);
        }
    }

    /// Writes the missing canaries on `device`, for a launch at `position` that checks do not cover.
    #[inline]
    pub fn before_unchecked_launch(&mut self, device: i32, position: u64) {
        let canaries = &mut self.canaries;
        canaries.suspects_end = canaries.suspects_end.max(position + 1);
        let Some(key) = self
            .settings
            .canary_key
            .filter(|_| !canaries.unwritten.is_empty())
        else {
            return;
        };
        let (here, elsewhere): (BTreeMap<_, _>, _) = std::mem::take(&mut canaries.unwritten)
            .into_iter()
            .partition(|(_, canary)| canary.device == device);
        canaries.unwritten = elsewhere;
        let runs: Vec<_> = here
            .values()
            .flat_map(|canary| canary.contents(&key))
            .collect();
        if !runs.is_empty() && self.driver.write(device, &runs) {
            let (written_at, since) = (position, position);
            let written = here.into_iter().map(|(base, canary)| {
                (
                    base,
                    Canary {
                        written_at,
                        since,
                        ..canary
                    },
                )
            });
            canaries.written.extend(written);
        }
    }

    /// Reads the written canaries at `bases` that some launch may have changed. Each damage is told once.
    /// The `last` reading does not rely on the earlier ones.
    fn verify(&mut self, bases: impl IntoIterator<Item = u64>, last: bool) {
        let settled = self.timeline.positions().settled();
        for base in bases {
            let canary = self.canaries.written.get_mut(&base);
            let suspect = canary.filter(|canary| {
                (if last {
                    canary.written_at
                } else {
                    canary.since
                }) < self.canaries.suspects_end
            });
            let Some((canary, key)) = suspect.zip(self.settings.canary_key) else {
                continue;
            };
            match canary.damage(&key, &*self.driver) {
                Some(Some(address)) => {
                    let (object, since) = (self.objects.read().at(base).cloned(), canary.since);
                    self.notices.push(Notice::Damage(Damage {
                        object,
                        address,
                        since,
                    }));
                    self.canaries.written.remove(&base);
                }
                Some(None) => canary.since = canary.since.max(settled),
                None => {}
            }
        }
    }

    /// Verifies and forgets the canary of an object whose slack is about to be another's, or unmapped.
    pub(super) fn remove_canary(&mut self, base: u64) {
        if self.canaries.unwritten.remove(&base).is_none()
            && self.canaries.written.contains_key(&base)
        {
            self.verify([base], true);
            self.canaries.written.remove(&base);
        }
    }

    /// Verifies all canaries on `device`.
    pub fn verify_canaries(&mut self, device: i32) {
        let here = self
            .canaries
            .written
            .values()
            .filter(|canary| canary.device == device);
        self.verify(here.map(|canary| canary.base).collect::<Vec<_>>(), true);
    }

    /// Verifies the next few canaries, in the background.
    pub fn scan_canaries(&mut self) {
        let rest = self.canaries.written.range(self.canaries.cursor..);
        let scanned = rest.filter(|(_, canary)| canary.scanned);
        let next: Vec<u64> = scanned.map(|(&base, _)| base).take(SCAN_STEP).collect();
        self.canaries.cursor = next.get(SCAN_STEP - 1).map_or(0, |last| last + 1);
        self.verify(next, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Source;

    fn canary(base: u64, size: u64) -> Canary {
        let object = Object::new(base, size, Source::Device, Default::default());
        Canary::of(
            &Object {
                extent: 4096..8192,
                ..object
            },
            true,
        )
    }

    #[test]
    fn sides_stay_within_the_slack() {
        assert_eq!(canary(4096, 4000).sides, [4096..4096, 8096..8192]);
        assert_eq!(canary(7680, 512).sides, [7168..7680, 8192..8192]);
    }

    #[test]
    fn contents_depend_on_key_address_and_size() {
        let tail = |key, base, size| {
            canary(base, size).contents(&[key; 32]).last().unwrap().1[..16].to_vec()
        };
        let plain = tail(1, 4096, 100);
        assert!(plain.iter().all(|&byte| byte != 0 && byte != 0xff));
        for other in [tail(2, 4096, 100), tail(1, 4608, 100), tail(1, 4096, 101)] {
            assert_ne!(plain, other);
        }
    }
}
