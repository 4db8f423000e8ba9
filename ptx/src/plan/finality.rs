//! Which failed checks are findings without any second opinion.
//!
//! If the first finding stops the program, the cold path of such a check need not come back. That
//! is much cheaper than one that does: no registers live across it, and the hot path has no join.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Check;
use crate::access::{Access, Length};
use crate::analysis::Analysis;
use crate::ir::Operand;
use crate::roots::Root;

/// The roots whose bounds are beyond doubt.
#[derive(Debug, Default)]
pub struct Finality {
    sure: FxHashSet<Root>,
}

impl Finality {
    /// Picks them out of `roots`. `is_vouched` tells the parameters that the host is sure of.
    pub fn new(
        analysis: &Analysis<'_, '_>,
        roots: &[Root],
        is_vouched: impl Fn(u32) -> bool,
    ) -> Self {
        let mut merged_into: FxHashMap<Root, Vec<Root>> = FxHashMap::default();
        let mut doubtful = Vec::new();
        for &root in roots {
            match root {
                Root::Variable { .. } | Root::SharedWindow => {}
                Root::Param { offset, .. } if is_vouched(offset) => {}
                Root::Merge { value, .. } => {
                    for &input in analysis.roots.merge_inputs(value).iter().flatten() {
                        merged_into.entry(input).or_default().push(root);
                    }
                }
                _ => doubtful.push(root),
            }
        }
        let mut sure: FxHashSet<_> = roots.iter().copied().collect();
        while let Some(root) = doubtful.pop() {
            if sure.remove(&root) {
                doubtful.extend(merged_into.get(&root).into_iter().flatten());
            }
        }
        Self { sure }
    }

    /// Whether an access that fails its fast check is a bug.
    pub fn is_final(
        &self,
        analysis: &Analysis<'_, '_>,
        access: &Access<'_>,
        check: &Check,
    ) -> bool {
        self.sure.contains(&check.root) && !check.ambiguous && is_compared_exactly(analysis, access)
    }
}

/// The fast check takes a copy that is not empty to be full.
fn is_compared_exactly(analysis: &Analysis<'_, '_>, access: &Access<'_>) -> bool {
    let Length::AtMost(register, full) = access.length else {
        return true;
    };
    let ssa = &analysis.flow.ssa;
    let definition = ssa
        .read(access.inst, register)
        .and_then(|length| ssa.defining(length));
    definition
        .map(|inst| &analysis.body[inst])
        .is_some_and(|instruction| {
            let all_or_none = |choice: &Operand<'_>| {
                choice
                    .int()
                    .is_some_and(|bytes| bytes == 0 || bytes == i64::from(full))
            };
            instruction.opcode == "selp"
                && instruction.operands.iter().skip(1).take(2).all(all_or_none)
        })
}
