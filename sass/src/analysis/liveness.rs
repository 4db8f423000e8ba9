//! Which predicates hold a value that is still needed.

use super::Blocks;
use crate::isa::{Flow, Instruction};

/// For each instruction, a bit for each predicate that is live before it.
pub fn live_predicates(code: &[Instruction], blocks: &Blocks) -> Vec<u8> {
    let mut live = vec![0; code.len()];
    // What any caller needs after its call.
    let mut at_return = 0;
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for block in blocks.0.iter().rev() {
            let at_start = |block: usize| live[blocks.0[block].instructions.start];
            let mut now = block.successors.iter().fold(0, |all, &next| all | at_start(next));
            let last = block.instructions.end - 1;
            match (block.callee, code[last].flow(last)) {
                (Some(_), _) | (_, Flow::IndirectCall) => {
                    changed |= now & !at_return != 0;
                    at_return |= now;
                    now |= block.callee.map_or(0, at_start);
                }
                (None, Flow::Return) => now |= at_return,
                _ => {}
            }
            for index in block.instructions.clone().rev() {
                let instruction = &code[index];
                if !instruction.is_guarded() {
                    now &= !instruction.writes.predicates();
                }
                now |= instruction.reads.predicates();
                changed |= std::mem::replace(&mut live[index], now) != now;
            }
        }
    }
    live
}
