//! Which accesses are compared with the pattern of unwritten memory, and where.
//!
//! A branch behind each load would stop loads from overlapping. So the accesses of a block form
//! batches, each with one branch at its end.

use rustc_hash::FxHashMap;

use super::effect::{Effect, may_alias};
use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::device::unwritten::Match;
use crate::flow::BlockId;
use crate::ir::{InstId, Instruction, Operand, StateSpace};
use crate::roots::Root;

/// The most 32-bit words that a batch compares. All are live until its end.
const MAX_WORDS: u32 = 16;

/// An access whose data is compared with the pattern.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    pub access: AccessId,
    /// The site of its read. None if it only writes.
    pub site: Option<u32>,
    /// Its write, which is another access only in a `cp.async`.
    pub write: Option<AccessId>,
}

/// By their instructions.
pub type Watches = FxHashMap<InstId, Watch>;

impl Watch {
    /// `None` if the thread cannot see the data, or the memory is never filled.
    pub fn new(
        analysis: &Analysis<'_, '_>,
        access: AccessId,
        add_site: impl FnOnce() -> u32,
    ) -> Option<Self> {
        let (inst, cfg) = (analysis.accesses[access].inst, &analysis.flow.cfg);
        let instruction = &analysis.body[inst];
        let (reads, writes) = match instruction.opcode {
            _ if instruction.has("mmio") || instruction.has("bulk") => return None,
            "ld" | "ldu" => (true, false),
            "ldmatrix" if instruction.has("b16") => (true, false),
            "cp" if instruction.operands.len() > 2 => (true, true),
            "st" => (false, true),
            "atom" if instruction.has("exch") => (analysis.uses_results(inst), true),
            "atom" => (
                !instruction.has("b128") || analysis.uses_results(inst),
                true,
            ),
            "red" if !instruction.has("async") => (true, true),
            _ => return None,
        };
        let spaces = [StateSpace::Local, StateSpace::Const, StateSpace::Param];
        let is_never_filled = |root: Root| match root {
            Root::Variable { space, .. } => space != StateSpace::Shared,
            _ => spaces.contains(&root.space()),
        };
        // A copy's source comes after its target.
        let mut own = analysis.accesses.of(inst);
        let first = own.next()?;
        let main = if instruction.opcode == "cp" {
            own.next()?
        } else {
            first
        };
        let is_watched = access == main
            && cfg.is_reachable(cfg.block_of(inst))
            && !spaces.contains(&analysis.accesses[access].space)
            && !(analysis.roots.of(access)).is_some_and(|own| is_never_filled(own.root));
        is_watched.then(|| Self {
            access,
            site: reads.then(add_site),
            write: writes.then_some(first),
        })
    }

    /// Whether the thread needs a load of its own to see the data. `ldmatrix` gives it parts of
    /// other threads' rows, and `cp.async` nothing.
    pub fn needs_load(instruction: &Instruction<'_>) -> bool {
        matches!(instruction.opcode, "ldmatrix" | "cp")
    }
}

/// The instructions of a block before which a batch ends, in order. Another may end with the block.
pub fn batch_ends(analysis: &Analysis<'_, '_>, block: BlockId, watches: &Watches) -> Vec<InstId> {
    let mut ends = Vec::new();
    let (mut matches, mut words, mut loaded) = (0, 0, Vec::new());
    for inst in analysis.flow.cfg[block].instructions() {
        let instruction = &analysis.body[inst];
        let watch = watches.get(&inst);
        let (own_matches, own_words) = watch.map_or((0, 0), |watch| {
            let sides = u32::from(watch.site.is_some()) + u32::from(watch.write.is_some());
            let bytes = analysis.accesses[watch.access].length.limit();
            (sides, bytes.unwrap_or(0).div_ceil(4))
        });
        let is_full = matches + own_matches > Match::MAX || words + own_words > MAX_WORDS;
        if matches > 0 && (is_full || must_follow(instruction, &loaded)) {
            ends.push(inst);
            (matches, words) = (0, 0);
            loaded.clear();
        }
        matches += own_matches;
        words += own_words;
        let load = watch.filter(|own| own.write != Some(own.access) && !instruction.has("nc"));
        loaded.extend(load.map(|own| analysis.accesses[own.access].space));
    }
    ends
}

/// Whether an instruction must wait for the cold path of a batch that has `loaded` from these spaces.
/// That path reads the memory again, and marks stores before another thread may rely on them.
fn must_follow(instruction: &Instruction<'_>, loaded: &[StateSpace]) -> bool {
    let overwrites = |to| loaded.iter().any(|&from| may_alias(to, from));
    let releases = instruction.has("release") || instruction.has("acq_rel");
    match (instruction.opcode, Effect::of(instruction)) {
        // Nothing may come between a call and its arguments, or among products.
        ("st", _) if instruction.space() == StateSpace::Param => true,
        ("wgmma", _) => !instruction.has("mma_async"),
        ("cp", _) if instruction.has("commit_group") && !instruction.has("bulk") => false,
        ("cp", _) if instruction.has("ca") || instruction.has("cg") => {
            overwrites(StateSpace::Shared)
        }
        ("atom" | "red", _) if !releases => overwrites(instruction.space()),
        (_, Effect::Store(space)) => overwrites(space),
        (_, effect) => matches!(effect, Effect::Fence | Effect::Stop),
    }
}

impl Analysis<'_, '_> {
    /// Whether anything reads what an instruction puts in its registers.
    pub fn uses_results(&self, inst: InstId) -> bool {
        let results = self.body[inst]
            .destination()
            .map_or(&[][..], Operand::elements);
        results.iter().any(|result| self.uses_result(inst, result))
    }

    /// Likewise, in this part of its destination.
    pub fn uses_result(&self, inst: InstId, result: &Operand<'_>) -> bool {
        let (&Operand::Register(register) | &Operand::Part(register, _)) = result else {
            return false;
        };
        let ssa = &self.flow.ssa;
        let mut values = (ssa.results(inst)).filter(|&value| ssa[value].register == register);
        let is_returned = (self.function.returns.iter()).any(|own| own.register == Some(register));
        is_returned
            || values
                .any(|value| !ssa.users(value).is_empty() || !ssa.merged_into(value).is_empty())
    }
}
