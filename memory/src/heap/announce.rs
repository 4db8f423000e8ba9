//! Tells kernels of frees in stream order, before the host has seen the GPU get there.

use gpusafe_mmu::Vmm;
use gpusafe_uapi::device::Entry;

use super::Heap;
use super::free::{After, Freed};
use crate::timeline::{Point, Queuing};

/// A stream tells of at most so many objects with guard pages at a time. Each takes room in its
/// queue, and a full queue would block the program.
pub(super) const MAX_ANNOUNCED: usize = 256;

const CONFUSED: &str =
    "a kernel that loads pointers may take a freed object's bytes for a live one's";

/// An offset in the kernels' tables, and what a stream is to store there.
pub type Store = (u64, u64);

impl<V: Vmm> Heap<V> {
    /// What marks the entry of a freed object dead. That must stay its own until the store is made.
    pub(super) fn dead_entry(&self, base: u64, size: u64) -> Store {
        let offset = self.objects.write().tables.size_for_stream(base);
        (offset as u64, size | Entry::DEAD)
    }

    /// What its stream must store before the launch that is `queuing`, so that its lookups find freed blocks
    /// dead however far behind the GPU is. The user is told if that cannot be done for all.
    pub fn announce_frees(&mut self, queuing: &mut Queuing<'_>) -> Vec<Store> {
        let (launch, mut stores) = (queuing.point(), Vec::new());
        let is_told = |at: Option<Point>| {
            at.is_some_and(|at| {
                at.stream == launch.stream || self.timeline.precedes(at, launch.stream)
            })
        };
        let mut objects = self.objects.write();
        objects.lookups_end = objects.lookups_end.max(launch.position);
        let has_unstamped = objects.has_unstamped();
        let lacks_stamp = has_unstamped || (objects.has_listed_frees() && !is_told(self.stamped));
        let mut has_foreign = false;
        let due = self.pending.iter().enumerate().filter_map(|(index, one)| {
            let (After::All(position) | After::Stream(Point { position, .. })) = one.after;
            (position < launch.position && !is_told(one.announced)).then_some(())?;
            has_foreign |= matches!(&one.freed, Freed::Object(own) if !own.placed);
            let object = one.freed.guarded(&objects)?;
            Some((index, object.base, object.size))
        });
        let due = Vec::from_iter(due.take(MAX_ANNOUNCED + 1));
        let has_widened = objects.has_widened();
        drop(objects);
        if has_widened {
            self.may_confuse();
        }
        // Their entries move as others come and go, so no stream can be told where to write.
        if has_foreign {
            self.may_miss("the free of some managed or pinned memory could not wait for the GPU");
        }
        if !lacks_stamp && due.is_empty() {
            return stores;
        } else if !queuing.follows_checked() {
            self.may_miss("an earlier kernel of another stream may still run beside it");
            return stores;
        } else if due.len() > MAX_ANNOUNCED {
            self.may_miss("too many frees are queued before it");
        }
        if has_unstamped {
            let mut objects = self.objects.write();
            let (offset, passed) = objects.tables.stamp_for_stream();
            objects.stamp(queuing.position(), passed & !Entry::UNSTAMPED);
            stores.push((offset as u64, passed));
            self.stamped = Some(launch);
        }
        for (index, base, size) in due.into_iter().take(MAX_ANNOUNCED) {
            stores.push(self.dead_entry(base, size));
            self.pending[index].announced = Some(launch);
            queuing.watch();
        }
        stores
    }

    /// Tells the user if a new object has taken the addresses of a freed one while a launch with lookups is
    /// queued, which cannot tell the two apart.
    #[inline]
    pub(super) fn mind_lookups(&mut self) {
        let is_confused = |heap: &Self| {
            let settled = heap.timeline.positions().settled();
            let objects = heap.objects.read();
            objects.lookups_end.min(objects.succeeded_until) > settled
        };
        if is_confused(self) && !self.shortfalls.contains(CONFUSED) {
            self.timeline.poll();
            if is_confused(self) {
                self.may_confuse();
            }
        }
    }

    fn may_confuse(&mut self) {
        self.shortfall(
            CONFUSED,
            "the program is so far ahead of the GPU that both have the same addresses",
            "--blocking-launches tells them apart",
        );
    }

    fn may_miss(&mut self, why: &str) {
        self.shortfall(
            "a kernel that loads a pointer to memory that was just freed may use it unseen",
            why,
            "--blocking-launches catches that",
        );
    }
}
