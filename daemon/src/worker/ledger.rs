//! A client's allocations, live and lately freed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use gpusafe_uapi::address::{SLOT_ENTRIES, class_of, slot_bytes};
use gpusafe_uapi::protocol::{Allocation, Failure, Uuid};

use crate::amount::Amount;

/// All that can be placed, and as many again that CUDA serves.
const MAX_LIVE: u64 = 2 * SLOT_ENTRIES;
/// Freed allocations that a fault can still be traced to.
const MAX_FREED: usize = 1 << 16;
const MAX_GPUS: usize = 64;
/// As far as a 32-bit index of 16-byte elements reaches.
const REACH: u64 = 1 << 36;

/// The addresses of an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub base: u64,
    pub size: u64,
}

impl Extent {
    pub fn distance(self, address: u64) -> u64 {
        let end = self.base.saturating_add(self.size);
        (self.base.saturating_sub(address)).max(address.saturating_sub(end))
    }
}

#[derive(Default)]
pub struct Ledger {
    live: BTreeMap<u64, u64>,
    freed: VecDeque<Extent>,
    total: Amount,
    gpus: BTreeSet<Uuid>,
}

impl Ledger {
    pub fn total(&self) -> Amount {
        self.total
    }

    pub fn gpus(&self) -> Vec<Uuid> {
        self.gpus.iter().copied().collect()
    }

    pub fn add(&mut self, Allocation { gpu, base, size }: Allocation) -> Result<(), Failure> {
        self.remove(base);
        if self.total.allocations >= MAX_LIVE || self.total.bytes.checked_add(size).is_none() {
            return Err(Failure::Other("too many allocations".into()));
        }
        self.live.insert(base, size);
        self.total = self.total.plus(Amount::one(size));
        self.gpus
            .extend((self.gpus.len() < MAX_GPUS).then_some(gpu));
        Ok(())
    }

    pub fn remove(&mut self, base: u64) {
        if let Some(size) = self.live.remove(&base) {
            self.total = self.total.minus(Amount::one(size));
            self.freed.truncate(MAX_FREED - 1);
            self.freed.push_front(Extent { base, size });
        }
    }

    /// The allocation that an access to `address` most likely meant, and whether it is live.
    pub fn suspect(&self, address: u64) -> Option<(Extent, bool)> {
        let slot = |address| class_of(address).map(|class| address & !(slot_bytes(class) - 1));
        let owns = |it: &Extent| match slot(address) {
            None => it.distance(address) == 0,
            shared => shared == slot(it.base),
        };
        let below = self.live.range(..=address).next_back();
        let neighbours = (below.into_iter().chain(self.live.range(address..).next()))
            .map(|(&base, &size)| Extent { base, size });
        let nearest = neighbours.clone().min_by_key(|it| it.distance(address));
        let live = |it| (it, true);
        (neighbours.clone().find(owns).map(live))
            .or_else(|| Some((self.freed.iter().copied().find(owns)?, false)))
            .or_else(|| nearest.filter(|it| it.distance(address) <= REACH).map(live))
    }
}
