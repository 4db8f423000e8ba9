//! Which registers hold a value that is still needed, and which an instruction may still be using.

use super::{Blocks, limit_passes};
use crate::Refusal;
use crate::isa::{Flow, Instruction, RZ, Register, RegisterSet, Timing, op};

fn general() -> RegisterSet {
    (0..RZ).map(Register::General).collect()
}

/// For each instruction, the registers that are live before it.
pub fn live(code: &[Instruction], blocks: &Blocks) -> Result<Vec<RegisterSet>, Refusal> {
    let mut live = vec![RegisterSet::default(); code.len()];
    // What any caller needs after its call.
    let mut at_return = RegisterSet::default();
    let (mut changed, mut passes) = (true, 0);
    while std::mem::take(&mut changed) {
        passes += 1;
        limit_passes(passes)?;
        for block in blocks.0.iter().rev() {
            let at_start = |block: usize| live[blocks.0[block].instructions.start];
            let mut now = block
                .successors
                .iter()
                .fold(RegisterSet::default(), |all, &next| all | at_start(next));
            let last = block.instructions.end - 1;
            match (block.callee, code[last].flow(last)) {
                (Some(_), _) | (_, Flow::IndirectCall) => {
                    changed |= !(now - at_return).is_empty();
                    at_return |= now;
                    now |= block.callee.map_or_else(general, at_start);
                }
                (None, Flow::Return) => now |= at_return,
                _ => {}
            }
            for index in block.instructions.clone().rev() {
                let instruction = &code[index];
                if !instruction.is_guarded() {
                    now = now - instruction.sure_writes();
                }
                now |= instruction.reads;
                changed |= std::mem::replace(&mut live[index], now) != now;
            }
        }
    }
    Ok(live)
}

/// The registers in use until each scoreboard is waited for, and last those that no scoreboard frees.
type InUse = [RegisterSet; UNTRACKED + 1];
const UNTRACKED: usize = 6;

/// For each instruction, the general registers that cannot be written before it without waiting for
/// a scoreboard. The compiler has waited for those that it has written by arithmetic since. Where
/// many free registers are needed, it pays to `follow_waits` too.
pub fn busy(
    code: &[Instruction],
    blocks: &Blocks,
    follow_waits: bool,
) -> Result<Vec<RegisterSet>, Refusal> {
    let mut busy = vec![RegisterSet::default(); code.len()];
    let mut at_start: Vec<Option<InUse>> = vec![None; blocks.0.len()];
    let mut first = InUse::default();
    if !follow_waits {
        first[UNTRACKED] = general();
    }
    at_start[0] = Some(first);
    let (mut changed, mut passes) = (true, 0);
    while std::mem::take(&mut changed) {
        passes += 1;
        limit_passes(passes)?;
        for (number, block) in blocks.0.iter().enumerate() {
            let Some(mut now) = at_start[number] else {
                continue;
            };
            for index in block.instructions.clone() {
                busy[index] = now
                    .into_iter()
                    .fold(RegisterSet::default(), |all, set| all | set);
                issue(&code[index], &mut now, follow_waits);
            }
            for &next in block.successors.iter().chain(&block.callee) {
                let before = at_start[next].unwrap_or_default();
                let merged = Some(std::array::from_fn(|board| before[board] | now[board]));
                changed |= std::mem::replace(&mut at_start[next], merged) != merged;
            }
        }
    }
    for (block, _) in blocks
        .0
        .iter()
        .zip(at_start)
        .filter(|(_, state)| state.is_none())
    {
        busy[block.instructions.clone()].fill(general());
    }
    Ok(busy)
}

fn issue(instruction: &Instruction, now: &mut InUse, follow_waits: bool) {
    let word = instruction.word;
    for board in (0..UNTRACKED).filter(|board| word.waits() >> board & 1 == 1) {
        now[board] = RegisterSet::default();
    }
    match (instruction.timing(), instruction.opcode()) {
        // Nothing is known after a call, or once the warp has given registers away.
        (_, op::CALL_ABS | op::CALL_REL | op::USETMAXREG) => now[UNTRACKED] = general(),
        (Timing::Fixed(_), _) if word.read_scoreboard().is_none() && !instruction.is_async() => {
            *now = now.map(|set| set - instruction.sure_writes());
        }
        _ => {
            let board = |own: Option<u8>| {
                own.filter(|_| follow_waits)
                    .map_or(UNTRACKED, usize::from)
                    .min(UNTRACKED)
            };
            now[board(word.write_scoreboard())] |= instruction.writes;
            now[board(word.read_scoreboard().or(word.write_scoreboard()))] |= instruction.reads;
        }
    }
}
