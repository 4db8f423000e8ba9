//! Cuts a module into one small module for each kernel.
//!
//! Template libraries hold hundreds of kernels of which a program launches a few. The module is
//! parsed once; from then on a kernel's text costs only its own length.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::device::Library;
use crate::flow::CallGraph;
use crate::ir::{
    self, FuncId, ItemKind, Linkage, Module, Operand, Span, StateSpace, SymbolKind, Variable,
};
use crate::passes::imports::{can_import_constants, leans_on_constants};
use crate::{Options, Unit};

/// How the compiler's own global data is named: string literals, `__func__`, and libdevice's tables.
const LITERALS: [&str; 3] = ["$str", "__unnamed_", "__cudart_"];
/// The section that holds the names of inlined functions, to which `.loc` refers.
const NAMES_SECTION: &str = ".debug_str";
/// The driver's functions that any module can call. Each other that a unit lacks is another unit's.
const DRIVER_FUNCTIONS: [&str; 2] = ["vprintf", "__assertfail"];

/// What a kernel shares with the rest of its module.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sharing {
    /// At most variables, which a copy reaches by address.
    #[default]
    Variables,
    /// Functions too, of which it can have a copy.
    Code,
    /// The device heap, which must be the same for all kernels.
    Heap,
    /// Function pointers, texture references, another unit's code, or constants that must stay in their bank. It cannot leave its module.
    Module,
    /// Even its name, by which the linker may take another unit's kernel.
    Name,
}

/// Where the kernels of a module lie in its text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Split {
    /// What each kernel's text has.
    common: Vec<Span>,
    is_debug: bool,
    kernels: BTreeMap<String, Part>,
    /// The program's variables in global memory. Empty objects, which take one byte, are left out.
    pub variables: Vec<String>,
    /// Some function names a variable in global memory.
    pub uses_variables: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Part {
    sharing: Sharing,
    spans: Vec<Span>,
}

/// What one function needs, without its callees.
#[derive(Default)]
struct Needs {
    sharing: Sharing,
    spans: Vec<Span>,
    uses_variables: bool,
    leans_on_constants: bool,
}

/// What the other units of a link may do to a module.
enum Others<'n, 'a> {
    /// It is in no link.
    None,
    /// They may give the linker another body for these functions.
    Define(&'n BTreeSet<&'a str>),
    Unknown,
}

/// Whether kernels, or the host, can share something through `variable`.
pub(crate) fn is_state(variable: &Variable<'_>) -> bool {
    let own = matches!(
        variable.space,
        StateSpace::Shared | StateSpace::Local | StateSpace::Param | StateSpace::Reg
    );
    let literal = variable.space == StateSpace::Global
        && variable.initializer.is_some()
        && LITERALS
            .iter()
            .any(|start| variable.name.starts_with(start));
    !own && !literal
}

/// Whether a name, by which the host finds things, means the same in all units of a link.
fn is_unique(name: &str, linkage: Linkage) -> bool {
    // nvcc goes on with a hash of the unit.
    linkage != Linkage::Internal || name.starts_with("__nv_static_")
}

/// Whether some launches of the one kernel in `text` need no check.
fn can_be_proved(text: &str, options: &Options) -> bool {
    let mut kernels = crate::plan(text, options)
        .into_iter()
        .flat_map(|plan| plan.kernels);
    kernels.any(|own| own.is_original || own.variants.iter().any(|variant| variant.is_original))
}

/// Whether it is data in global memory that this module defines.
fn is_global_data(variable: &Variable<'_>) -> bool {
    variable.space == StateSpace::Global
        && variable.linkage != Linkage::Extern
        && variable.ty.is_some()
}

impl Split {
    /// Finds what each kernel of `module` needs. That must be as it was parsed.
    pub fn new(module: &Module<'_>, options: &Options) -> Self {
        let others = if options.relocatable {
            Others::Unknown
        } else {
            Others::None
        };
        Self::among(module, &others, options)
    }

