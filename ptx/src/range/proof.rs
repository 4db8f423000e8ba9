//! Finds the accesses that are legal at every launch, and those that the host can show to be.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::atoms::{Atoms, Definition};
use super::extent::{Extent, Span};
use super::poly::Poly;
use super::program::{LaunchValue, Program};
use super::symbolic::{Scope, Symbolic, Unique};
use super::traffic;
use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::flow::ValueId;
use crate::ir::{StateSpace, Variable};
use crate::roots::Root;
use crate::{Launch, Resolved};

/// A list of more conditions than this is worth shortening, at the price of failing a negative stride.
const FEW_CONDITIONS: usize = 24;
/// How many of the conditions kept so far each further one is compared with.
const MAX_RIVALS: usize = 48;
/// How many choices between pointers, one behind the other, are followed.
const MAX_MERGES: u32 = 2;
/// What a block's shared memory starts at a multiple of.
const MAX_SHARED_ALIGNMENT: u64 = 16;
/// A variant should remove one check for this many that it leaves.
const WORTHWHILE: u64 = 6;
/// A kernel of more instructions takes long to compile, and gets no proved variant that gains little.
const LONG_KERNEL: usize = 500;

/// How sure it is that a correct program passes the proof for an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Tier {
    /// The proof sees all that restricts the address.
    Certain,
    /// The program may rely on more: on its data, or on a guard that the proof does not follow.
    Speculative,
}

/// The test that the host makes at each launch of one kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proof {
    tiers: Vec<Tier>,
    program: Program<LaunchValue>,
    /// For [`Proof::is_unbiased`].
    witnesses: BTreeMap<u32, Program<LaunchValue>>,
}

impl Proof {
    /// The tiers that have accesses, in order.
    pub fn tiers(&self) -> &[Tier] {
        &self.tiers
    }

    /// The last tier such that its accesses, and those of the tiers before it, are all legal.
    pub fn best(
        &self,
        launch: &Launch<'_>,
        resolve: &mut dyn FnMut(u64) -> Resolved,
    ) -> Option<Tier> {
        self.tiers
            .get(self.program.run(launch, resolve).checked_sub(1)?)
            .copied()
    }

    /// Whether the launch is sure to use the very byte that its parameter at `offset` points to.
    pub fn is_unbiased(&self, launch: &Launch<'_>, offset: u32) -> bool {
        let passes = |test: &Program<_>| test.run(launch, &mut |_| Resolved::Unknown) == 1;
        self.witnesses.get(&offset).is_some_and(passes)
    }

    /// The steps that a test takes.
    pub fn cost(&self) -> usize {
        self.program.len()
    }
}

/// When an access needs no check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    /// It always needs one.
    #[default]
    Unproved,
    /// It is in bounds and aligned at every launch.
    Safe,
    /// It is at a launch that passes this tier.
    Provable(Tier),
}

/// What is known about the accesses of one function.
#[derive(Clone, Debug, Default)]
pub struct Ranges {
    verdicts: Vec<Verdict>,
    /// The test for the provable ones, if there are any.
    pub proof: Option<Proof>,
}

/// What the proof asks for one access.
struct Claim {
    access: AccessId,
    tier: Tier,
    /// Negative only if the access never happens.
    live: Poly,
    conditions: Vec<Poly>,
}

