//! Instruments a whole module: decides what to do with each function, and splices the new text.

mod link;
mod rewrite;
mod survey;

use crate::device::{Library, frames, inline, padding, shared, stack};
use crate::syntax::{self, FuncId, Linkage, Module, StateSpace, SyntaxError};
use crate::text::splice;
use crate::{Instrumented, ModulePlan, Options};
pub use link::{Link, Unit};
use rewrite::Rewriter;
use survey::Survey;

/// Bytes of a module's constant variables above which the library leaves the rest of the bank alone.
const FULL_CONSTANT_BANK: u64 = 60 << 10;

/// Why a module cannot be instrumented.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The text is not PTX.
    #[error("not valid PTX: {0}")]
    Syntax(SyntaxError),
    /// The module is for a 32-bit host.
    #[error("the PTX has {0}-bit addresses; build it for a 64-bit host")]
    AddressSize(u32),
    /// The text is gpusafe's own output.
    #[error("the PTX is already instrumented")]
    AlreadyInstrumented,
    /// With checks, ptxas might break a correct function.
    #[error(
        "a device function uses alloca; checking that needs driver 580 and a GPU from Ampere on"
    )]
    Alloca,
}

// Not `#[from]`: that makes it the source too, and a chain of causes would print it twice.
impl From<SyntaxError> for Error {
    fn from(error: SyntaxError) -> Self {
        Self::Syntax(error)
    }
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
    if options.device_sm != 0 && stack::may_miscompile(&module, options) {
        return Err(Error::Alloca);
    }
    let link = (options.link.clone()).unwrap_or_else(|| Link::alone(&module, options).into());
    let hoisted = shared::hoist(&module, options, &link);
    let module = match &hoisted {
        Some(text) => syntax::parse(text)?,
        None => module,
    };
    let with_epochs = frames::rewrite(&module, options, &link);
    let module = match &with_epochs {
        Some(text) => syntax::parse(text)?,
        None => module,
    };
    let survey = Survey::new(&module, options);
    let mut sites = Vec::new();
    let subjects: Vec<_> = (0..module.functions.len())
        .filter_map(|index| survey.subject(FuncId::new(index), &mut sites))
        .collect();
    let mut rewriter = Rewriter::new(&survey, &subjects, &link, library(&module, options));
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

    let padded = padding::pad(&module, options, &survey.imports, &mut rewriter.edits);
    let imports = survey.imports.declare(&module, &mut rewriter.edits);
    let mut ptx = splice(module.text, rewriter.edits);
    if with_epochs.is_some() {
        ptx = rewriter.library.lower(&ptx);
    }
    let linked = rewriter.library.finish(sites.len());
    ptx = inline::expand(ptx, &linked.text)?;
    if !linked.text.is_empty() {
        ptx.insert_str(module.header_end, &format!("\n\n{}", linked.text));
    }
    let ptx = stack::wrap(&module, ptx, options)?;
    let globals = module
        .variables
        .iter()
        .enumerate()
        .filter(|&(index, variable)| {
            variable.space == StateSpace::Global
                && !survey.imports.has(index)
                && variable.linkage != Linkage::Extern
                && variable.ty.is_some()
        });
    let plan = ModulePlan {
        tag: options.tag,
        kernels,
        sites,
        globals: globals
            .map(|(_, variable)| variable.name.to_owned())
            .collect(),
        padded,
        env_symbol: linked.env_symbol,
        hits_symbol: linked.hits_symbol,
        uses_heap: linked.uses_heap,
        unbounded_stack: frames::has_unbounded_stack(&module, &survey.calls, options, &link),
        recursive: link.recursive.clone(),
        has_alloca: (module.functions.iter().flat_map(|own| &own.body)).any(frames::has_alloca),
        imports,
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
