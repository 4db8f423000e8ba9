//! The appended parameter: its layout, and how the host fills it at each launch.
//!
//! The host does all the arithmetic that does not depend on the thread, so that a hot check only
//! compares a register with constants.

use gpusafe_plan::{Gaps, Neighbours};
use gpusafe_uapi::address::{class_of, slot_bytes};
use serde::{Deserialize, Serialize};

use crate::{KernelPlan, Launch, Resolved};

/// Bytes beyond which no further [`Limit`] is added, as every launch pays for each.
const MAX_LIMIT_BYTES: u32 = 768;

/// What the appended parameter of one variant holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    pointers: Vec<Pointer>,
    /// Where the launch's number goes, in a kernel that asserts or looks for unwritten memory.
    number: Option<u32>,
    size: u32,
    room: u32,
    /// The variant takes the bounds as beyond doubt, so it is only for launches where they are.
    vouched: bool,
}

/// A pointer among the original parameters.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Pointer {
    /// Where it lies in the packed parameters.
    param: u32,
    /// Where its object's base and size go.
    at: u32,
    /// Likewise for [`Layout::zone`], with a 32-bit index and with any.
    zone: Option<u32>,
    wide_zone: Option<u32>,
    /// Its bounds go on to other functions, which have no zone.
    is_passed: bool,
    limits: Vec<(Limit, u32)>,
}

impl Pointer {
    fn zone_mut(&mut self, is_wide: bool) -> &mut Option<u32> {
        match is_wide {
            true => &mut self.wide_zone,
            false => &mut self.zone,
        }
    }
}

/// The least and the greatest value of a register for which some accesses are legal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Limit {
    pub subject: Subject,
    /// The accesses lie between these distances from the address that the register stands for.
    pub start: i64,
    pub end: i64,
    /// What the pointer must be a multiple of.
    pub align: u32,
}

/// The register that a [`Limit`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Subject {
    /// A 64-bit address.
    Address,
    /// A 32-bit count of `scale` bytes from the pointer.
    Index { signed: bool, scale: i64 },
}

impl Subject {
    /// The size of each of the two bounds.
    pub fn bytes(self) -> u32 {
        if self == Self::Address { 8 } else { 4 }
    }
}

impl Layout {
    /// An empty parameter that may grow to `room` bytes.
    pub(crate) fn new(room: u32, vouched: bool) -> Self {
        Self {
            room,
            vouched,
            ..Self::default()
        }
    }

    pub(crate) fn is_vouched(&self) -> bool {
        self.vouched
    }

    /// Whether a launch can be refused for a pointer that the host knows, but does not vouch for.
    pub(crate) fn may_doubt(&self) -> bool {
        self.vouched && !self.pointers.is_empty()
    }

    pub(crate) fn size(&self) -> u32 {
        self.size
    }

    fn reserve(&mut self, bytes: u32, room: u32) -> Option<u32> {
        let at = self.size;
        self.size = Some(at + bytes).filter(|&size| size <= room)?;
        Some(at)
    }

    /// Makes room for the base and size of the pointer at `param`, if there is any.
    pub(crate) fn add_pointer(&mut self, param: u32, is_passed: bool) {
        if let Some(at) = self.reserve(16, self.room) {
            self.pointers.push(Pointer {
                param,
                at,
                zone: None,
                wide_zone: None,
                is_passed,
                limits: Vec::new(),
            });
        }
    }

    /// Makes room for the launch's number, if there is any, and gives its place.
    pub(crate) fn add_number(&mut self) -> Option<u32> {
        self.number = self.reserve(8, self.room);
        self.number
    }

    /// Where the base and size of the pointer at `param` lie.
    pub(crate) fn bounds(&self, param: u32) -> Option<u32> {
        Some(self.pointers[self.index(param)?].at)
    }

    fn index(&self, param: u32) -> Option<usize> {
        (self.pointers.iter()).position(|pointer| pointer.param == param)
    }

    /// Where the base and size of the pointer's zone lie: its object, and the bytes around that which
    /// it is surely not meant for. They are added if there is room. A vouched variant needs one only for
    /// an offset that `is_wide`.
    pub(crate) fn zone(&mut self, param: u32, is_wide: bool) -> Option<u32> {
        let index = self.index(param).filter(|_| is_wide || !self.vouched)?;
        let known = *self.pointers[index].zone_mut(is_wide);
        let zone = known.or_else(|| self.reserve(16, self.room));
        *self.pointers[index].zone_mut(is_wide) = zone;
        zone
    }

    /// Where a limit for the pointer at `param` lies. It is added if the pointer has fewer than
    /// `most` of its kind, and there is room.
    pub(crate) fn limit(&mut self, param: u32, limit: Limit, most: usize) -> Option<u32> {
        let index = self.index(param)?;
        let limits = &self.pointers[index].limits;
        if let Some(&(_, at)) = limits.iter().find(|(known, _)| *known == limit) {
            return Some(at);
        }
        let alike = limits
            .iter()
            .filter(|(known, _)| known.subject.bytes() == limit.subject.bytes());
        let room = if alike.count() < most {
            let zones =
                (self.pointers.iter()).flat_map(|own| own.zone.iter().chain(&own.wide_zone));
            self.room
                .min(zones.fold(MAX_LIMIT_BYTES, |bytes, _| bytes + 16))
        } else {
            0
        };
        let at = self.reserve(2 * limit.subject.bytes(), room)?;
        self.pointers[index].limits.push((limit, at));
        Some(at)
    }

