//! The compiler: a module is parsed once, goes through the passes in order, and is printed once.

use std::sync::Arc;

use bumpalo::Bump;

use crate::device::{Library, is_library_symbol};
use crate::ir::{self, Editor, FuncId, Module, SyntaxError, Violation};
use crate::passes::{
    allocas, checks, deferred, imports, inline, library, padding, shared, spills, tags,
};
use crate::{Instrumented, Link, ModulePlan, Options};

type Pass = fn(&mut Context<'_, '_>) -> Result<(), SyntaxError>;

/// Lists passes with their names.
macro_rules! passes {
    ($($pass:path,)*) => { &[$((stringify!($pass), $pass)),*] };
}

/// The passes that decide what is checked, and how.
const PLANNING: &[(&str, Pass)] = passes![
    // Prepare what the analyses must see.
    shared::hoist_arrays,
    tags::insert,
    // Analyse each function, and quote it again with its checks, once for each variant.
    checks::plan,
];

/// The passes that follow, unless only the plan is wanted.
const REWRITING: &[(&str, Pass)] = passes![
    checks::install,
    // Complete the checked functions.
    allocas::hide_saved_stack_pointers,
    deferred::redirect_exits,
    shared::withdraw_lists,
    spills::insert,
    tags::lower,
    // Complete the module.
    imports::replace_variables,
    padding::pad_variables,
    library::link,
    inline::expand_calls,
    allocas::wrap,
];

/// What the passes work on.
pub(crate) struct Context<'o, 'a> {
    pub editor: Editor<'a>,
    pub options: &'o Options,
    pub link: Arc<Link>,
    pub library: Library,
    /// The functions that [`checks::plan`] has quoted, until they are installed.
    pub copies: Vec<checks::FunctionCopy>,
    /// The functions that have been.
    pub checked: Vec<Checked>,
    pub plan: ModulePlan,
}

/// What later passes need to know of a function that has been given checks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checked {
    pub id: FuncId,
    /// The most registers that it may use.
    pub registers: Option<u32>,
    pub traits: crate::emit::Traits,
}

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
    /// The pass of this name has written something that does not parse.
    #[error("{0} failed on its PTX ({1}); please report this")]
    Unparsable(&'static str, SyntaxError),
    /// The pass of this name has broken the module. Only debug builds look for that.
    #[error("{0} failed on its PTX ({1}); please report this")]
    Invalid(&'static str, Violation),
}

/// Adds a bounds check to every memory access of a PTX module that needs one.
pub fn instrument(ptx: &str, options: &Options) -> Result<Instrumented, Error> {
    let strings = Bump::new();
    let context = run(&[PLANNING, REWRITING].concat(), ptx, options, &strings)?;
    Ok(Instrumented {
        ptx: context.editor.module.to_string(),
        plan: context.plan,
    })
}

/// What the plan of [`instrument`] says of the kernels and their stacks, in less time. It has no
/// sites and no variables.
pub fn plan(ptx: &str, options: &Options) -> Result<ModulePlan, Error> {
    let strings = Bump::new();
    let plan = run(PLANNING, ptx, options, &strings)?.plan;
    Ok(ModulePlan {
        sites: Vec::new(),
        ..plan
    })
}

fn run<'o, 'a>(
    passes: &[(&'static str, Pass)],
    ptx: &'a str,
    options: &'o Options,
    strings: &'a Bump,
) -> Result<Context<'o, 'a>, Error> {
    let module = ir::parse(ptx).map_err(Error::Syntax)?;
    accept(&module, options)?;
    // What is wrong with the input is for ptxas to say.
    let verifies = cfg!(debug_assertions) && ir::verify(&module, |_| false).is_ok();
    let mut context = Context {
        link: (options.link.clone()).unwrap_or_else(|| Link::alone(&module, options).into()),
        library: Library::for_module(&module, options),
        editor: Editor::new(module, strings),
        options,
        copies: Vec::new(),
        checked: Vec::new(),
        plan: ModulePlan {
            tag: options.tag,
            ..ModulePlan::default()
        },
    };
    for &(name, pass) in passes {
        pass(&mut context).map_err(|error| Error::Unparsable(name, error))?;
        if verifies {
            let is_promised = |name: &str| !context.library.is_linked() && is_library_symbol(name);
            ir::verify(&context.editor.module, is_promised)
                .map_err(|found| Error::Invalid(name, found))?;
        }
    }
    Ok(context)
}

fn accept(module: &Module<'_>, options: &Options) -> Result<(), Error> {
    if module.address_bits != 64 {
        return Err(Error::AddressSize(module.address_bits));
    }
    if module
        .variables
        .iter()
        .any(|own| is_library_symbol(own.name))
    {
        return Err(Error::AlreadyInstrumented);
    }
    if options.device_sm != 0 && allocas::may_miscompile(module, options) {
        return Err(Error::Alloca);
    }
    Ok(())
}