impl Ranges {
    /// Analyses a function.
    pub fn new(analysis: &Analysis<'_, '_>) -> Self {
        let params = analysis.function.param_layout();
        let mut verdicts = vec![Verdict::Unproved; analysis.accesses.list.len()];
        if !super::is_reducible(&analysis.flow) {
            return Self {
                verdicts,
                proof: None,
            };
        }
        let mut symbolic = Symbolic::new(analysis, Scope::Launch(&params), super::fuel(analysis));
        // Where the budget or the length of the test runs out, the busiest accesses come first.
        let mut accesses: Vec<_> = analysis
            .flow
            .cfg
            .instructions()
            .flat_map(|inst| analysis.accesses.of(inst))
            .collect();
        accesses.sort_by_cached_key(|&access| Reverse(traffic(analysis, [access])));
        // With this directive the host counts clusters, and the kernel blocks.
        let sees_launch = analysis.function.is_kernel
            && analysis.function.directive("blocksareclusters").is_none();
        let (mut claims, mut unproved) = (Vec::new(), 0);
        for access in accesses {
            match symbolic.claim(access) {
                Some(claim) if claim.conditions.is_empty() => {
                    verdicts[access.index()] = Verdict::Safe
                }
                Some(claim) if sees_launch => claims.push(claim),
                _ => unproved += traffic(analysis, [access]),
            }
        }
        keep_worthwhile(analysis, &mut claims, unproved);
        let mut proof = None;
        while proof.is_none() && !claims.is_empty() {
            proof = symbolic.proof(&claims);
            if proof.is_none() {
                claims.truncate(claims.len() * 2 / 3);
            }
        }
        for claim in claims {
            verdicts[claim.access.index()] = Verdict::Provable(claim.tier);
        }
        Self { verdicts, proof }
    }

    /// When an access needs no check.
    pub fn of(&self, access: AccessId) -> Verdict {
        self.verdicts[access.index()]
    }

    /// Whether an access needs a check in the variant for launches that pass `tier`, or for any.
    pub fn needs_check(&self, access: AccessId, tier: Option<Tier>) -> bool {
        match self.of(access) {
            Verdict::Unproved => true,
            Verdict::Safe => false,
            Verdict::Provable(own) => Some(own) > tier,
        }
    }
}

/// An access's object, relative to a point that its address is measured from.
struct Object {
    /// The address of that point.
    origin: Poly,
    start: Poly,
    end: Poly,
    /// The size is the same at every launch.
    is_fixed: bool,
    /// Congruent to `origin` modulo the access's alignment.
    phase: Poly,
}