    /// Writes the parameter, unless the host knows too little about a pointer. `is_unbiased` is asked
    /// with a pointer's offset.
    fn fill(
        &self,
        launch: &Launch<'_>,
        is_unbiased: impl Fn(u32) -> bool,
        resolve: &mut dyn FnMut(u64) -> Resolved,
        extra: &mut Vec<u8>,
    ) -> Option<()> {
        extra.clear();
        extra.resize(self.size as usize, 0);
        let mut put = |at: u32, bytes: u32, pair: [u64; 2]| {
            let slots = extra.get_mut(at as usize..(at + 2 * bytes) as usize)?;
            for (slot, value) in slots.chunks_exact_mut(bytes as usize).zip(pair) {
                slot.copy_from_slice(&value.to_le_bytes()[..bytes as usize]);
            }
            Some(())
        };
        for pointer in &self.pointers {
            let value =
                u64::from_le_bytes(*launch.params.get(pointer.param as usize..)?.first_chunk()?);
            let resolved = resolve(value);
            let (base, size) = match resolved {
                Resolved::Live { base, size, .. } => (base, size),
                Resolved::Dead { base, .. } => (base, 0),
                Resolved::Unknown => return None,
            };
            let neighbours = resolved.neighbours();
            // Other functions would judge a tagged one by its window's list alone.
            let needs_mark = pointer.is_passed && size > 1 && class_of(base).is_some();
            let is_sure = match neighbours {
                Neighbours::Pooled(_) => is_unbiased(pointer.param),
                Neighbours::Chunks(_) if needs_mark => false,
                Neighbours::Chunks(Gaps::ENDLESS) => true,
                // A variant that doubts all pointers tells these apart well enough.
                Neighbours::Chunks(_) => self.vouched && is_unbiased(pointer.param),
                _ if !self.vouched && pointer.zone.is_none() => false,
                Neighbours::OutOfReach => true,
                Neighbours::Any => is_beyond_doubt(value, (base, size), resolve),
            };
            // An odd base tells `verdict` that the host gave these bounds, and doubts them.
            let is_marked = match neighbours {
                _ if is_sure => false,
                _ if self.vouched => return None,
                // That leaves these no bounds. Lookups, which read the shadow, can judge them.
                Neighbours::Pooled(_) if size <= 1 => return None,
                Neighbours::Pooled(_) => true,
                Neighbours::Chunks(_) => needs_mark,
                Neighbours::Any | Neighbours::OutOfReach => false,
            };
            let mark = u64::from(is_marked) & !base;
            put(pointer.at, 8, [base + mark, size - mark])?;
            if let Some(at) = pointer.zone {
                let zone = match neighbours.gaps() {
                    _ if is_sure => [0, u64::MAX],
                    Some(gaps) => with_gaps(base, size, gaps),
                    None => [0, 0],
                };
                put(at, 8, zone)?;
            }
            // A wide offset may be the distance to any object. Only in a window does the host know all.
            if let (Some(at), Neighbours::Chunks(gaps)) = (pointer.wide_zone, neighbours)
                && let Some(slot) = class_of(base)
                    .filter(|_| !launch.meets_unknown)
                    .map(slot_bytes)
            {
                let zone = match gaps {
                    Gaps::ENDLESS => [base & !(slot - 1), slot],
                    _ => with_gaps(base, size, gaps),
                };
                put(at, 8, zone)?;
            }
            for (limit, at) in &pointer.limits {
                let range = limit.range(value, base, size).unwrap_or([1, 0]);
                put(*at, limit.subject.bytes(), range.map(i64::cast_unsigned))?;
            }
        }
        Some(())
    }
}

/// The base and the size of an object together with its `gaps`.
fn with_gaps(base: u64, size: u64, gaps: Gaps) -> [u64; 2] {
    let (below, above) = (u64::from(gaps.below), u64::from(gaps.above));
    [base.wrapping_sub(below), below + size + above]
}

/// Whether no correct program can use `pointer` to reach an object other than the one it resolves to.
fn is_beyond_doubt(
    pointer: u64,
    (base, size): (u64, u64),
    resolve: &mut dyn FnMut(u64) -> Resolved,
) -> bool {
    if base == 0 {
        return pointer == 0;
    }
    let end = base.saturating_add(size);
    // Where objects touch, the start of one is the end of the other.
    let mut touches = |address| match resolve(address) {
        Resolved::Live {
            base: other, size, ..
        } => other == end || other.saturating_add(size) == base,
        _ => false,
    };
    // Any other may be a biased pointer that only happens to lie there.
    pointer == base
        && (class_of(base).is_some() || !(touches(base.saturating_sub(1)) || touches(end)))
}

