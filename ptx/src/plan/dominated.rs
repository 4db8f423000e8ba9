//! Finds checks that an earlier one makes needless.
//!
//! A thread that has come past a halting check knows that those bytes are legal. That is not so
//! for a check whose cold path comes back, since it may have left a bad access out.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::effect::Effect;
use super::{Finality, Subject};
use crate::access::{Access, AccessId, Condition, Length};

/// The most earlier checks of one address that are tried.
const MAX_CANDIDATES: usize = 8;

/// Those of the `checked` accesses whose bytes a halting check has passed on every path to them.
pub fn dominated(
    subject: &Subject<'_, '_>,
    checked: &[bool],
    finality: &Finality,
) -> Vec<AccessId> {
    let analysis = &subject.analysis;
    let (accesses, flow) = (&analysis.accesses, &analysis.flow);
    let check = |id: AccessId| {
        subject.treatments[id.index()]
            .check()
            .filter(|_| checked[id.index()])
    };
    let mut passed = FxHashMap::<_, SmallVec<[&Access<'_>; 2]>>::default();
    let mut found = Vec::new();
    for inst in flow.cfg.instructions() {
        let (block, instruction) = (flow.cfg.block_of(inst), &analysis.body[inst]);
        let checks = || {
            accesses
                .of(inst)
                .filter_map(|id| Some((id, &accesses[id], check(id)?)))
        };
        if subject.after_free[block.index()]
            || !checks().all(|(_, access, check)| finality.is_final(analysis, access, check))
        {
            continue;
        }
        // A load without a check might be moved above the earlier check of its own block.
        let may_move = matches!(Effect::of(instruction), Effect::Load(_));
        for (id, access, check) in checks().filter(|(.., check)| check.base.is_some()) {
            let covers = |earlier: &&Access<'_>| {
                let long_enough = access.length.limit().is_some()
                    && earlier.length.limit() >= access.length.limit();
                let stays_ahead = !may_move || flow.cfg.block_of(earlier.inst) != block;
                long_enough
                    && earlier.align >= access.align
                    && stays_ahead
                    && flow.precedes(earlier.inst, inst)
            };
            let earlier = passed
                .entry((check.root, check.base, check.offset, access.space))
                .or_default();
            if earlier.iter().rev().take(MAX_CANDIDATES).any(covers) {
                found.push(id);
            } else if instruction.guard.is_none()
                && access.condition == Condition::Always
                && matches!(access.length, Length::Fixed(_))
            {
                earlier.push(access);
            }
        }
    }
    found
}