    /// Does that for each unit of a link that has PTX.
    pub fn of_link(units: &[Unit<'_>], options: &Options) -> Result<Vec<Self>, ir::SyntaxError> {
        let texts = units.iter().filter_map(Unit::ptx);
        let modules = texts.map(ir::parse).collect::<Result<Vec<_>, _>>()?;
        let functions = modules.iter().flat_map(|module| &module.functions);
        let (mut defined, mut weak) = (BTreeSet::new(), FxHashMap::default());
        for function in functions.filter(|own| own.body.is_some()) {
            // Units that were built with other options have other code for one template.
            let opcodes = function.instructions().map(|own| own.mnemonic);
            let may_win = match function.linkage {
                Linkage::Weak => {
                    let first = weak.entry(function.name).or_insert(function);
                    !first.instructions().map(|own| own.mnemonic).eq(opcodes)
                }
                linkage => linkage == Linkage::Visible,
            };
            defined.extend(may_win.then_some(function.name));
        }
        let others = if units.iter().any(Unit::is_opaque) {
            Others::Unknown
        } else {
            Others::Define(&defined)
        };
        let split = |module| Self::among(module, &others, options);
        Ok(modules.iter().map(split).collect())
    }

    fn among(module: &Module<'_>, others: &Others<'_, '_>, options: &Options) -> Self {
        let (calls, index) = (CallGraph::new(module), Index::new(module));
        let needs = module.ids().map(|id| index.needs(id, others, options));
        let needs: Vec<_> = needs.collect();
        let variables = (module.variables.iter())
            .filter(|own| is_state(own) && is_global_data(own) && own.size != Some(1));
        let mut split = Self {
            kernels: BTreeMap::new(),
            common: index.common,
            is_debug: module.debug,
            variables: variables.map(|own| own.name.to_owned()).collect(),
            uses_variables: needs.iter().any(|own| own.uses_variables),
        };
        let kernels = (module.ids().zip(&module.functions))
            .filter(|(_, function)| function.is_kernel && function.body.is_some());
        for (kernel, function) in kernels {
            let (mut part, mut leans_on_constants) = (Part::default(), false);
            for id in calls.reachable(kernel) {
                let own = &needs[id.index()];
                part.sharing = part.sharing.max(own.sharing);
                if calls.address_taken[id.index()] || calls.calls_indirectly[id.index()] {
                    part.sharing = part.sharing.max(Sharing::Module);
                    break;
                }
                part.spans.extend_from_slice(&own.spans);
                leans_on_constants |= own.leans_on_constants;
            }
            part.spans.sort_unstable_by_key(|span| span.start);
            part.spans.dedup();
            // Its variants would be slower outside, so it leaves only to run as it is.
            let text = || split.text_of(module.text, &part);
            if leans_on_constants && !text().is_some_and(|text| can_be_proved(&text, options)) {
                part.sharing = part.sharing.max(Sharing::Module);
            }
            split.kernels.insert(function.name.to_owned(), part);
        }
        split
    }

    /// Each kernel's name, and what it shares.
    pub fn kernels(&self) -> impl Iterator<Item = (&str, Sharing)> {
        (self.kernels.iter()).map(|(name, part)| (name.as_str(), part.sharing))
    }

    /// The same for all units of a link. Of a template that several have, the linker may take any.
    pub fn kernels_of(splits: &[Self]) -> BTreeMap<&str, Sharing> {
        let mut all = BTreeMap::new();
        for (name, sharing) in splits.iter().flat_map(Self::kernels) {
            let most = all.entry(name).or_insert(sharing);
            *most = sharing.max(*most);
        }
        all
    }

    /// [`Options::tied`] for each unit. A kernel that several have gets its variants in the first.
    pub fn tied(splits: &[Self]) -> Vec<BTreeSet<String>> {
        let mut left = Self::kernels_of(splits);
        let of_unit = |split: &Self| {
            let names = split.kernels.keys();
            let tied = names.filter(|name| left.remove(name.as_str()) == Some(Sharing::Module));
            tied.cloned().collect()
        };
        splits.iter().map(of_unit).collect()
    }

    /// A module of `kernel` and what that needs, out of the `text` that was split.
    pub fn text(&self, text: &str, kernel: &str) -> Option<String> {
        self.text_of(text, self.kernels.get(kernel)?)
    }

    fn text_of(&self, text: &str, part: &Part) -> Option<String> {
        if part.sharing >= Sharing::Module {
            return None;
        }
        let mut spans: Vec<_> = self.common.iter().chain(&part.spans).collect();
        spans.sort_unstable_by_key(|span| span.start);
        spans.dedup();
        let mut out = String::new();
        for span in spans {
            out.extend([text.get(span.clone())?, "\n"]);
        }
        // ptxas insists on this section in a `-G` build. The module's own describes all its functions.
        out.extend(self.is_debug.then_some(".section .debug_info { }\n"));
        Some(out)
    }
}

/// Where a module declares the things that functions can name.
struct Index<'m, 'a> {
    module: &'m Module<'a>,
    common: Vec<Span>,
    /// The declaration of each variable.
    variables: Vec<Span>,
    /// The prototypes and the definition of each function.
    functions: Vec<Vec<Span>>,
    /// The strings of [`NAMES_SECTION`], by label.
    names: FxHashMap<&'a str, Span>,
}

impl<'m, 'a> Index<'m, 'a> {
    fn new(module: &'m Module<'a>) -> Self {
        let mut index = Self {
            module,
            common: std::iter::once(0..module.header_end).collect(),
            variables: Vec::new(),
            functions: vec![Vec::new(); module.functions.len()],
            names: FxHashMap::default(),
        };
        for item in &module.items {
            let start = item.text.as_ptr().addr() - module.text.as_ptr().addr();
            let span = start..start + item.text.len();
            match &item.kind {
                ItemKind::Variables(indexes) => {
                    index.variables.resize(indexes.end, span.clone());
                    // The alignment of dynamic shared memory is that of all its declarations.
                    let is_dynamic = |own: &Variable<'_>| {
                        (own.space, own.linkage) == (StateSpace::Shared, Linkage::Extern)
                    };
                    if module.variables[indexes.clone()].iter().any(is_dynamic) {
                        index.common.push(span);
                    }
                }
                ItemKind::Definition(id) | ItemKind::Prototype(id, _) => {
                    index.functions[id.index()].push(span)
                }
                ItemKind::Section(NAMES_SECTION) => index.add_names(span),
                // The other sections describe functions that a part does not have.
                ItemKind::Section(_) | ItemKind::Alias => {}
                ItemKind::Directive => index.common.push(span),
            }
        }
        index
    }

