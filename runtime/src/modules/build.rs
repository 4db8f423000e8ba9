//! Decides how a module is checked, and compiles what cannot wait for a launch.

use std::collections::BTreeMap;

use gpusafe_container::{self as container, CompileOptions, Cubin, Kind, Selected};
use gpusafe_options::OnError;
use gpusafe_ptx::split::{Sharing, Split};
use gpusafe_ptx::{Entries, Instrumented, ModulePlan, Options, Unit, ir};
use gpusafe_report::{closed_ptx, closed_reason};
use serde::{Deserialize, Serialize};

use super::Modules;
use super::frames::Measured;
use super::job::{self, Notice, Refusal, Subject};
use super::key::Key;
use super::relink::{self, Source};
use super::{compiler, occupancy};
use crate::contexts::stack::Frames;

/// The most PTX that a module may have. Parsing takes about twenty times that in memory.
const MAX_MODULE_BYTES: usize = 256 << 20;
/// The most PTX that is instrumented and compiled in one piece, which then takes minutes.
const MAX_PIECE_BYTES: usize = 16 << 20;
/// With more PTX than this, a module is not compiled only to pad variables that no kernel names.
const LARGE_PTX_BYTES: usize = 128 << 10;

/// What the program asked CUDA to load.
pub struct Request<'a> {
    pub image: &'a [u8],
    /// The relocatable units that `image` was linked from, if it was.
    pub units: Vec<&'a [u8]>,
    /// The program's options for compiling PTX, as ptxas spells them.
    pub jit_options: String,
    pub sm: u32,
}

/// Checked machine code. The plans are those of its instrumented units.
#[derive(Serialize, Deserialize)]
pub struct Built {
    pub plans: Vec<ModulePlan>,
    #[serde(with = "serde_bytes")]
    pub cubin: Vec<u8>,
    /// What the checks do to its stack, if CUDA cannot tell how deep that gets.
    pub frames: Option<Frames>,
}

/// How a module is checked.
#[derive(Serialize, Deserialize)]
pub struct Form {
    /// What CUDA loads in place of the program's image, if anything.
    pub whole: Option<Built>,
    /// For each unit with PTX, the kernels that are compiled apart when they are launched.
    pub splits: Vec<Split>,
    /// Up to this, what a kernel shares leaves it without checks in the module that CUDA has.
    pub unchecked: Option<Sharing>,
}

/// The checked form of `request`, or why there is none.
pub fn build(modules: &Modules, request: &Request<'_>, key: Key) -> Result<Form, String> {
    let make = |notice: &Notice| make(modules, request, key.tag(), notice);
    job::cached(modules, key, || Subject::Module(None), make)
}

/// The registers of each kernel of `cubin`.
pub fn registers(cubin: &[u8]) -> Result<BTreeMap<String, u32>, Refusal> {
    let kernels = Cubin::parse(cubin)?.kernels()?.into_iter();
    Ok(kernels
        .map(|kernel| (kernel.name, kernel.registers))
        .collect())
}

/// The PTX of what CUDA would run of `image`, as the driver's compiler takes it.
pub fn select(image: &[u8], sm: u32, jit_options: &str) -> Result<Selected, container::Error> {
    let mut selected = container::select(image, sm)?;
    if container::choose(image, sm)?.kind == Kind::Ptx {
        // CUDA would have compiled this PTX itself, with the program's options.
        let options = format!("{} {}", selected.options.command_line(), jit_options);
        selected.options = CompileOptions::parse(&options);
    }
    selected.limit_version(compiler::newest_ptx());
    Ok(selected)
}

/// Whether every finding ends the process, so that a thread which makes one need not go on.
pub fn halts(options: &gpusafe_options::Options) -> bool {
    options.on_error == OnError::Stop
        && !is_permissive(options)
        && options.kernel_include.is_empty()
        && options.kernel_exclude.is_empty()
}

/// Whether a bad access happens if it cannot fault. Checks cannot tell which findings the host will
/// suppress, and the program may mean those accesses.
pub fn is_permissive(options: &gpusafe_options::Options) -> bool {
    !options.report.suppressions.is_empty()
}

/// What all PTX of this process is instrumented with. `registers` are those of the original kernels.
pub fn options(modules: &Modules, sm: u32, tag: u64, registers: BTreeMap<String, u32>) -> Options {
    let (major, minor) = compiler::newest_ptx();
    let excluded = registers.keys();
    let excluded = excluded.filter(|name| !modules.process.options.checks_kernel(name));
    Options {
        metadata_address: modules.shared.address(),
        tag,
        halt: halts(&modules.process.options),
        permissive: is_permissive(&modules.process.options),
        uninitialised: modules.process.options.uninitialised,
        skip: excluded.cloned().collect(),
        registers,
        newest_version: (major.into(), minor.into()),
        device_sm: sm,
        ..Options::default()
    }
}

fn within(limit: usize, ptx: &str) -> Result<&str, Refusal> {
    if ptx.len() > limit {
        return Err(Refusal::Settled(format!(
            "it needs {} MiB of PTX at once, over the limit of {} MiB",
            ptx.len().div_ceil(1 << 20),
            limit >> 20
        )));
    }
    Ok(ptx)
}

/// Plans the checks of one piece of PTX.
pub fn plan(ptx: &str, options: &Options) -> Result<ModulePlan, Refusal> {
    Ok(gpusafe_ptx::plan(within(MAX_PIECE_BYTES, ptx)?, options)?)
}

/// One instrumented unit.
pub struct Compiled {
    pub plan: ModulePlan,
    pub code: Vec<u8>,
    pub frames: Measured,
}

impl From<Compiled> for Built {
    fn from(unit: Compiled) -> Self {
        let plans = vec![unit.plan];
        Self {
            frames: unit.frames.growth(&plans),
            plans,
            cubin: unit.code,
        }
    }
}

