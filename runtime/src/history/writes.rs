//! The writes that no check sees, and that may have left the pattern of unwritten memory.

use std::ops::Range;

use gpusafe_memory::objects::{Object, Registry, Source};
use parking_lot::Mutex;
use rangemap::RangeMap;
use rustc_hash::FxHashMap;

/// Random words hold the pattern once in 16 GiB. In an object up to this size, that is no excuse.
const SMALL_BYTES: u64 = 64 << 10;

/// A read that has met the pattern.
#[derive(Clone, Copy)]
pub struct Read {
    pub address: u64,
    pub length: u64,
    /// The word beside it holds something else.
    pub is_lone_word: bool,
    /// That of its launch.
    pub position: u64,
}

#[derive(Default)]
struct Written {
    base: u64,
    /// The position of the first copy or memset to each byte.
    copied: RangeMap<u64, u64>,
    /// A kernel without checks was given the object.
    is_unseen: bool,
}

/// By the object's id.
#[derive(Default)]
pub struct Writes(Mutex<FxHashMap<u64, Written>>);

impl Writes {
    /// Notes a copy or memset to `range`, which is queued at `position`.
    pub fn copied(&self, objects: &Registry, range: Range<u64>, position: u64) {
        self.change(objects, range.start, |written| {
            for gap in Vec::from_iter(written.copied.gaps(&range)) {
                written.copied.insert(gap, position);
            }
        });
    }

    /// Notes that a kernel without checks is given `pointer`.
    pub fn given(&self, objects: &Registry, pointer: u64) {
        self.change(objects, pointer, |written| written.is_unseen = true);
    }

    fn change(&self, objects: &Registry, address: u64, change: impl FnOnce(&mut Written)) {
        const LEAST_KEPT: usize = 1 << 12;
        let Some(object) = objects.innermost(address) else {
            return;
        };
        let mut all = self.0.lock();
        if all.len() >= LEAST_KEPT.max(all.capacity()) {
            // Queued kernels may still read those that were freed lately.
            all.retain(|&id, written| {
                let is_recent = id + LEAST_KEPT as u64 > object.id;
                is_recent
                    || objects
                        .innermost(written.base)
                        .is_some_and(|known| known.id == id && known.is_live())
            });
            let kept = all.len();
            all.reserve(kept);
        }
        let written = all.entry(object.id).or_default();
        written.base = object.base;
        change(written);
    }

    /// Whether what `read` has met in `object` may have been written.
    pub fn excuses(&self, object: &Object, read: Read) -> bool {
        let all = self.0.lock();
        let written = all.get(&object.id);
        let copied_at = written.and_then(|written| written.copied.get(&read.address));
        // Checks mark only whole words that they store.
        let is_unseen = read.length < 4
            || written.is_some_and(|written| written.is_unseen)
            || matches!(object.source, Source::Managed | Source::Pinned);
        copied_at.is_some_and(|&position| position <= read.position)
            || read.is_lone_word && is_unseen && object.size > SMALL_BYTES
            // These were never filled.
            || matches!(object.source, Source::Registered | Source::Imported | Source::Variable(_))
    }
}
