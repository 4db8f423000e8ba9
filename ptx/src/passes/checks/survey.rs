//! Looks at a module's functions together, and gives each check its site.

use rustc_hash::FxHashMap;

use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::device::shared;
use crate::flow::CallGraph;
use crate::ir::{FuncId, InstId, Linkage, Module, StateSpace};
use crate::plan::{Subject, Treatment, Watch, Watches};
use crate::range::{self, Ranges};
use crate::roots::Root;
use crate::{Operation, Options, Site};

/// What is known about a module's functions as a whole.
pub(super) struct Survey<'m, 'a> {
    pub module: &'m Module<'a>,
    pub options: &'m Options,
    pub calls: CallGraph,
    /// For each function, the checked kernels that can reach it.
    kernels: Vec<Vec<u32>>,
    /// For each function, whether it gets checks.
    pub wanted: Vec<bool>,
    /// For each function, whether a call of it may free a heap object.
    frees: Vec<bool>,
}

impl<'m, 'a> Survey<'m, 'a> {
    pub fn new(module: &'m Module<'a>, options: &'m Options) -> Self {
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
    pub fn subject(&self, id: FuncId, sites: &mut Vec<Site>) -> Option<Subject<'m, 'a>> {
        let (module, function) = (self.module, &self.module.functions[id.index()]);
        let analysis = Analysis::new(module, function)?;
        let wanted = self.wanted[id.index()];
        let ranges = if wanted {
            Ranges::new(&analysis)
        } else {
            Ranges::default()
        };
        let treatment = |(access, _): (AccessId, _)| match wanted.then(|| ranges.of(access)) {
            None => Treatment::Unchecked,
            Some(range::Verdict::Safe) => Treatment::Safe,
            Some(_) => Treatment::new(&analysis, access),
        };
        let treatments: Vec<_> = analysis.accesses.iter().map(treatment).collect();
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
                offset: None,
            });
            u32::try_from(sites.len() - 1).expect("the limit on text size bounds the sites")
        };
        let checks = analysis
            .accesses
            .iter()
            .filter_map(|(id, access)| Some((id, access, treatments[id.index()].check()?)));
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
        let (mut watches, mut filled) = (Watches::default(), Vec::new());
        if wanted && self.options.uninitialised {
            for (id, access) in analysis.accesses.iter() {
                let root = analysis.roots.of(id).map(|own| own.root);
                let watch = Watch::new(&analysis, id, || {
                    add_site(access.inst, Operation::Read, root)
                });
                watches.extend(watch.map(|watch| (access.inst, watch)));
            }
            if function.is_kernel {
                filled = shared::arrays(module, &self.calls, id);
            }
        }
        let mut subject = Subject {
            watches,
            filled,
            id,
            hoists: Vec::new(),
            after_free: self.after_free(&analysis),
            analysis,
            treatments,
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
