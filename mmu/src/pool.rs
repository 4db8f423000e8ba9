//! The slabs of one device, and which of them serves a request.

use crate::mapper::Block;
use crate::slab::{Shape, Slab};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ops::Range;

/// Slabs to try whose longest run is long enough but may be misaligned.
const TIGHT_FITS: usize = 4;

/// Where an object can go.
pub(crate) struct Room {
    pub block: Block,
    pub offsets: Range<u64>,
    /// Whether the offsets lie behind the slab's cursor.
    pub needs_rewind: bool,
}

/// Slabs by the length of a free run, and then by handle.
type Index = BTreeSet<(u64, u64)>;

#[derive(Default)]
pub(crate) struct Pool {
    slabs: FxHashMap<u64, (Block, Slab)>,
    by_run_ahead: Index,
    by_longest_run: Index,
    free_bytes: u64,
}

impl Pool {
    pub fn insert(&mut self, block: Block, slab: Slab) {
        let id = block.handle.0;
        self.by_run_ahead
            .insert((slab.longest_run(slab.cursor()), id));
        self.by_longest_run.insert((slab.longest_run(0), id));
        self.free_bytes += slab.free_bytes();
        self.slabs.insert(id, (block, slab));
    }

    /// Takes a slab out. That is the only way to change one, which keeps the indexes true.
    pub fn remove(&mut self, block: Block) -> Option<Slab> {
        let id = block.handle.0;
        let (_, slab) = self.slabs.remove(&id)?;
        self.by_run_ahead
            .remove(&(slab.longest_run(slab.cursor()), id));
        self.by_longest_run.remove(&(slab.longest_run(0), id));
        self.free_bytes -= slab.free_bytes();
        Some(slab)
    }

    /// The slabs that hold no object.
    pub fn empty_slabs(&self) -> impl Iterator<Item = Block> {
        let roomiest_first = self
            .by_longest_run
            .iter()
            .rev()
            .map(|(_, id)| &self.slabs[id]);
        roomiest_first.map_while(|(block, slab)| slab.is_empty().then_some(*block))
    }

    /// The tightest fit ahead of a cursor, or else a fit in the roomiest slab.
    ///
    /// A lap costs new windows, so none is begun with under `worth_a_lap` bytes free in the pool.
    pub fn find(&self, shape: Shape, worth_a_lap: u64) -> Option<Room> {
        let fit = |&(_, id): &(u64, u64), needs_rewind: bool| {
            let (block, slab) = &self.slabs[&id];
            let offsets = slab.find(shape, if needs_rewind { 0 } else { slab.cursor() })?;
            Some(Room {
                block: *block,
                offsets,
                needs_rewind,
            })
        };
        let tight = self.by_run_ahead.range((shape.bytes, 0)..).take(TIGHT_FITS);
        let loose = self
            .by_run_ahead
            .range((shape.bytes + shape.alignment, 0)..)
            .take(1);
        let ahead = tight.chain(loose).find_map(|entry| fit(entry, false));
        ahead.or_else(|| {
            fit(
                self.by_longest_run
                    .last()
                    .filter(|_| self.free_bytes >= worth_a_lap)?,
                true,
            )
        })
    }
}
