//! Instruments a whole module: decides what to do with each function, and splices the new text.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::device::{Library, frames};
use crate::emit::{Signature, Subject, Version, prototype};
use crate::flow::CallGraph;
use crate::launch::Layout;
use crate::plan::{Arguments, Verdict, register_cap};
use crate::range::{self, Ranges, Tier};
use crate::roots::Root;
use crate::syntax::{self, FuncId, InstId, Linkage, Module, Span, StateSpace, SyntaxError};
use crate::text::splice;
use crate::{
    Counts, Instrumented, KernelPlan, ModulePlan, Operation, Options, Param, Site, Variant,
};

/// Bytes of parameters that every driver accepts, and that those accept which take more.
const PARAM_BYTES: [u32; 2] = [4096, 32764];
/// Bytes of a module's constant variables above which the library leaves the rest of the bank alone.
const FULL_CONSTANT_BANK: u64 = 60 << 10;
/// Instructions above which a further copy of a kernel delays its first launch noticeably.
const LARGE_KERNEL: usize = 1500;
/// The fewest registers that functions compiled apart from their kernel are sure to fit in.
const LINKED_REGISTERS: u32 = 64;

/// Why a module cannot be instrumented.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The text is not PTX.
    #[error("not valid PTX: {0}")]
    Syntax(#[from] SyntaxError),
    /// The module is for a 32-bit host.
    #[error("the PTX has {0}-bit addresses; build it for a 64-bit host")]
    AddressSize(u32),
    /// The text is gpusafe's own output.
    #[error("the PTX is already instrumented")]
    AlreadyInstrumented,
}

/// Adds a bounds check to every memory access of a PTX module that needs one.
pub fn instrument(ptx: &str, options: &Options) -> Result<Instrumented, Error> {
    let module = syntax::parse(ptx)?;
    if module.address_bits != 64 {
        return Err(Error::AddressSize(module.address_bits));
    }
    if module
        .variables
        .iter()
        .any(|variable| variable.name.starts_with("__gpusafe_"))
    {
        return Err(Error::AlreadyInstrumented);
    }
    let with_epochs = frames::rewrite(&module, options);
    let module = match &with_epochs {
        Some(text) => syntax::parse(text)?,
        None => module,
    };
    let survey = Survey::new(&module, options);
    let mut sites = Vec::new();
    let subjects: Vec<_> = (0..module.functions.len())
        .filter_map(|index| survey.subject(FuncId::new(index), &mut sites))
        .collect();
    let needs: Vec<_> = subjects
        .iter()
        .map(|subject| {
            (
                subject.id,
                &subject.analysis,
                subject.needs(&subject.checked(None)),
            )
        })
        .collect();
    let mut rewriter = Rewriter {
        survey: &survey,
        arguments: Arguments::new(&module, &survey.calls, options.relocatable, &needs),
        library: library(&module, options),
        edits: Vec::new(),
        summaries: vec![Summary::default(); module.functions.len()],
    };
    let (kernels, functions): (Vec<_>, Vec<_>) = subjects
        .iter()
        .partition(|subject| subject.analysis.function.is_kernel);
    for subject in functions {
        rewriter.function(subject);
    }
    let kernels = kernels
        .into_iter()
        .map(|subject| rewriter.kernel(subject))
        .collect();

    let mut ptx = splice(module.text, rewriter.edits);
    if with_epochs.is_some() {
        ptx = rewriter.library.lower(&ptx);
    }
    ptx += &rewriter.library.trailer(&module);
    let linked = rewriter.library.finish(sites.len());
    if !linked.text.is_empty() {
        ptx.insert_str(module.header_end, &format!("\n\n{}", linked.text));
    }
    let globals = module.variables.iter().filter(|variable| {
        variable.space == StateSpace::Global
            && variable.linkage != Linkage::Extern
            && variable.ty.is_some()
    });
    let plan = ModulePlan {
        tag: options.tag,
        kernels,
        sites,
        globals: globals.map(|variable| variable.name.to_owned()).collect(),
        env_symbol: linked.env_symbol,
        hits_symbol: linked.hits_symbol,
        uses_heap: linked.uses_heap,
        unbounded_stack: frames::has_unbounded_stack(&module, &survey.calls, options),
    };
    Ok(Instrumented { ptx, plan })
}

