//! The optimiser: which checks can go, because their accesses are shown to be legal.
//!
//! Addresses become polynomials ([`symbolic`]) and guards become facts ([`guards`], [`induction`]).
//! The [`solver`] turns these into bounds that mention only what a test can know. The test is made
//! here for good, by the host at a launch ([`proof`]), or by a thread before a loop ([`hoist`]).

mod atoms;
mod bits;
mod choices;
mod copying;
mod cyclic;
mod eliminate;
mod extent;
mod facts;
mod geometric;
mod guards;
mod hoist;
mod induction;
mod interval;
mod operations;
mod poly;
mod program;
mod proof;
mod ring;
mod simplify;
mod solver;
mod symbolic;
mod walk;
mod witness;
mod wrapping;

pub use atoms::Input;
pub use copying::Agreement;
pub use hoist::{Gate, Hoist, Stretch, hoist};
pub use program::{Function, Program};
pub use proof::{Proof, Ranges, Tier, Verdict};

use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::flow::{BlockId, Flow};

/// The solver's work for each instruction, which takes about as long as assembling it.
const WORK_PER_INSTRUCTION: usize = 40;
/// Further work for a function, since a short kernel can pose a hard problem; and for a module.
const WORK_PER_FUNCTION: usize = 100_000;
const WORK_PER_MODULE: usize = 3_000_000;
/// An access one loop deeper counts for this many, down to a depth at which sums cannot overflow.
const TRIPS: u64 = 8;
const MAX_COUNTED_LOOPS: usize = 8;

/// The solver's budget for a function, which keeps the time linear in the input.
fn fuel(analysis: &Analysis<'_, '_>) -> usize {
    let share = WORK_PER_MODULE / analysis.module.functions.len().max(1);
    WORK_PER_INSTRUCTION * analysis.body.instructions.len() + share.min(WORK_PER_FUNCTION)
}

/// A guess at how often a block runs.
fn frequency(flow: &Flow, block: BlockId) -> u64 {
    flow.loops
        .around(block)
        .take(MAX_COUNTED_LOOPS)
        .fold(1, |runs, _| runs * TRIPS)
}

/// A guess at how often these accesses run, all together.
fn traffic(analysis: &Analysis<'_, '_>, accesses: impl IntoIterator<Item = AccessId>) -> u64 {
    let block = |access| analysis.flow.cfg.block_of(analysis.accesses[access].inst);
    accesses
        .into_iter()
        .map(|access| frequency(&analysis.flow, block(access)))
        .sum()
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
