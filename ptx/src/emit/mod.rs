//! Writes a function again, with its checks.

mod block;
mod bounds;
mod code;
mod cold;
mod conjunction;
mod filler;
mod hot;
mod operands;
mod outline;
mod parameters;
mod unwritten;
mod versioning;
mod words;

use rustc_hash::FxHashSet;

use crate::access::AccessId;
use crate::analysis::Analysis;
use crate::device::Library;
use crate::device::shared::Listing;
use crate::device::unwritten::Match;
use crate::flow::{BlockId, Cfg};
use crate::ir::{InstId, Names};
use crate::launch::Layout;
use crate::plan::{Arguments, Check, Fetches, Finality, Subject, dominated};
use crate::range::Hoist;
use crate::roots::Root;
use code::Code;
use outline::Outline;
pub use parameters::{bounds_parameter, hidden_parameters};
use unwritten::Probe;
use versioning::LoopCopy;

/// The stems of the labels before and after code that calls the library.
pub const CALL_LABELS: [&str; 2] = ["calls", "called"];

/// One copy of a function.
#[derive(Debug)]
pub struct Version<'v> {
    /// For each access, whether it keeps its check.
    pub checked: &'v [bool],
    /// The loops that are tested once, and written twice.
    pub hoists: &'v [Hoist],
    /// Appended to its labels. Empty for the copy that debug sections describe.
    pub label_suffix: &'v str,
    /// The appended parameter to take bounds from; one without room if there is none.
    pub layout: Layout,
    /// See [`crate::Options::halt`].
    pub halt: bool,
    /// Whether it may call other functions with bounds of its own.
    pub passes_bounds: bool,
    /// The shared arrays that lookups in this kernel are to know.
    pub listing: Option<&'v Listing<'v, 'v>>,
}

/// The body of one copy, and what it needs.
#[derive(Debug)]
pub struct Written {
    /// Everything between the braces.
    pub body: String,
    /// What its appended parameter must hold.
    pub layout: Layout,
    /// It looks bounds up on the device.
    pub uses_table: bool,
    pub traits: Traits,
}

/// What later passes must do for one copy.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// It asks for verdicts only as its thread ends.
    pub defers: bool,
    /// It may not have a call even then.
    pub has_no_calls: bool,
    /// It lists its shared arrays.
    pub lists_shared: bool,
}

impl Subject<'_, '_> {
    /// Writes the body of one copy.
    pub fn write(
        &self,
        version: Version<'_>,
        arguments: &Arguments,
        library: &mut Library,
    ) -> Written {
        let Version {
            checked,
            hoists,
            label_suffix,
            mut layout,
            halt,
            passes_bounds,
            listing,
        } = version;
        let analysis = &self.analysis;
        let passed = if passes_bounds {
            arguments.needs(analysis)
        } else {
            Vec::new()
        };
        let leaving = analysis.roots.sources(passed.iter().map(|&(root, _)| root));
        let fetches = Fetches::new(analysis, self.needs(checked).into_iter().chain(passed));
        for root in &fetches.roots {
            if let Root::Param { offset, .. } = *root {
                layout.add_pointer(offset, leaving.contains(root));
            }
        }
        let names_launch =
            analysis.asserts() || self.watches.values().any(|own| own.site.is_some());
        let number = names_launch.then(|| layout.add_number()).flatten();
        let vouched = |param| layout.is_vouched() && layout.bounds(param).is_some();
        library.begin_function(analysis.function);
        let calls = !library.defers();
        let finality = if halt && calls {
            Finality::new(analysis, &fetches.roots, vouched)
        } else {
            Finality::default()
        };
        let outline = Outline::new(analysis);

        let mut checked = checked.to_vec();
        for access in dominated(self, &checked, &finality) {
            checked[access.index()] = false;
        }
        let mut remaining = checked.clone();
        for access in hoists.iter().flat_map(|hoist| &hoist.covered) {
            remaining[access.index()] = false;
        }
        let function = analysis.function;
        let is_fenced = !function.is_kernel
            || ["membar", "fence", "call"]
                .iter()
                .any(|own| function.has(own));
        let mut writer = Writer {
            copy: None,
            subject: self,
            analysis,
            arguments,
            library,
            outline: &outline,
            fetches: &fetches,
            finality,
            names: Names::with_suffix(analysis.body, label_suffix),
            checked: &checked,
            passes_bounds,
            layout,
            launch_number: "0".to_owned(),
            code: Code::new(analysis),
            cold: vec![String::new()],
            is_cold: false,
            is_fenced,
            filler: None,
            block: Cfg::ENTRY,
            fetched: FxHashSet::default(),
            uses_table: false,
            probes: Vec::new(),
            has_matches: false,
        };
        if let Some(at) = number {
            let place = format_args!("[{}+{at}]", parameters::EXTRA);
            writer.launch_number = writer.code.compute(64, "ld.param.u64", place);
        }
        writer.filler = writer.halts_in_loop().then_some(0);
        writer.blocks(hoists, &remaining);
        let listing = listing.filter(|_| writer.uses_table || function.has("call"));
        writer.finish(listing)
    }
}