fn library(module: &Module<'_>, options: &Options) -> Library {
    let mut library = Library::new(options, module.sm(), module.version);
    let constants = module
        .variables
        .iter()
        .filter(|variable| variable.space == StateSpace::Const);
    let bytes = constants.fold(0_u64, |sum, variable| {
        sum.saturating_add(variable.size.unwrap_or(0))
            .saturating_add(variable.align)
    });
    // Linked units share one bank, so none can tell how full it is.
    if bytes > FULL_CONSTANT_BANK || options.relocatable {
        library.without_constant_bank();
    }
    library
}

/// What is known about a module's functions as a whole.
struct Survey<'m, 'a> {
    module: &'m Module<'a>,
    options: &'m Options,
    calls: CallGraph,
    /// For each function, the checked kernels that can reach it.
    kernels: Vec<Vec<u32>>,
    /// For each function, whether it gets checks.
    wanted: Vec<bool>,
    /// For each function, whether a call of it may free a heap object.
    frees: Vec<bool>,
}

impl<'m, 'a> Survey<'m, 'a> {
    fn new(module: &'m Module<'a>, options: &'m Options) -> Self {
        let calls = CallGraph::new(module);
        let functions = &module.functions;
        let mut kernels = vec![Vec::new(); functions.len()];
        let defined = (0..functions.len())
            .filter(|&index| functions[index].is_kernel && functions[index].body.is_some());
        for (number, index) in (0..)
            .zip(defined)
            .filter(|&(_, index)| !options.skip.contains(functions[index].name))
        {
            for reached in calls.reachable(FuncId::new(index)) {
                kernels[reached.index()].push(number);
            }
        }
        let wanted = functions
            .iter()
            .zip(&kernels)
            .map(|(function, kernels)| {
                !kernels.is_empty() || (options.relocatable && !function.is_kernel)
            })
            .collect();
        let frees = calls.reaches(|id| {
            let function = &functions[id.index()];
            function.linkage == Linkage::Extern
                && (function.name == "free"
                    || (options.relocatable && function.name.starts_with("_Z")))
        });
        Self {
            module,
            options,
            calls,
            kernels,
            wanted,
            frees,
        }
    }

    /// Analyses a function, and gives its checks their sites.
    fn subject(&self, id: FuncId, sites: &mut Vec<Site>) -> Option<Subject<'m, 'a>> {
        let (module, function) = (self.module, &self.module.functions[id.index()]);
        let analysis = Analysis::new(module, function)?;
        let wanted = self.wanted[id.index()];
        let ranges = if wanted {
            Ranges::new(&analysis)
        } else {
            Ranges::default()
        };
        let verdict = |(access, _): (AccessId, _)| match wanted.then(|| ranges.of(access)) {
            None => Verdict::Unchecked,
            Some(range::Verdict::Safe) => Verdict::Safe,
            Some(_) => Verdict::new(&analysis, access),
        };
        let verdicts: Vec<_> = analysis.accesses.iter().map(verdict).collect();
        let mut add_site = |inst: InstId, operation, root| {
            let object = match root {
                Some(Root::Variable { symbol, space, .. }) if space != StateSpace::Local => {
                    module.variable(function, symbol)
                }
                _ => None,
            };
            sites.push(Site {
                function: function.name.to_owned(),
                kernels: self.kernels[id.index()].clone(),
                operation,
                lines: module.source_lines(analysis.body, inst),
                object: object.map(|variable| variable.name.to_owned()),
            });
            InstId::new(sites.len() - 1).0
        };
        let checks = analysis
            .accesses
            .iter()
            .filter_map(|(id, access)| Some((id, access, verdicts[id.index()].check()?)));
        let access_sites = checks
            .map(|(id, access, check)| {
                (
                    id,
                    add_site(access.inst, access.operation, Some(check.root)),
                )
            })
            .collect();
        let calls_free = |&inst: &InstId| matches!(analysis.heap_call(inst), Some((None, _)));
        let frees: FxHashMap<_, _> = analysis
            .body
            .iter()
            .map(|(inst, _)| inst)
            .filter(calls_free)
            .map(|inst| (inst, add_site(inst, Operation::Free, None)))
            .collect();
        let mut subject = Subject {
            id,
            hoists: Vec::new(),
            after_free: self.after_free(&analysis),
            analysis,
            verdicts,
            ranges,
            sites: access_sites,
            frees,
        };
        subject.hoists = range::hoist(&subject.analysis, &subject.checked(None));
        Some(subject)
    }

