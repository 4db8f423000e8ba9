//! Chooses the addresses of windows: random, fresh, and with a free entry in the slot table.

use crate::Link;
use crate::request::{HUGE_PAGE_BYTES, SLAB_BYTES};
use crate::shuffle::Shuffle;
use gpusafe_uapi::address::{
    CLASS_SHIFT, CLASSES, REGION_BYTES, SLOT_ENTRIES, class_of, slot_bytes, table_index,
};
use gpusafe_uapi::protocol::Need;
use rand::rngs::{StdRng, SysRng};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// With smaller slots, a stray index would too often find a live neighbour.
const SMALLEST_SLOT_BYTES: u64 = 64 << 10;
/// How far a signed 32-bit index of 16-byte elements reaches down.
const WRAP_BYTES: u64 = 16 << 31;
/// Draws in one class before it counts as full.
const MAX_DRAWS: u64 = 256;
/// Past this many objects, searching for a free entry would use up addresses too fast.
const MAX_OBJECTS: u64 = SLOT_ENTRIES / 8 * 7;

/// Regions are handed out in plots: one slot, or a slab's worth of smaller slots.
fn plot_bytes(class: u64) -> u64 {
    slot_bytes(class).max(SLAB_BYTES)
}

fn plot_of(window: u64) -> u64 {
    window - window % class_of(window).map_or(SLAB_BYTES, plot_bytes)
}

/// A generator whose numbers no one can foresee.
pub(crate) fn secret_rng() -> StdRng {
    // Not from `rand::rng()`: that is thread-local, and a program's destructors outlive it.
    StdRng::try_from_rng(&mut SysRng).expect("Linux has random numbers")
}

/// The class regions, and what of them is in use.
pub(crate) struct Space {
    rng: StdRng,
    /// The order of the plots, for each class that is ours.
    orders: FxHashMap<u64, Shuffle>,
    plots_in_use: FxHashSet<u64>,
    entries_in_use: FxHashSet<Option<u64>>,
    /// Leads to the worker that draws the windows, while it is attached.
    link: Option<Link>,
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
            link: None,
        }
    }

    pub fn follow(&mut self, link: Link) {
        self.link = Some(link);
    }

    pub fn windows(&self) -> usize {
        self.plots_in_use.len()
    }

    pub fn owns(&self, class: u64) -> bool {
        self.orders.contains_key(&class)
    }

    pub fn is_full(&self) -> bool {
        self.entries_in_use.len() as u64 >= MAX_OBJECTS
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

    /// The smallest class in which `offsets` of a slab, and a page on each side, lie in one slot.
    pub fn shared_class(&self, offsets: &Range<u64>) -> Option<u64> {
        let smallest_slot = SMALLEST_SLOT_BYTES.max(2 * (offsets.end - offsets.start));
        CLASSES.into_iter().find(|&class| {
            let slot = slot_bytes(class);
            let inside =
                !offsets.start.is_multiple_of(slot) && offsets.start / slot == offsets.end / slot;
            inside && (smallest_slot..=SLAB_BYTES).contains(&slot) && self.owns(class)
        })
    }

    /// A window of many slots, where the slot at `offsets` can take an object.
    pub fn shared_window(&mut self, offsets: &Range<u64>) -> Option<u64> {
        let class = self.shared_class(offsets)?;
        let fits = |window| class_of(window) == Some(class);
        let window = self
            .ask(Need::Slab(offsets.clone()), offsets.start, fits)
            .or_else(|| self.free_plot(class, offsets.start))?;
        Some(self.claim_window(window))
    }

    /// A window of `bytes` that is alone in its slot, in one of the smallest `classes` that fit.
    ///
    /// An index that wraps to a negative 32-bit number reaches down by less than its object's size,
    /// and by at most [`WRAP_BYTES`]. So much stays unmapped below the window.
    pub fn lone_window(&mut self, bytes: u64, classes: usize) -> Option<u64> {
        let below = bytes.min(WRAP_BYTES);
        let needed = below + bytes + HUGE_PAGE_BYTES;
        let mut classes = CLASSES
            .filter(|&class| slot_bytes(class) >= needed)
            .take(classes);
        let fits = |window| classes.clone().any(|class| class_of(window) == Some(class));
        let window = self.ask(Need::Alone { bytes }, 0, fits).or_else(|| {
            let (class, slot) =
                classes.find_map(|class| Some((class, self.free_plot(class, 0)?)))?;
            let spare_steps = (slot_bytes(class) - needed) / HUGE_PAGE_BYTES;
            Some(slot + below + self.rng.random_range(0..=spare_steps) * HUGE_PAGE_BYTES)
        })?;
        Some(self.claim_window(window))
    }

    /// Keeps the plot of `window` from being drawn.
    pub fn claim_window(&mut self, window: u64) -> u64 {
        self.plots_in_use.insert(plot_of(window));
        if let Some(link) = &self.link {
            link.opened(window);
        }
        window
    }

    /// Lets the plot of a closed window be drawn again, when its turn comes round.
    pub fn release_window(&mut self, window: u64) {
        self.plots_in_use.remove(&plot_of(window));
        if let Some(link) = &self.link {
            link.closed(window);
        }
    }

    /// The worker's choice, if there is one that can be used. The worker does not know of views.
    fn ask(&self, need: Need, offset: u64, fits: impl Fn(u64) -> bool) -> Option<u64> {
        let window = self.link.as_ref()?.draw(need)?;
        (fits(window) && self.is_free(plot_of(window), offset)).then_some(window)
    }

    fn is_free(&self, plot: u64, offset: u64) -> bool {
        self.entry_is_free(plot + offset) && !self.plots_in_use.contains(&plot)
    }

    fn free_plot(&mut self, class: u64, offset: u64) -> Option<u64> {
        for _ in 0..self.orders.get(&class)?.period().min(MAX_DRAWS) {
            let plot =
                (class << CLASS_SHIFT) + self.orders.get_mut(&class)?.draw() * plot_bytes(class);
            if self.is_free(plot, offset) {
                return Some(plot);
            }
        }
        None
    }
}