impl Symbolic<'_> {
    fn object(&mut self, id: AccessId, root: Root) -> Option<Object> {
        let Analysis {
            module,
            function,
            body,
            accesses,
            ..
        } = self.analysis;
        let access = &accesses[id];
        let is_wide = access
            .base
            .register()
            .is_none_or(|register| body[register].ty.bits == 64);
        match root {
            Root::Param { offset, .. }
                if is_wide && matches!(access.space, StateSpace::Global | StateSpace::Generic) =>
            {
                let origin = self.launch_value(LaunchValue::Param {
                    offset,
                    bytes: 8,
                    signed: true,
                });
                let [start, end] = [LaunchValue::Start(offset), LaunchValue::End(offset)]
                    .map(|edge| self.launch_value(edge) - &origin);
                Some(Object {
                    phase: origin.clone(),
                    origin,
                    start,
                    end,
                    is_fixed: false,
                })
            }
            Root::Variable {
                symbol,
                space,
                offset,
                size,
            } => {
                let declared = module.variable(function, symbol)?.align;
                let align = u64::from(access.align);
                (declared >= align
                    || (space == StateSpace::Shared && self.shared_alignment() >= align))
                    .then_some(())?;
                let mut origin = self.unique(Unique::Symbol(symbol));
                match (access.space, space) {
                    (StateSpace::Generic | StateSpace::Global, _) if !is_wide => return None,
                    (StateSpace::Generic, StateSpace::Global)
                    | (StateSpace::SharedCluster, StateSpace::Shared) => {}
                    (StateSpace::Generic, _) if access.base.register().is_some() => {
                        origin = origin + self.unique(Unique::Window(space))
                    }
                    (StateSpace::Generic, _) => {}
                    (named, _) if named == space => {}
                    _ => return None,
                }
                let start = Poly::from(i64::try_from(offset).ok()?);
                let end = match size {
                    Some(size) => &start + i64::try_from(size).ok()?,
                    None => self.launch_value(LaunchValue::DynamicShared),
                };
                Some(Object {
                    origin,
                    start,
                    end,
                    is_fixed: size.is_some(),
                    phase: Poly::ZERO,
                })
            }
            _ => None,
        }
    }

    /// What every shared variable of a kernel starts at a multiple of, whatever it is declared with.
    /// Programs count on that to move arrays of `float` as `float4`: variables are packed, so they
    /// keep any alignment that all their sizes have.
    fn shared_alignment(&mut self) -> u64 {
        let Analysis {
            module,
            function,
            body,
            ..
        } = self.analysis;
        *self.shared_alignment.get_or_insert_with(|| {
            // A function that it calls may bring more variables.
            if !function.is_kernel
                || body
                    .instructions
                    .iter()
                    .any(|instruction| instruction.opcode == "call")
            {
                return 1;
            }
            let own = Variable::shared_size_bits(&body.variables);
            let sizes = MAX_SHARED_ALIGNMENT | module.shared_size_bits | own;
            1 << sizes.trailing_zeros()
        })
    }

    fn claim(&mut self, id: AccessId) -> Option<Claim> {
        let root = self.analysis.roots.of(id)?.root;
        if !matches!(
            root,
            Root::Param { .. } | Root::Variable { .. } | Root::Merge { .. }
        ) {
            return None;
        }
        let extent = self.extent(id)?;
        let live = self.solver.liveness(&extent.context.facts);
        let mut claim = Claim {
            access: id,
            tier: Tier::Certain,
            live,
            conditions: Vec::new(),
        };
        // An unrolled loop may have a part that no launch can reach.
        match extent
            .context
            .facts
            .iter()
            .find(|fact| fact.poly.as_constant().is_some_and(|constant| constant < 0))
        {
            Some(absurd) => {
                (claim.live, claim.conditions) = (Poly::ZERO, absurd.needs.conditions().to_vec())
            }
            None => self.add_conditions(&mut claim, &extent, root, MAX_MERGES)?,
        }
        Some(claim)
    }

    /// Adds what keeps an access inside the object of `root`.
    fn add_conditions(
        &mut self,
        claim: &mut Claim,
        extent: &Extent,
        root: Root,
        merges: u32,
    ) -> Option<()> {
        if let Root::Merge { value, .. } = root {
            return self.add_merge_conditions(claim, extent, value, merges.checked_sub(1)?);
        }
        let object = self.object(claim.access, root)?;
        let offset = &extent.address.poly - &object.origin;
        let Span {
            first,
            end,
            mut conditions,
            is_doubtful,
        } = self.span(
            claim.access,
            extent,
            &offset,
            &object.phase,
            object.is_fixed,
        )?;
        conditions.extend([first - object.start, object.end - end]);
        let atoms = self.atoms();
        conditions.retain(|condition| !atoms.is_natural(condition));
        let is_possible =
            |condition: &Poly| atoms.is_known(condition) && atoms.range(condition).high >= 0;
        conditions.iter().all(is_possible).then_some(())?;
        claim.conditions.append(&mut conditions);
        claim.tier = claim.tier.max(if is_doubtful {
            Tier::Speculative
        } else {
            Tier::Certain
        });
        Some(())
    }

    /// The same for a pointer that is one of several, each with its own object.
    fn add_merge_conditions(
        &mut self,
        claim: &mut Claim,
        extent: &Extent,
        merge: ValueId,
        merges: u32,
    ) -> Option<()> {
        let (roots, alternatives) = (
            self.analysis.roots.merge_inputs(merge),
            self.alternatives(merge)?,
        );
        let pointer = self.value(merge);
        let bits = self.analysis.body[self.analysis.accesses[claim.access].base.register()?]
            .ty
            .bits;
        (roots.len() == alternatives.len() && self.bits(merge) >= bits).then_some(())?;
        for (root, (alternative, facts)) in roots.iter().zip(alternatives) {
            let mut extent = extent.clone();
            extent.address = extent.address.minus(&pointer).plus(&alternative);
            Rc::make_mut(&mut extent.context)
                .facts
                .extend_from_slice(&facts);
            let mut own = Claim {
                conditions: Vec::new(),
                live: self.solver.liveness(&facts),
                ..*claim
            };
            self.add_conditions(&mut own, &extent, (*root)?, merges)?;
            let met = self.atoms().all(own.conditions);
            claim.conditions.extend(
                Some(self.atoms().when(&own.live, &met, &Poly::ZERO)).filter(|met| !met.is_zero()),
            );
            claim.tier = own.tier;
        }
        Some(())
    }

    /// The test for `claims`, unless it would be too long.
    fn proof(&mut self, claims: &[Claim]) -> Option<Proof> {
        let mut groups = BTreeMap::<Tier, BTreeMap<&Poly, Vec<Poly>>>::new();
        for claim in claims {
            groups
                .entry(claim.tier)
                .or_default()
                .entry(&claim.live)
                .or_default()
                .extend_from_slice(&claim.conditions);
        }
        let tiers = groups.keys().copied().collect();
        let atoms = &mut self.solver.atoms;
        let mut outputs = Vec::new();
        for group in groups.into_values() {
            let mut parts = Vec::new();
            for (live, conditions) in group {
                let conditions = strongest(atoms, conditions);
                let met = atoms.all(conditions);
                parts.push(atoms.when(live, &met, &Poly::ZERO));
            }
            outputs.push(atoms.all(parts));
        }
        Some(Proof {
            tiers,
            program: Program::compile(atoms, &outputs)?,
            witnesses: self.witnesses(),
        })
    }
}

