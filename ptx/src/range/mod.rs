//! The optimiser: which checks can go, because their accesses are shown to be legal.
//!
//! Addresses become polynomials ([`symbolic`]) and guards become facts ([`guards`], [`induction`]).
//! The [`solver`] turns these into bounds that mention only what a test can know. The test is made
//! here for good, by the host at a launch ([`proof`]), or by a thread before a loop ([`hoist`]).

mod atoms;
mod bits;
mod choices;
mod copying;
mod eliminate;
mod extent;
mod facts;
mod guards;
mod hoist;
mod induction;
mod interval;
mod operations;
mod orbit;
mod poly;
mod program;
mod proof;
mod ring;
mod solver;
mod symbolic;
mod wrapping;

pub use atoms::Input;
pub use copying::Agreement;
pub use hoist::{Gate, Hoist, Stretch, hoist};
pub use program::{Function, Program};
pub use proof::{Proof, Ranges, Tier, Verdict};

use crate::flow::Flow;

/// The solver's steps for so many instructions, which keeps the time linear in the input.
fn fuel(instructions: usize) -> usize {
    2000 + 2 * instructions
}

/// Whether every cycle is a loop with one entry. Only then does an atom stand for one value at a time.
fn is_reducible(flow: &Flow) -> bool {
    let mut seen = vec![false; flow.cfg.blocks.len()];
    flow.cfg.order.iter().all(|&block| {
        seen[block.index()] = true;
        flow.cfg[block]
            .successors
            .iter()
            .all(|&to| !seen[to.index()] || flow.dominators.dominates(to, block))
    })
}

/// The index of `item` in `list`, where it is added if need be.
fn position<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter()
        .position(|other| *other == item)
        .unwrap_or_else(|| {
            list.push(item);
            list.len() - 1
        })
}
