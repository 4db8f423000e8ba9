//! Finds where a compiler that is out of registers swaps two by three `XOR`s.

use rustc_hash::FxHashMap;

use super::Blocks;
use crate::isa::{Instruction, Operand, Register, op};

/// The register that `instruction` changes by `XOR` with another, and that other.
fn xor(instruction: &Instruction) -> Option<(Register, Register)> {
    let is_xor = instruction.opcode() == op::LOP3
        && instruction.word.small(72, 8) == super::transfer::XOR
        && !instruction.is_guarded();
    match (
        instruction.result().filter(|_| is_xor)?.0,
        instruction.sources(),
    ) {
        (own, [Operand::Register(a), Operand::Register(b), _])
            if a != b && (own == a || own == b) =>
        {
            Some((own, if own == a { b } else { a }))
        }
        _ => None,
    }
}

/// For the middle instruction of each swap its registers, and None for the other two.
pub fn find(
    code: &[Instruction],
    blocks: &Blocks,
) -> FxHashMap<usize, Option<(Register, Register)>> {
    let mut swaps = FxHashMap::default();
    for block in &blocks.0 {
        for first in block.instructions.clone() {
            let Some((a, b)) = xor(&code[first]).filter(|_| !swaps.contains_key(&first)) else {
                continue;
            };
            let mut later = (first + 1..block.instructions.end)
                .filter(|&at| code[at].writes.contains(a) || code[at].writes.contains(b));
            if let Some(middle) = later.next().filter(|&at| xor(&code[at]) == Some((b, a)))
                && let Some(last) = later.next().filter(|&at| xor(&code[at]) == Some((a, b)))
            {
                swaps.extend([(first, None), (middle, Some((a, b))), (last, None)]);
            }
        }
    }
    swaps
}