    fn after_free(&self, analysis: &Analysis<'_, '_>) -> Vec<bool> {
        let cfg = &analysis.flow.cfg;
        let any = self.frees.contains(&true);
        let may_free = |&inst: &InstId| {
            analysis.body[inst].call().is_some_and(|call| {
                call.callee()
                    .map_or(any, |callee| self.frees[callee.index()])
            })
        };
        let mut pending: Vec<_> = cfg
            .instructions()
            .filter(may_free)
            .map(|inst| cfg.block_of(inst))
            .collect();
        let mut after = vec![false; cfg.blocks.len()];
        while let Some(block) = pending.pop() {
            if !std::mem::replace(&mut after[block.index()], true) {
                pending.extend(&cfg[block].successors);
            }
        }
        after
    }
}

/// What a kernel's plan needs to know about a function that it can reach.
#[derive(Clone, Copy, Default)]
struct Summary {
    counts: Counts,
    uses_table: bool,
}

struct Rewriter<'r, 'm, 'a> {
    survey: &'r Survey<'m, 'a>,
    arguments: Arguments,
    library: Library,
    edits: Vec<(Span, String)>,
    summaries: Vec<Summary>,
}

impl Rewriter<'_, '_, '_> {
    /// Rewrites a function under its own name, if anything in it changes.
    fn function(&mut self, subject: &Subject<'_, '_>) {
        let Subject { id, analysis, .. } = subject;
        let (function, checked) = (analysis.function, subject.checked(None));
        let hidden = self.arguments.of(*id).len();
        self.summaries[id.index()].counts = counts(subject);
        let gains_arguments = self.survey.calls.callees[id.index()]
            .iter()
            .any(|&callee| !self.arguments.of(callee).is_empty());
        let uses_heap = analysis
            .body
            .iter()
            .any(|(inst, _)| analysis.heap_call(inst).is_some());
        let calls = function.is_kernel
            && self.survey.calls.reachable(*id).len() > 1
            && self.survey.wanted[id.index()];
        if !checked.contains(&true) && !gains_arguments && !uses_heap && !calls {
            return;
        }
        let has_variants = function.is_kernel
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
            registers: self.registers(subject),
            passes_bounds: self.survey.wanted[id.index()],
        };
        let written = subject.write(version, &self.arguments, &mut self.library);
        self.summaries[id.index()].uses_table = written.uses_table;
        let signature = Signature {
            name: function.name,
            extra: 0,
            hidden,
            registers: self.registers(subject),
        };
        self.edits.push((
            function.header.span.clone(),
            signature.definition(analysis.module.text, function, &written.body),
        ));
        for params in function
            .prototypes
            .iter()
            .filter_map(|header| header.params.as_ref())
        {
            self.edits
                .push((params.end..params.end, prototype(function, hidden)));
        }
    }

    fn registers(&self, subject: &Subject<'_, '_>) -> Option<u32> {
        let Survey {
            module,
            options,
            calls,
            ..
        } = self.survey;
        let function = subject.analysis.function;
        let cap = register_cap(
            *options
                .registers
                .get(function.name)
                .filter(|_| function.is_kernel)?,
        );
        if !options.relocatable && !module.debug {
            return Some(cap);
        }
        // Functions that are compiled apart must fit under the cap as they are.
        (calls.reachable(subject.id).len() == 1).then_some(cap.max(LINKED_REGISTERS))
    }

    fn kernel(&mut self, subject: &Subject<'_, '_>) -> KernelPlan {
        self.function(subject);
        let function = subject.analysis.function;
        let reached: Vec<_> = self
            .survey
            .calls
            .reachable(subject.id)
            .iter()
            .map(|id| self.summaries[id.index()])
            .collect();
        let mut plan = KernelPlan {
            name: function.name.to_owned(),
            params: function.param_layout(),
            uses_table: reached.iter().any(|summary| summary.uses_table),
            counts: reached.iter().map(|summary| summary.counts).sum(),
            ..KernelPlan::default()
        };
        if self.survey.wanted[subject.id.index()] {
            let callees_use_table = reached[1..].iter().any(|summary| summary.uses_table);
            plan.proof = subject.ranges.proof.clone();
            for tier in self.tiers(subject) {
                plan.variants.extend(self.variant(subject, &plan, tier));
            }
            for variant in &mut plan.variants {
                variant.uses_table |= callees_use_table;
            }
        } else {
            plan.unchecked_reason = Some("excluded by the options".to_owned());
        }
        plan
    }

    /// The variants worth their time to compile: one for launches without a proof, and one for each
    /// tier of the proof.
    fn tiers(&self, subject: &Subject<'_, '_>) -> Vec<Option<Tier>> {
        let proved = subject
            .ranges
            .proof
            .as_ref()
            .map_or(&[][..], |proof| proof.tiers());
        // Only a buggy launch should fail a firm proof, and the original entry will do for that.
        let spared = proved.first() == Some(&Tier::Firm)
            && subject.analysis.body.instructions.len() > LARGE_KERNEL;
        (!spared)
            .then_some(None)
            .into_iter()
            .chain(proved.iter().copied().map(Some))
            .collect()
    }

    /// Writes a copy of a kernel that takes bounds from the host, if that gains anything.
    fn variant(
        &mut self,
        subject: &Subject<'_, '_>,
        plan: &KernelPlan,
        tier: Option<Tier>,
    ) -> Option<Variant> {
        let Analysis {
            module,
            function,
            body,
            ..
        } = subject.analysis;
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
            Some(Tier::Firm) => "proved",
            Some(Tier::Hopeful) => "hopeful",
        };
        let checked = &subject.checked(tier);
        let label_suffix = format!("_{kind}");
        let own_hoists = tier.map(|_| range::hoist(&subject.analysis, checked));
        let version = Version {
            checked,
            hoists: own_hoists.as_ref().unwrap_or(&subject.hoists),
            label_suffix: &label_suffix,
            layout: Layout::new(room, self.survey.options.halt),
            halt: self.survey.options.halt,
            registers: self.registers(subject),
            passes_bounds: true,
        };
        let written = subject.write(version, &self.arguments, &mut self.library);
        let size = Some(written.layout.size()).filter(|&size| size > 0 || tier.is_some())?;
        let name = format!(
            "{}__gpusafe_{kind}_{:x}",
            function.name, self.survey.options.tag
        );
        let signature = Signature {
            name: &name,
            extra: size,
            hidden: 0,
            registers: self.registers(subject),
        };
        let end = function.header.span.end;
        self.edits.push((
            end..end,
            format!(
                "\n\n{}",
                signature.definition(module.text, function, &written.body)
            ),
        ));
        Some(Variant {
            name,
            extra: Param { offset, size },
            proved: tier.is_some(),
            tier,
            uses_table: written.uses_table,
            layout: written.layout,
        })
    }
}

