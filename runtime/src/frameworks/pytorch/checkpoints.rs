//! Follows PyTorch when it sets a graph's pool back to an earlier state.

use gpusafe_memory::heap::Loan;
use rustc_hash::FxHashMap;

use super::bridge::torch;
use crate::memory::Memory;

/// Remembers the tensors that are live in pools, under PyTorch's `name` for its own record.
pub fn save(memory: &Memory, name: usize) {
    let loans = memory.with_heap(|heap| heap.permanent_loans());
    let checkpoints = &mut torch().books.lock().checkpoints;
    // Those of pools that are gone are of no more use.
    let objects = memory.objects.read();
    checkpoints.retain(|_, loans| {
        (loans.iter()).any(|(address, _)| {
            objects
                .owner(*address)
                .is_some_and(|object| object.is_live())
        })
    });
    checkpoints.insert(name, loans);
}

/// Turns the blocks that PyTorch has `freed` and `taken` for a checkpoint into the addresses that the
/// program knows.
pub fn restore<'a>(
    memory: &Memory,
    name: usize,
    freed: impl Iterator<Item = &'a mut u64>,
    taken: impl Iterator<Item = &'a mut u64>,
) {
    let saved = torch().books.lock().checkpoints.get(&name).cloned();
    let (ended, revived) = memory.with_heap(|heap| {
        let ended = translate(freed, heap.permanent_loans());
        let revived = translate(taken, saved.unwrap_or_default());
        for &(address, _) in &ended {
            heap.take_back(address, Default::default());
        }
        for (address, loan) in &revived {
            heap.renew(*address, loan.clone());
        }
        (ended, revived)
    });
    let mut books = torch().books.lock();
    for (_, loan) in ended {
        books.ledger(loan.device).freed(loan.size, loan.requested());
    }
    for (_, loan) in revived {
        books
            .ledger(loan.device)
            .allocated(loan.size, loan.requested());
    }
}

/// Replaces each of `blocks` with the address of its tensor among `loans`, and gives those tensors.
fn translate<'a>(
    blocks: impl Iterator<Item = &'a mut u64>,
    loans: Vec<(u64, Loan)>,
) -> Vec<(u64, Loan)> {
    let mut by_block: FxHashMap<u64, _> = loans
        .into_iter()
        .map(|known| (known.1.block.start, known))
        .collect();
    blocks
        .filter_map(|block| {
            by_block
                .remove(block)
                .inspect(|(address, _)| *block = *address)
        })
        .collect()
}