/// The state of writing one copy.
struct Writer<'w, 'm, 'a> {
    subject: &'w Subject<'m, 'a>,
    analysis: &'w Analysis<'m, 'a>,
    arguments: &'w Arguments,
    library: &'w mut Library,
    outline: &'w Outline<'a>,
    fetches: &'w Fetches,
    finality: Finality,
    names: Names<'w, 'a>,
    checked: &'w [bool],
    passes_bounds: bool,
    layout: Layout,
    /// One more than the launch's number, or zero if that is not known.
    launch_number: String,
    code: Code<'w, 'm, 'a>,
    /// The cold code of each open scope, which must stay inside it to see its labels.
    cold: Vec<String>,
    /// The copy of a tested loop that is being written, if any.
    copy: Option<LoopCopy<'w>>,
    is_cold: bool,
    /// The program itself may run a fence along with this function.
    is_fenced: bool,
    /// The most checks that one cold path has to outweigh, if the kernel needs filler.
    filler: Option<usize>,
    /// The block being written, and those of its roots whose bounds it has fetched.
    block: BlockId,
    fetched: FxHashSet<Root>,
    uses_table: bool,
    /// The accesses of the block that have yet to be compared with the pattern of unwritten memory.
    probes: Vec<Probe>,
    /// Some cold path lists those that match it.
    has_matches: bool,
}

impl<'w> Writer<'w, '_, '_> {
    /// The check that an access has in this copy.
    fn check(&self, access: AccessId) -> Option<&'w Check> {
        self.subject.treatments[access.index()]
            .check()
            .filter(|_| self.checked[access.index()])
    }

    /// The accesses of an instruction that have a check in this copy.
    fn checks(&self, inst: InstId) -> Vec<(AccessId, &'w Check)> {
        self.analysis
            .accesses
            .of(inst)
            .filter_map(|id| Some((id, self.check(id)?)))
            .collect()
    }

    /// Whether the thread ends if a check of an instruction fails.
    fn halts(&self, inst: InstId) -> bool {
        let is_final = |&(id, check): &(AccessId, &Check)| {
            self.finality
                .is_final(self.analysis, &self.analysis.accesses[id], check)
        };
        self.checks(inst).iter().all(is_final)
    }

    /// Writes the cold code of the innermost scope, where control cannot fall into it.
    fn flush_cold(&mut self) {
        let cold = self.cold.pop().unwrap_or_default();
        if !cold.is_empty() {
            let past = self.code.label("past");
            code::emit!(self.code, "bra.uni {past};");
            self.code.text.push_str(&cold);
            self.code.place(&past);
        }
    }

    fn finish(mut self, listing: Option<&Listing<'_, '_>>) -> Written {
        self.flush_cold();
        self.write_filler();
        let mut body = String::new();
        let declared = self
            .outline
            .declarations
            .iter()
            .map(|&text| text.to_owned());
        for declaration in declared
            .chain(self.names.inner_declarations())
            .chain(self.bounds_declarations())
            .chain(self.has_matches.then(Match::declaration))
        {
            body.extend(["\t", &declaration, "\n"]);
        }
        body.extend(listing.map(|listing| self.library.list_shared(listing)));
        body.push_str(&self.library.fill_shared(&self.subject.filled));
        self.code.finish(&mut body);
        let traits = Traits {
            defers: self.library.defers(),
            has_no_calls: self.library.inlines(),
            lists_shared: listing.is_some(),
        };
        Written {
            body: self.library.end_function(body),
            layout: self.layout,
            uses_table: self.uses_table,
            traits,
        }
    }
}
