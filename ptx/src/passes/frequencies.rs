//! Tells ptxas that the cold paths which come back are seldom taken.
//!
//! It would else lay them out in line, so that each check that passes is a taken branch, and weigh
//! the registers that they need like those of the hot path.

use super::{Result, call_labels};
use crate::flow::{BlockId, Cfg, Dominators, Loops};
use crate::ir::{At, Body, Edits, FIRST_RAISABLE_VERSION};
use crate::pipeline::Context;

/// The first PTX version with the pragma.
const FREQUENCY_VERSION: (u32, u32) = (9, 0);
/// How many times a block outside loops is said to run for each time that a cold one does.
const HOT: u32 = 1000;
/// The same for each loop around it, up to so many.
const TRIPS: u32 = 8;
const MAX_COUNTED_LOOPS: usize = 5;

pub fn insert(context: &mut Context<'_, '_>) -> Result {
    let version = context.editor.module.version;
    if version < FIRST_RAISABLE_VERSION
        || version.max(context.options.newest_version) < FREQUENCY_VERSION
    {
        return Ok(());
    }
    let mut has_any = false;
    // With such hints, ptxas may serialise the products of a kernel that defers its verdicts.
    for checked in context.checked.iter().filter(|own| !own.traits.defers) {
        context.editor.edit(checked.id, |_, _, body, edits| {
            plan(body, edits);
            has_any |= !edits.is_empty();
        })?;
    }
    if has_any {
        context.editor.module.version = version.max(FREQUENCY_VERSION);
    }
    Ok(())
}

/// Marks the cold blocks, and the hot ones beside and behind them. ptxas places the others better unaided.
fn plan(body: &Body<'_>, edits: &mut Edits<'_>) {
    let labels = call_labels(body);
    if labels.is_empty() {
        return;
    }
    let cfg = Cfg::new(body);
    let dominators = Dominators::new(&cfg);
    let loops = Loops::new(&cfg, &dominators);
    let mut is_cold = vec![false; cfg.blocks.len()];
    for [(_, start), _] in labels.as_chunks().0 {
        is_cold[cfg.block_of(*start).index()] = true;
    }
    for block in cfg.instructions().map(|inst| cfg.block_of(inst)) {
        let parent = dominators.parent(block);
        is_cold[block.index()] |= parent.is_some_and(|parent| is_cold[parent.index()]);
    }
    let is_cold = |block: &BlockId| is_cold[block.index()];
    let has_cold_way = |from: &BlockId| is_cold(from) || cfg[*from].successors.iter().any(is_cold);
    for block in (0..cfg.blocks.len()).map(BlockId::new) {
        let frequency = if is_cold(&block) {
            1
        } else if cfg[block].predecessors.iter().any(has_cold_way) {
            (loops.around(block).take(MAX_COUNTED_LOOPS)).fold(HOT, |runs, _| runs * TRIPS)
        } else {
            continue;
        };
        if let Some(first) = cfg[block].instructions().next() {
            *edits.at(At::Before(first)) = format!(".pragma \"frequency {frequency}\";");
        }
    }
}
