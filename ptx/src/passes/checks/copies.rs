//! Chooses the copies of each function, and has them written.

use gpusafe_plan::name_in_module;

use super::survey::Survey;
use crate::analysis::Analysis;
use crate::device::Library;
use crate::device::shared::Listing;
use crate::emit::{Version, Written};
use crate::ir::{FuncId, Function, StateSpace};
use crate::launch::Layout;
use crate::plan::{ANY_BLOCK_REGISTERS, Arguments, LOCAL_MAXNREG_VERSION, Subject, register_cap};
use crate::range::{self, Tier};
use crate::roots::Root;
use crate::{Counts, Entries, Entry, KernelPlan, Link, Param, Variant};

/// Bytes of parameters that every driver accepts, and that those accept which take more.
const PARAM_BYTES: [u32; 2] = [4096, 32764];

/// What a kernel's plan needs to know about a function that it can reach.
#[derive(Clone, Copy, Default)]
struct Summary {
    counts: Counts,
    uses_table: bool,
    polls: bool,
    reads_afresh: bool,
    /// It has a check in launches without a proof.
    checks: bool,
    /// It must be rewritten even without one, to tag pointers or to use the library.
    changes: bool,
}

/// A function with its checks.
pub struct FunctionCopy {
    pub of: FuncId,
    /// None if it takes the place of the original.
    pub name: Option<String>,
    /// Pointers whose bounds a device function takes.
    pub hidden: usize,
    /// The most registers that it may use.
    pub registers: Option<u32>,
    pub written: Written,
}

/// Collects the copies of a module's functions.
pub(super) struct Rewriter<'r, 'm, 'a> {
    survey: &'r Survey<'m, 'a>,
    link: &'r Link,
    arguments: Arguments,
    library: &'r mut Library,
    pub copies: Vec<FunctionCopy>,
    summaries: Vec<Summary>,
    /// For each kernel, the shared arrays that it lists.
    listings: Vec<Option<Listing<'m, 'a>>>,
}

impl<'r, 'm, 'a> Rewriter<'r, 'm, 'a> {
    pub fn new(
        survey: &'r Survey<'m, 'a>,
        subjects: &[Subject<'m, 'a>],
        link: &'r Link,
        library: &'r mut Library,
    ) -> Self {
        let listing = |(index, function): (usize, &Function<'_>)| {
            let escapes = link
                .shared_escapes
                .get(function.name)
                .filter(|_| survey.wanted[index])?;
            Listing::new(survey.module, &survey.calls, FuncId::new(index), escapes)
        };
        let listings: Vec<_> = survey
            .module
            .functions
            .iter()
            .enumerate()
            .map(listing)
            .collect();
        let serves_others = survey.options.has_neighbours() && !link.shared_escapes.is_empty();
        if serves_others || listings.iter().any(Option::is_some) {
            library.with_shared_lists(survey.module);
        }
        Self {
            survey,
            link,
            listings,
            arguments: Arguments::new(
                survey.module,
                &survey.calls,
                survey.options.has_neighbours(),
                subjects,
            ),
            library,
            copies: Vec::new(),
            summaries: vec![Summary::default(); survey.module.functions.len()],
        }
    }

    /// Rewrites a function under its own name, if anything in it changes.
    pub fn function(&mut self, subject: &Subject<'_, '_>) {
        let Subject { id, analysis, .. } = subject;
        let (function, checked) = (analysis.function, subject.checked(None));
        let hidden = self.arguments.of(*id).len();
        let gains_arguments = self.survey.calls.callees[id.index()]
            .iter()
            .any(|&callee| !self.arguments.of(callee).is_empty());
        let uses_heap = analysis
            .body
            .iter()
            .any(|(inst, _)| analysis.heap_call(inst).is_some());
        let uses_library = uses_heap
            || (self.survey.wanted[id.index()] && analysis.asserts())
            || !subject.watches.is_empty()
            || !subject.filled.is_empty();
        self.summaries[id.index()] = Summary {
            counts: subject.counts(),
            uses_table: false,
            polls: analysis.polls(),
            reads_afresh: analysis.fresh_reads().next().is_some(),
            checks: checked.contains(&true),
            changes: uses_library || self.link.exposed.contains(function.name),
        };
        if function.is_kernel
            && matches!(
                self.survey.options.entries,
                Entries::Only(Entry::Variant { .. })
            )
        {
            return;
        }
        let calls = function.is_kernel
            && self.survey.calls.reachable(*id).len() > 1
            && self.survey.wanted[id.index()];
        // Tags take registers too, so in a link the function needs its cap.
        let has_tags = (self.survey.options.link.as_ref())
            .is_some_and(|link| link.exposed.contains(function.name));
        let needs_cap = has_tags || (function.is_kernel && self.survey.options.caps_all);
        let stays = !gains_arguments && !uses_library && !calls && !needs_cap;
        if stays && !checked.contains(&true) {
            return;
        }
        let has_variants = function.is_kernel
            && self.survey.options.entries != Entries::Lookups
            && subject
                .needs(&checked)
                .iter()
                .any(|(root, _)| matches!(root, Root::Param { .. }));
        let version = Version {
            checked: &checked,
            // The runtime launches a variant wherever it can.
            hoists: if has_variants { &[] } else { &subject.hoists },
            label_suffix: "",
            layout: Layout::new(0, false),
            halt: self.survey.options.halt,
            passes_bounds: self.survey.wanted[id.index()],
            listing: self.listings[id.index()].as_ref(),
        };
        let written = subject.write(version, &self.arguments, self.library);
        self.summaries[id.index()].uses_table = written.uses_table;
        self.copies.push(FunctionCopy {
            of: *id,
            name: None,
            hidden,
            registers: self.registers(subject),
            written,
        });
    }