/// Counts each instruction by the weakest treatment among its accesses.
fn counts(subject: &Subject<'_, '_>) -> Counts {
    let accesses = &subject.analysis.accesses;
    let mut counts = Counts::default();
    let hoisted: FxHashSet<_> = subject
        .hoists
        .iter()
        .flat_map(|hoist| &hoist.covered)
        .collect();
    let mut verdicts = &subject.verdicts[..];
    for instruction in accesses.list.chunk_by(|a, b| a.inst == b.inst) {
        let own;
        (own, verdicts) = verdicts.split_at(instruction.len());
        if own
            .iter()
            .any(|verdict| matches!(verdict, Verdict::Unchecked))
        {
            counts.unchecked += 1;
        } else if own.iter().any(|verdict| verdict.check().is_some()) {
            let is_hoisted = accesses
                .of(instruction[0].inst)
                .all(|id| hoisted.contains(&id) || subject.verdicts[id.index()].check().is_none());
            counts.hoisted += u32::from(is_hoisted);
            counts.checked += u32::from(!is_hoisted);
            counts.provable += u32::from(
                accesses
                    .of(instruction[0].inst)
                    .all(|id| subject.ranges.of(id) != range::Verdict::Unproved),
            );
        } else {
            counts.safe += 1;
        }
    }
    counts.unchecked += accesses.opaque.iter().map(|_| 1).sum::<u32>();
    counts
}