    /// Cuts a section at the labels that start its lines.
    fn add_names(&mut self, section: Span) {
        let (mut at, mut labels) = (section.start, Vec::new());
        for line in self.module.text[section.clone()].split_inclusive('\n') {
            labels.extend(line.trim().strip_suffix(':').map(|label| (label, at)));
            at += line.len();
        }
        let mut end = section.end - 1;
        self.common.push(end..section.end);
        for (label, start) in labels.into_iter().rev() {
            self.names.insert(label, start..end);
            end = start;
        }
        self.common.push(section.start..end);
    }

    fn needs(&self, id: FuncId, others: &Others<'_, '_>, options: &Options) -> Needs {
        let function = &self.module.functions[id.index()];
        let is_elsewhere = match (others, function.linkage) {
            (Others::None, _) => false,
            (Others::Unknown, _) => true,
            (Others::Define(names), Linkage::Weak) => names.contains(function.name),
            (Others::Define(_), _) if function.is_kernel => {
                !is_unique(function.name, function.linkage)
            }
            (Others::Define(names), _) => {
                let is_given =
                    DRIVER_FUNCTIONS.contains(&function.name) || Library::replaces(function.name);
                function.body.is_none() && (!is_given || names.contains(function.name))
            }
        };
        let mut needs = Needs {
            sharing: match function.body {
                _ if is_elsewhere && function.is_kernel && function.linkage != Linkage::Visible => {
                    Sharing::Name
                }
                _ if is_elsewhere => Sharing::Module,
                None if Library::replaces(function.name) => Sharing::Heap,
                Some(_) if !function.is_kernel => Sharing::Code,
                _ => Sharing::Variables,
            },
            spans: self.functions[id.index()].clone(),
            uses_variables: false,
            leans_on_constants: function.body.as_ref().is_some_and(leans_on_constants),
        };
        let Some(body) = &function.body else {
            return needs;
        };
        let mut is_tied = !can_import_constants(self.module, function, options);
        let can_import = |own: &Variable<'_>| {
            let is_data = matches!(own.space, StateSpace::Global | StateSpace::Const);
            let is_found = match others {
                Others::None => own.linkage != Linkage::Extern,
                _ => is_unique(own.name, own.linkage),
            };
            is_data && own.ty.is_some() && is_found
        };
        let mut variables = BTreeSet::new();
        for instruction in &body.instructions {
            let callee = instruction.call().and_then(|call| call.callee());
            for operand in &instruction.operands {
                operand.for_each_leaf(&mut |leaf| {
                    let Operand::Symbol(symbol, _) = leaf else {
                        return;
                    };
                    if let SymbolKind::Module(index) = symbol.kind {
                        variables.insert(index);
                    }
                    match (symbol.kind, self.module.variable(function, symbol.kind)) {
                        (SymbolKind::Function(id), _) if callee == Some(id) => {}
                        (_, Some(variable)) if !is_state(variable) => {}
                        (SymbolKind::Module(_), Some(own)) if can_import(own) => {
                            needs.uses_variables |= own.space == StateSpace::Global;
                        }
                        _ => is_tied = true,
                    }
                });
            }
        }
        if is_tied {
            needs.sharing = needs.sharing.max(Sharing::Module);
        }
        let declarations = variables.iter().map(|&index| self.variables[index].clone());
        needs.spans.extend(declarations);
        let inlined = body.locations.iter().filter_map(|location| {
            let (_, rest) = location.text.split_once("function_name")?;
            Some(rest.split(',').next()?.trim())
        });
        for name in inlined.collect::<BTreeSet<_>>() {
            match self.names.get(name) {
                Some(span) => needs.spans.push(span.clone()),
                // An offset into the section.
                None => needs.spans.extend(self.names.values().cloned()),
            }
        }
        needs
    }
}

#[cfg(test)]
mod tests;