    /// The most registers that a function may use.
    fn registers(&self, subject: &Subject<'_, '_>) -> Option<u32> {
        let Survey {
            module,
            options,
            calls,
            ..
        } = self.survey;
        let function = subject.analysis.function;
        let cap = |original: &u32| register_cap(*original);
        if !options.relocatable {
            // ptxas holds the functions that a kernel calls to the kernel's cap.
            return options.registers.get(function.name).map(cap);
        }
        // Functions are compiled apart, and the linker refuses one that is over a caller's cap.
        let linked = options
            .link
            .as_ref()
            .and_then(|link| link.registers.get(function.name));
        if let Some(original) = linked {
            let is_known = !function.is_kernel || options.registers.contains_key(function.name);
            return is_known.then(|| cap(original));
        }
        let can_cap_functions = module.version >= LOCAL_MAXNREG_VERSION;
        let original = if function.is_kernel {
            options
                .registers
                .get(function.name)
                .filter(|_| can_cap_functions || calls.reachable(subject.id).len() == 1)
        } else {
            options
                .registers
                .values()
                .min()
                .filter(|_| can_cap_functions)
        };
        // A function may serve kernels of all sizes, so it and its callers get room. Any other kernel
        // keeps its occupancy, from which programs choose their blocks and grids.
        let is_leaf = function.is_kernel && !function.has("call");
        let least = if is_leaf && can_cap_functions {
            0
        } else {
            ANY_BLOCK_REGISTERS
        };
        original.map(|original| cap(original).max(least))
    }

    /// Rewrites a kernel and adds its variants. The functions that it calls must come first.
    pub fn kernel(&mut self, subject: &Subject<'_, '_>) -> KernelPlan {
        self.function(subject);
        let function = subject.analysis.function;
        let reached: Vec<_> = self
            .survey
            .calls
            .reachable(subject.id)
            .iter()
            .map(|id| self.summaries[id.index()])
            .collect();
        // Another unit's function may look pointers up, and so may a kernel that this one launches.
        let is_linked = self.survey.options.relocatable;
        let mut plan = KernelPlan {
            name: function.name.to_owned(),
            params: function.param_layout(),
            uses_table: is_linked || reached.iter().any(|summary| summary.uses_table),
            polls: reached.iter().any(|summary| summary.polls),
            loads_offsets: subject.analysis.loads_offsets(),
            reads_afresh: is_linked || reached.iter().any(|summary| summary.reads_afresh),
            counts: reached.iter().map(|summary| summary.counts).sum(),
            ..KernelPlan::default()
        };
        if self.survey.wanted[subject.id.index()] {
            let callees_use_table =
                is_linked || reached[1..].iter().any(|summary| summary.uses_table);
            plan.proof = subject.ranges.proof.clone();
            for tier in self.tiers(subject) {
                self.add_variants(subject, &mut plan, tier);
            }
            let keeps_rest = !reached[0].changes
                && !(reached[1..].iter()).any(|summary| summary.checks || summary.changes);
            plan.is_original = keeps_rest && !reached[0].checks;
            for variant in &mut plan.variants {
                variant.is_original &= keeps_rest;
                variant.uses_table |= callees_use_table;
            }
        } else {
            plan.unchecked_reason = Some("excluded by the options".to_owned());
        }
        plan
    }