impl Limit {
    /// The legal values of the register, if there are any.
    fn range(&self, pointer: u64, base: u64, size: u64) -> Option<[i64; 2]> {
        if pointer & (u64::from(self.align) - 1) != 0 {
            return None;
        }
        let first = i64::try_from(base).ok()?.checked_sub(self.start)?;
        let last = i64::try_from(base.checked_add(size)?)
            .ok()?
            .checked_sub(self.end)?;
        let [least, greatest] = match self.subject {
            Subject::Address => [first.max(0), last],
            Subject::Index { signed, scale } => {
                let pointer = i64::try_from(pointer).ok()?;
                let [min, max]: [i64; 2] = if signed {
                    [i32::MIN.into(), i32::MAX.into()]
                } else {
                    [0, u32::MAX.into()]
                };
                let least = pointer
                    .checked_sub(first)?
                    .div_euclid(scale)
                    .checked_neg()?;
                [
                    least.max(min),
                    last.checked_sub(pointer)?.div_euclid(scale).min(max),
                ]
            }
        };
        (least <= greatest).then_some([least, greatest])
    }
}

impl KernelPlan {
    /// Picks the entry for `launch` and writes its appended parameter to `extra`.
    ///
    /// Gives an index into [`KernelPlan::variants`], or `None` for the entry named
    /// [`KernelPlan::name`]. The result depends only on `launch` and on what `resolve` answers.
    pub fn prepare(
        &self,
        launch: &Launch<'_>,
        resolve: &mut dyn FnMut(u64) -> Resolved,
        extra: &mut Vec<u8>,
    ) -> Option<usize> {
        self.prepare_among(|_| true, launch, resolve, extra)
    }

    /// Likewise, among the variants that are `usable`. The first serves the most launches.
    pub fn prepare_among(
        &self,
        usable: impl Fn(usize) -> bool,
        launch: &Launch<'_>,
        resolve: &mut dyn FnMut(u64) -> Resolved,
        extra: &mut Vec<u8>,
    ) -> Option<usize> {
        let tier = self
            .proof
            .as_ref()
            .and_then(|proof| proof.best(launch, resolve));
        let is_unbiased = |at| (self.proof.iter()).any(|proof| proof.is_unbiased(launch, at));
        let filled = (self.variants.iter().enumerate()).rposition(|(index, variant)| {
            let mut fill = || variant.layout.fill(launch, is_unbiased, resolve, extra);
            variant.tier <= tier && usable(index) && fill().is_some()
        });
        if filled.is_none() {
            extra.clear();
        }
        filled
    }

    /// Adds the launch's `number` to what [`KernelPlan::prepare`] wrote for `variant`, so that a
    /// failed assertion or a read of unwritten memory can name its launch.
    #[inline]
    pub fn number_launch(&self, variant: usize, number: u64, extra: &mut [u8]) {
        if let Some(at) = self.variants[variant].layout.number {
            extra[at as usize..][..8].copy_from_slice(&(number + 1).to_le_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACED: u64 = 5 << 41;
    const FOREIGN: u64 = 0x7f00_0000_0000;

    #[test]
    fn a_limit_admits_exactly_the_legal_indexes() {
        let spans = [(0, 4), (-8, 4), (6, 7), (0, 64)];
        for (shift, size) in (-24..60)
            .step_by(2)
            .flat_map(|shift| [(shift, 0), (shift, 40)])
        {
            for ((start, end), signed) in spans
                .into_iter()
                .flat_map(|span| [(span, true), (span, false)])
            {
                let limit = Limit {
                    subject: Subject::Index { signed, scale: 12 },
                    start,
                    end,
                    align: 4,
                };
                let pointer = PLACED.wrapping_add_signed(shift);
                let [least, greatest] = limit.range(pointer, PLACED, size).unwrap_or([1, 0]);
                for index in if signed { -9..9 } else { 0..9 } {
                    let at = shift + 12 * index;
                    let legal = shift % 4 == 0 && at + start >= 0 && at + end <= size.cast_signed();
                    assert_eq!(
                        (least..=greatest).contains(&index),
                        legal,
                        "{limit:?} {shift} {index}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_host_does_not_vouch_for_a_pointer_that_may_belong_elsewhere() {
        // Two objects that touch, and one that stands alone.
        let objects = [(FOREIGN, 512), (FOREIGN + 512, 512), (FOREIGN + 4096, 512)];
        let mut resolve = |address| {
            let found = objects
                .into_iter()
                .find(|&(base, size)| (base..base + size).contains(&address));
            found.map_or(Resolved::Unknown, |(base, size)| Resolved::live(base, size))
        };
        let mut vouches =
            |pointer, base, size| is_beyond_doubt(pointer, (base, size), &mut resolve);
        assert_eq!(
            objects.map(|(base, size)| vouches(base, base, size)),
            [false, false, true]
        );
        assert!(vouches(PLACED, PLACED, 400) && vouches(0, 0, 0));
        assert!(!vouches(PLACED + 8, PLACED, 400) && !vouches(PLACED, 0, 0));
    }
}