/// Conditions that imply all of `conditions`. Of the rows of an unrolled loop, only the outermost remain.
fn strongest(atoms: &Atoms, mut conditions: Vec<Poly>) -> Vec<Poly> {
    conditions.sort_unstable();
    conditions.dedup();
    if conditions.len() <= FEW_CONDITIONS {
        return conditions;
    }
    let (mut kept, mut strides) = (Vec::<Poly>::new(), Vec::new());
    // Whether `excess` is not negative, given that one argument is not.
    let mut is_slack = |excess: Poly| {
        let mut signed: Vec<_> = excess
            .atoms()
            .filter(|&atom| atoms[atom].range.low < 0)
            .collect();
        signed.dedup();
        let is_stride = |&atom| {
            matches!(
                atoms[atom].definition,
                Definition::Launch(LaunchValue::Param { .. })
            )
        };
        let slack = !excess.is_lost()
            && signed.len() <= 1
            && signed.iter().all(is_stride)
            && excess.terms().iter().all(|term| term.1 > 0);
        if slack {
            strides.extend(signed.into_iter().map(Poly::from));
        }
        slack
    };
    for condition in conditions {
        // Conditions that are alike in all but a multiple of a stride have the same atoms, and sort together.
        let mut rivals = kept.split_off(kept.len().saturating_sub(MAX_RIVALS));
        let is_alike = |other: &Poly| other.terms().first() == condition.terms().first();
        if !rivals
            .iter()
            .any(|other| is_alike(other) && is_slack(&condition - other))
        {
            rivals.retain(|other| !(is_alike(other) && is_slack(other - &condition)));
            rivals.push(condition);
        }
        kept.append(&mut rivals);
    }
    kept.append(&mut strides);
    kept
}

/// Sorts claims, which come busiest first, by tier, and leaves only those tiers that are worth a copy of the kernel.
fn keep_worthwhile(analysis: &Analysis<'_, '_>, claims: &mut Vec<Claim>, unproved: u64) {
    claims.sort_by_key(|claim| claim.tier);
    let count = claims.partition_point(|claim| claim.tier == Tier::Certain);
    let weigh = |claims: &[Claim]| traffic(analysis, claims.iter().map(|claim| claim.access));
    // A few doubtful accesses outside the busiest loops should not put those inside at risk.
    let busiest = claims.get(count..=count).map_or(0, weigh);
    let busy = count
        + claims[count..].partition_point(|claim| traffic(analysis, [claim.access]) == busiest);
    if weigh(&claims[busy..]) * WORTHWHILE < weigh(&claims[count..busy]) {
        claims.truncate(busy);
    }
    let [firm, speculative] = [&claims[..count], &claims[count..]].map(weigh);
    if analysis.body.instructions.len() > LONG_KERNEL
        && (firm + speculative) * WORTHWHILE < unproved
    {
        claims.clear();
    } else if firm > 0 && speculative * WORTHWHILE < unproved {
        claims.truncate(count);
    } else if firm * WORTHWHILE < speculative {
        claims
            .iter_mut()
            .for_each(|claim| claim.tier = Tier::Speculative);
    }
}