    /// The tiers that get variants: none for launches without a proof, and each of the proof.
    fn tiers(&self, subject: &Subject<'_, '_>) -> Vec<Option<Tier>> {
        let proved = subject.ranges.proof.iter().flat_map(|proof| proof.tiers());
        let is_tied = (self.survey.options.tied).contains(subject.analysis.function.name);
        match self.survey.options.entries {
            Entries::Only(Entry::Variant { tier, .. }) => vec![tier],
            Entries::Only(Entry::Lookup) => Vec::new(),
            Entries::Lookups if !is_tied => Vec::new(),
            Entries::All | Entries::Lookups => [None]
                .into_iter()
                .chain(proved.copied().map(Some))
                .collect(),
        }
    }

    /// Adds the variants of one tier, the faster last. That is for launches whose pointers the host vouches for.
    fn add_variants(
        &mut self,
        subject: &Subject<'_, '_>,
        plan: &mut KernelPlan,
        tier: Option<Tier>,
    ) {
        let options = self.survey.options;
        let vouched = match options.entries {
            Entries::Only(Entry::Variant { vouched, .. }) => vouched,
            _ => options.halt,
        };
        let Some(best) = self.variant(subject, plan, tier, vouched) else {
            return;
        };
        let wants_other = match options.entries {
            Entries::All => true,
            // These are compiled whether or not they are launched, and one serves all tiers.
            Entries::Lookups => tier.is_none(),
            Entries::Only(_) => false,
        };
        let (place, may_refuse) = (plan.variants.len(), best.layout.may_doubt());
        plan.variants.push(best);
        if may_refuse
            && wants_other
            && let Some(other) = self.variant(subject, plan, tier, false)
        {
            plan.variants.insert(place, other);
        }
    }

    /// Writes a copy of a kernel that takes bounds from the host, if that gains anything.
    fn variant(
        &mut self,
        subject: &Subject<'_, '_>,
        plan: &KernelPlan,
        tier: Option<Tier>,
        vouched: bool,
    ) -> Option<Variant> {
        let Analysis { function, body, .. } = subject.analysis;
        // A copy would have its own instance of such a variable.
        if body
            .variables
            .iter()
            .any(|variable| matches!(variable.space, StateSpace::Global | StateSpace::Const))
        {
            return None;
        }
        let offset = plan
            .params
            .last()
            .map_or(0, |last| last.offset.saturating_add(last.size))
            .checked_next_multiple_of(8)?;
        let room = PARAM_BYTES.into_iter().find(|&bytes| bytes >= offset)? - offset;
        let kind = match tier {
            None => "bounded",
            Some(Tier::Certain) => "proved",
            Some(Tier::Speculative) => "speculative",
        };
        let doubts = self.survey.options.halt && !vouched;
        let kind = format!("{kind}{}", if doubts { "_doubting" } else { "" });
        let checked = &subject.checked(tier);
        let is_alone = matches!(self.survey.options.entries, Entries::Only(_));
        let label_suffix = if is_alone {
            String::new()
        } else {
            format!("_{kind}")
        };
        let own_hoists = tier.map(|_| range::hoist(&subject.analysis, checked));
        let version = Version {
            checked,
            hoists: own_hoists.as_ref().unwrap_or(&subject.hoists),
            label_suffix: &label_suffix,
            layout: Layout::new(room, vouched),
            halt: self.survey.options.halt,
            passes_bounds: true,
            listing: self.listings[subject.id.index()].as_ref(),
        };
        let written = subject.write(version, &self.arguments, self.library);
        let size = Some(written.layout.size()).filter(|&size| size > 0 || tier.is_some())?;
        let tag = self.survey.options.tag;
        let name = match self.survey.options.entries {
            Entries::All => Some(format!("{}__gpusafe_{kind}_{tag:x}", function.name)),
            Entries::Lookups => Some(name_in_module(function.name, plan.variants.len())),
            Entries::Only(_) => None,
        };
        let variant = Variant {
            name: name.clone().unwrap_or_else(|| function.name.to_owned()),
            extra: Param { offset, size },
            proved: tier.is_some(),
            is_original: !checked.contains(&true),
            tier,
            uses_table: written.uses_table,
            layout: written.layout.clone(),
        };
        self.copies.push(FunctionCopy {
            of: subject.id,
            name,
            hidden: 0,
            registers: self.registers(subject),
            written,
        });
        Some(variant)
    }
}
