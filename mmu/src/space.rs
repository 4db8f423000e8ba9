//! Chooses the addresses of windows: random, fresh, and with a free entry in the slot table.

use crate::request::{HUGE_PAGE_BYTES, SLAB_BYTES};
use crate::shuffle::Shuffle;
use gpusafe_uapi::address::{
    CLASS_SHIFT, CLASSES, REGION_BYTES, SLOT_ENTRIES, class_of, slot_bytes, table_index,
};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rustc_hash::{FxHashMap, FxHashSet};

/// Draws in one class before it counts as full.
const MOST_DRAWS: u64 = 256;
/// Past this many objects, searching for a free entry would use up addresses too fast.
const MOST_OBJECTS: u64 = SLOT_ENTRIES / 8 * 7;

/// Regions are handed out in plots: one slot, or a slab's worth of smaller slots.
fn plot_bytes(class: u64) -> u64 {
    slot_bytes(class).max(SLAB_BYTES)
}

/// The class regions, and what of them is in use.
pub(crate) struct Space {
    rng: StdRng,
    /// The order of the plots, for each class that is ours.
    orders: FxHashMap<u64, Shuffle>,
    plots_in_use: FxHashSet<u64>,
    entries_in_use: FxHashSet<Option<u64>>,
}

impl Space {
    pub fn new(classes: impl Iterator<Item = u64>, mut rng: StdRng) -> Self {
        let orders = classes
            .map(|class| {
                let plots = REGION_BYTES / plot_bytes(class);
                (class, Shuffle::new(rng.random(), plots.ilog2()))
            })
            .collect();
        Self {
            rng,
            orders,
            plots_in_use: FxHashSet::default(),
            entries_in_use: FxHashSet::default(),
        }
    }

    pub fn owns(&self, class: u64) -> bool {
        self.orders.contains_key(&class)
    }

    pub fn is_full(&self) -> bool {
        self.entries_in_use.len() as u64 >= MOST_OBJECTS
    }

    pub fn entry_is_free(&self, address: u64) -> bool {
        !self.entries_in_use.contains(&table_index(address))
    }

    pub fn claim_entry(&mut self, address: u64) {
        self.entries_in_use.insert(table_index(address));
    }

    pub fn release_entry(&mut self, address: u64) {
        self.entries_in_use.remove(&table_index(address));
    }

    /// One of `choices`, at random.
    pub fn pick(&mut self, choices: &[u64]) -> Option<u64> {
        choices.choose(&mut self.rng).copied()
    }

    /// A window of many slots of `class`, where the slot at `offset` can take an object.
    pub fn shared_window(&mut self, class: u64, offset: u64) -> Option<u64> {
        self.take_plot(class, offset)
    }

    /// A window of `bytes` that is alone in its slot, in one of the smallest `classes` that fit.
    ///
    /// At least `bytes` stay unmapped below it. An index that wraps to a negative 32-bit number
    /// reaches down by less than its object's size, so it always lands there.
    pub fn lone_window(&mut self, bytes: u64, classes: usize) -> Option<u64> {
        let needed = 2 * bytes + HUGE_PAGE_BYTES;

        let (class, slot) = CLASSES
            .filter(|&class| slot_bytes(class) >= needed)
            .take(classes)
            .find_map(|class| Some((class, self.take_plot(class, 0)?)))?;
        let spare_steps = (slot_bytes(class) - needed) / HUGE_PAGE_BYTES;
        Some(slot + bytes + self.rng.random_range(0..=spare_steps) * HUGE_PAGE_BYTES)
    }

    /// Lets the plot of a closed window be drawn again, when its turn comes round.
    pub fn release_window(&mut self, window: u64) {
        let plot = class_of(window).map_or(SLAB_BYTES, plot_bytes);
        self.plots_in_use.remove(&(window - window % plot));
    }

    fn take_plot(&mut self, class: u64, offset: u64) -> Option<u64> {
        for _ in 0..self.orders.get(&class)?.period().min(MOST_DRAWS) {
            let plot =
                (class << CLASS_SHIFT) + self.orders.get_mut(&class)?.draw() * plot_bytes(class);
            if self.entry_is_free(plot + offset) && self.plots_in_use.insert(plot) {
                return Some(plot);
            }
        }
        None
    }
}
