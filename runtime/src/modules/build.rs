//! Turns an image into checked machine code, through the cache.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use gpusafe_container::{self as container, CompileOptions, Cubin, Kind, Selected};
use gpusafe_options::OnError;
use gpusafe_ptx::{Link, ModulePlan, Options, Unit, separate, syntax};
use gpusafe_report::{closed_ptx, closed_reason};
use serde::{Deserialize, Serialize};

use super::compiler::{self, Input};
use super::costs::Costs;
use super::key::key;
use crate::process::Runtime;

/// With more PTX than this, compiling it whole takes seconds.
const LARGE_PTX_BYTES: usize = 128 << 10;
/// With more checked PTX than this, ptxas takes over ten seconds, and the user is told why. The
/// original's size is no guide: a kernel that is mostly accesses grows more than tenfold.
const SLOW_PTX_BYTES: usize = 2 << 20;
/// For the analyses and the driver's compiler, which recurse. The program's thread may have little.
const STACK_BYTES: usize = 64 << 20;

/// What the program asked CUDA to load.
pub struct Request<'a> {
    pub image: &'a [u8],
    /// The relocatable units that `image` was linked from, if it was.
    pub units: Vec<&'a [u8]>,
    /// The program's options for compiling PTX, as ptxas spells them.
    pub jit_options: String,
    pub sm: u32,
    /// The one kernel to build, of a module that is built [`Form::ByKernel`].
    pub kernel: Option<&'a str>,
}

/// Checked machine code. The plans are those of its instrumented units.
#[derive(Serialize, Deserialize)]
pub struct Built {
    pub plans: Vec<ModulePlan>,
    #[serde(with = "serde_bytes")]
    pub cubin: Vec<u8>,
}

/// How a module is checked.
#[derive(Serialize, Deserialize)]
pub enum Form {
    Checked(Built),
    /// Ask again for each kernel that is used.
    ByKernel(Costs),
}

/// Why a module runs unchanged.
#[derive(Serialize, Deserialize)]
enum Refusal {
    /// It would be the same next time.
    Settled(String),
    /// The compiler failed, perhaps for want of memory.
    Failed(String),
}

impl<E: std::error::Error> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Settled(error.to_string())
    }
}

/// The checked form of `request`, or why there is none.
pub fn build(runtime: &Runtime, request: &Request<'_>) -> Result<Form, String> {
    let (name, tag) = key(runtime, request);
    let not_cached = |error| {
        runtime.note(format!(
            "compiled modules are not cached: {error}; choose a folder with --cache-dir"
        ))
    };
    let cache =
        (runtime.modules.cache.as_ref()).and_then(|cache| cache.open().map_err(not_cached).ok());
    let cached = || postcard::from_bytes::<Result<Form, Refusal>>(&cache?.read(&name)?).ok();
    let outcome = cached().unwrap_or_else(|| {
        let _turn = cache.and_then(|cache| cache.turn(&name));
        cached().unwrap_or_else(|| {
            let start = Instant::now();
            let make = || gpusafe_report::with_stack(STACK_BYTES, || make(runtime, request, tag));
            let outcome = catch_unwind(AssertUnwindSafe(make)).unwrap_or_else(|_| {
                Err(Refusal::Settled(
                    "gpusafe failed on its PTX; please report this".into(),
                ))
            });
            tracing::debug!("built module {tag:016x} in {:?}", start.elapsed());
            if let (Some(cache), Ok(bytes)) = (cache, postcard::to_stdvec(&outcome))
                && !matches!(outcome, Err(Refusal::Failed(_)))
                && let Err(error) = cache.write(&name, &bytes)
            {
                not_cached(error);
            }
            outcome
        })
    });
    outcome.map_err(|(Refusal::Settled(why) | Refusal::Failed(why))| why)
}

fn registers(cubin: &[u8]) -> Result<BTreeMap<String, u32>, Refusal> {
    Ok(Cubin::parse(cubin)?
        .kernels()?
        .into_iter()
        .map(|kernel| (kernel.name, kernel.registers))
        .collect())
}

pub fn select(image: &[u8], sm: u32, jit_options: &str) -> Result<Selected, container::Error> {
    let mut selected = container::select(image, sm)?;
    if container::choose(image, sm)?.kind == Kind::Ptx {
        // CUDA would have compiled this PTX itself, with the program's options.
        let options = format!("{} {}", selected.options.command_line(), jit_options);
        selected.options = CompileOptions::parse(&options);
    }
    Ok(selected)
}

/// Whether every finding ends the process, so that a thread which makes one need not go on.
pub fn halts(options: &gpusafe_options::Options) -> bool {
    options.on_error == OnError::Stop
        && options.report.suppressions.is_empty()
        && options.kernel_include.is_empty()
        && options.kernel_exclude.is_empty()
}

/// The kernels' costs, if it pays to wait and see which of them are used.
fn costs_apart(selected: &Selected) -> Option<Costs> {
    if selected.ptx.len() <= LARGE_PTX_BYTES || selected.options.relocatable {
        return None;
    }
    let module = syntax::parse(&selected.ptx).ok()?;
    Some(Costs::of(&module)).filter(|costs| costs.kernels() > 1 && separate::is_separable(&module))
}

