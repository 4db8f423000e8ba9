//! The allocator's promises, checked against a model of the page tables.

mod contents;
mod cost;
mod failure;
mod model;
mod placement;
mod service;
mod views;

use gpusafe_mmu::{Allocator, Gpu, Placement, Policy, Request};
use model::Model;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const GPU: Gpu = Gpu {
    ordinal: 0,
    uuid: [0; 16],
};
const OTHER_GPU: Gpu = Gpu {
    ordinal: 1,
    uuid: [1; 16],
};

/// An allocator and the model that it acts on.
struct Rig {
    allocator: Allocator<Model>,
    model: Model,
}

impl Rig {
    fn new() -> Self {
        Self::on(Model::default(), Policy::default())
    }

    fn on(model: Model, policy: Policy) -> Self {
        let (tables, rng) = (Box::new(model.clone()), StdRng::seed_from_u64(1));
        Self {
            allocator: Allocator::with_page_tables(model.clone(), policy, Ok(tables), rng),
            model,
        }
    }

    fn place(&mut self, size: u64) -> Placement {
        self.allocator.allocate(GPU, Request::new(size)).unwrap()
    }

    fn place_many(&mut self, count: usize, size: u64) -> Vec<Placement> {
        (0..count).map(|_| self.place(size)).collect()
    }

    fn is_mapped(&self, address: u64) -> bool {
        self.model.state().translate(address).is_some()
    }

    /// Frees `objects`, and expects that to leave nothing behind.
    fn finish(mut self, objects: impl IntoIterator<Item = Placement>) {
        for object in objects {
            self.allocator.free(object.base).unwrap();
        }
        self.allocator.trim(GPU.ordinal);
        self.allocator.trim(OTHER_GPU.ordinal);
        assert!(self.model.state().holds_nothing());
        assert_eq!(self.allocator.statistics(), Default::default());
    }
}

/// A size up to `1 << bits`, with every magnitude as likely as any other.
fn any_size(rng: &mut StdRng, bits: u32) -> u64 {
    let magnitude = 1 << rng.random_range(0..=bits);
    if rng.random_ratio(1, 4) {
        magnitude
    } else {
        rng.random_range(1..=magnitude)
    }
}