/// Instruments `ptx`, which is all or a part of `source`, and compiles that.
pub fn compile(ptx: &str, source: &Selected, options: &Options) -> Result<Compiled, Refusal> {
    let Instrumented { ptx: checked, plan } =
        gpusafe_ptx::instrument(within(MAX_PIECE_BYTES, ptx)?, options)?;
    // The library has a kernel of its own, which ptxas must see but which is never launched.
    let only = (plan.kernels.first()).filter(|_| matches!(options.entries, Entries::Only(_)));
    let (sm, only) = (options.device_sm, only.map(|kernel| kernel.name.as_str()));
    let compile = |ptx| compiler::compile_and_tell(ptx, source.target, &source.options, sm, only);
    let (code, log) = compile(&checked)
        .map_err(|why| Refusal::Failed(format!("the checked PTX did not compile: {why}")))?;
    let recurses = plan.recursive.iter().any(|name| log.contains(name));
    let original = recurses.then(|| compile(ptx).ok()).flatten();
    let frames = Measured::new(&original.unwrap_or_default().1, &log);
    Ok(Compiled { plan, code, frames })
}

/// The machine code that CUDA would run of `request`, if the image has that.
pub fn machine_code(request: &Request<'_>) -> Option<Vec<u8>> {
    let code = container::choose(request.image, request.sm).ok()?;
    (code.kind == Kind::Cubin).then(|| code.bytes.into_owned())
}

/// The PTX of each unit of `request` that has some, in the order of [`Form::splits`].
pub fn texts(request: &Request<'_>) -> Result<Vec<Selected>, Refusal> {
    match relink::sources(request) {
        Some(sources) => Ok(sources?.into_iter().filter_map(Source::ptx).collect()),
        None => Ok(vec![select(
            request.image,
            request.sm,
            &request.jit_options,
        )?]),
    }
}

/// Whether a module of these `splits`, with so many `bytes` of PTX, must be compiled at load.
fn needs_whole(splits: &[Split], bytes: usize, notice: &Notice) -> bool {
    let kernels = splits.iter().flat_map(Split::kernels);
    let most_shared = kernels.max_by_key(|&(_, sharing)| sharing);
    notice.rename(Subject::Module(most_shared.map(|(name, _)| name.into())));
    let needs_padding = |split: &Split| {
        split.uses_variables || (!split.variables.is_empty() && bytes <= LARGE_PTX_BYTES)
    };
    most_shared.is_some_and(|(_, sharing)| sharing > Sharing::Code)
        || splits.iter().any(needs_padding)
}

fn make(
    modules: &Modules,
    request: &Request<'_>,
    tag: u64,
    notice: &Notice,
) -> Result<Form, Refusal> {
    let mut options = options(modules, request.sm, tag, BTreeMap::new());
    let form = |splits, whole: Option<Built>, in_whole| Form {
        splits,
        unchecked: whole.as_ref().map_or(Some(Sharing::Code), |_| in_whole),
        whole,
    };
    if let Some(sources) = relink::sources(request).transpose()? {
        let units: Vec<_> = sources.iter().map(Source::unit).collect();
        let splits = Split::of_link(&units, &options)?;
        let bytes = units.iter().filter_map(Unit::ptx).map(str::len).sum();
        let is_needed = needs_whole(&splits, bytes, notice) || units.iter().any(Unit::is_opaque);
        let whole = is_needed.then(|| relink::link(modules, request, sources, &splits, tag));
        // Any kernel of a link may be launched by another.
        return Ok(form(splits, whole.transpose()?, None));
    }
    let source = select(request.image, request.sm, &request.jit_options)?;
    // A closed library that is linked statically is known by the names of its kernels.
    if let Some(library) = closed_ptx(&source.ptx) {
        return Err(Refusal::Settled(closed_reason(library)));
    }
    options.relocatable = source.options.relocatable;
    let module = ir::parse(within(MAX_MODULE_BYTES, &source.ptx)?)?;
    let splits = vec![Split::new(&module, &options)];
    drop(module);
    let whole = (needs_whole(&splits, source.ptx.len(), notice) || options.relocatable)
        .then(|| make_whole(modules, request, &source, &splits[0], tag));
    Ok(form(splits, whole.transpose()?, Some(Sharing::Variables)))
}

/// The module with its variables padded, and checks in each kernel that shares more than those.
fn make_whole(
    modules: &Modules,
    request: &Request<'_>,
    source: &Selected,
    split: &Split,
    tag: u64,
) -> Result<Built, Refusal> {
    let compile_original = || {
        let ptx = within(MAX_PIECE_BYTES, &source.ptx)?;
        compiler::compile(ptx, source.target, &source.options, request.sm)
            .map_err(|why| Refusal::Failed(format!("its PTX does not compile: {why}")))
    };
    let original = machine_code(request).map_or_else(compile_original, Ok)?;
    let mut options = options(modules, request.sm, tag, registers(&original)?);
    options.relocatable = source.options.relocatable;
    options.entries = Entries::Lookups;
    options.tied = Split::tied(std::slice::from_ref(split)).remove(0);
    let apart = split
        .kernels()
        .filter(|&(_, own)| own == Sharing::Variables);
    options.skip.extend(apart.map(|(name, _)| name.into()));
    let mut built = Built::from(compile(&source.ptx, source, &options)?);
    if occupancy::keep(&options.registers, &mut built.cubin).is_err() {
        // The driver's compiler may give an unchanged kernel more registers than the toolkit's did.
        options.caps_all = true;
        built = compile(&source.ptx, source, &options)?.into();
        occupancy::keep(&options.registers, &mut built.cubin)?;
    }
    Ok(built)
}