fn make(runtime: &Runtime, request: &Request<'_>, tag: u64) -> Result<Form, Refusal> {
    if !request.units.is_empty() {
        return make_linked(runtime, request, tag).map(Form::Checked);
    }
    let cubin = Cubin::parse(request.image).ok();
    if let Some((units, options)) = cubin.and_then(|cubin| cubin.linked_ptx()) {
        let request = Request {
            units: units.iter().map(String::as_bytes).collect(),
            jit_options: options.command_line(),
            ..*request
        };
        return make_linked(runtime, &request, tag).map(Form::Checked);
    }
    let mut selected = select(request.image, request.sm, &request.jit_options)?;
    // A closed library that is linked statically is known by the names of its kernels.
    if let Some(library) = closed_ptx(&selected.ptx) {
        return Err(Refusal::Settled(closed_reason(library)));
    }
    if let Some(kernel) = request.kernel {
        let part = separate::separate(&syntax::parse(&selected.ptx)?, kernel);
        selected.ptx =
            part.ok_or_else(|| Refusal::Settled("it is not in its module's PTX".into()))?;
    } else if let Some(costs) = costs_apart(&selected) {
        return Ok(Form::ByKernel(costs));
    }
    if selected.registers.is_empty() {
        let original = compiler::compile(
            &selected.ptx,
            selected.target,
            &selected.options,
            request.sm,
        );
        selected.registers = registers(
            &original.map_err(|why| Refusal::Failed(format!("its PTX does not compile: {why}")))?,
        )?;
    }
    let (plan, cubin) = make_unit(runtime, request, selected, None, tag)?;
    Ok(Form::Checked(Built {
        plans: vec![plan],
        cubin,
    }))
}

fn make_unit(
    runtime: &Runtime,
    request: &Request<'_>,
    mut selected: Selected,
    link: Option<Arc<Link>>,
    tag: u64,
) -> Result<(ModulePlan, Vec<u8>), Refusal> {
    let (major, minor) = compiler::newest_ptx();
    selected.limit_version((major, minor));
    let options = Options {
        metadata_address: runtime.shared.address(),
        tag,
        relocatable: selected.options.relocatable,
        linked_alone: request.units.len() == 1,
        link,
        halt: halts(&runtime.options),
        skip: selected
            .registers
            .keys()
            .filter(|name| !runtime.options.checks_kernel(name))
            .cloned()
            .collect(),
        registers: selected.registers,
        newest_version: (major.into(), minor.into()),
        device_sm: request.sm,
    };
    let checked = gpusafe_ptx::instrument(&selected.ptx, &options)?;
    if checked.ptx.len() > SLOW_PTX_BYTES {
        runtime.findings.warn(format_args!(
            "compiling {} MB of checked PTX; later runs take it from the cache",
            checked.ptx.len() >> 20
        ));
    }
    let cubin = compiler::compile(&checked.ptx, selected.target, &selected.options, request.sm);
    Ok((
        checked.plan,
        cubin.map_err(|why| Refusal::Failed(format!("the checked PTX did not compile: {why}")))?,
    ))
}

/// Instruments each unit that has PTX, and links them again with those that have none.
fn make_linked(runtime: &Runtime, request: &Request<'_>, tag: u64) -> Result<Built, Refusal> {
    let linked = container::choose(request.image, request.sm)
        .ok()
        .filter(|code| code.kind == Kind::Cubin);
    let linked_registers = linked
        .map(|code| registers(&code.bytes))
        .transpose()?
        .unwrap_or_default();
    let (mut units, mut refusal) = (Vec::new(), None);
    for unit in &request.units {
        let is_host = matches!(Input::of(unit), Input::HostObject | Input::HostArchive);
        units.push(
            match (!is_host).then(|| select(unit, request.sm, &request.jit_options)) {
                None => Err(unit.to_vec()),
                Some(Ok(selected)) if closed_ptx(&selected.ptx).is_some() => {
                    Err(container::choose(unit, request.sm)?.bytes.into_owned())
                }
                Some(Ok(mut selected)) => {
                    selected.limit_version(compiler::newest_ptx());
                    Ok(selected)
                }
                Some(Err(why)) => {
                    refusal.get_or_insert(why);
                    Err(container::choose(unit, request.sm)?.bytes.into_owned())
                }
            },
        );
    }
    let surveyed = units.iter().map(|unit| match unit {
        Ok(selected) => Unit::Ptx(&selected.ptx),
        Err(code) => Unit::MachineCode(code),
    });
    let link = Arc::new(Link::survey(
        &surveyed.collect::<Vec<_>>(),
        &linked_registers,
    ));
    let (mut plans, mut inputs) = (Vec::new(), Vec::new());
    for (index, unit) in (0..).zip(units) {
        match unit {
            Ok(mut selected) => {
                selected.options.relocatable = true;
                selected.registers.clone_from(&linked_registers);
                let (link, tag) = (Some(link.clone()), tag.wrapping_add(index));
                let (plan, code) = make_unit(runtime, request, selected, link, tag)?;
                plans.push(plan);
                inputs.push(code);
            }
            Err(code) => inputs.push(code),
        }
    }
    if plans.is_empty() {
        return Err(refusal.map_or_else(
            || Refusal::Settled("it was linked from machine code only".into()),
            Refusal::from,
        ));
    }
    let cubin = compiler::link(&inputs)
        .map_err(|why| Refusal::Failed(format!("the checked units did not link: {why}")))?;
    Ok(Built { plans, cubin })
}
