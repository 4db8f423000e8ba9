//! The passes, in order.

use crate::analysis::{self, Addresses, Blocks};
use crate::checks::Checks;
use crate::cubin::{self, Kernel};
use crate::emit::{self, Job};
use crate::isa::Arch;
use crate::links::Links;
use crate::parameter::Parameter;
use crate::resources::Resources;
use crate::sites::Sites;
use crate::{Options, Plan, Program, Refusal, Rewritten};

/// Adds checks to kernel `name` of `cubin`, which is for `sm_NN`.
pub fn rewrite(
    cubin: &[u8],
    sm: u32,
    name: &str,
    options: &Options,
    program: &mut dyn Program,
) -> Result<Rewritten, Refusal> {
    let arch = Arch::of(sm).ok_or(Refusal::Architecture(sm))?;
    let kernel = Kernel::read(cubin, name, arch, options.in_module)?;
    let blocks = Blocks::find(&kernel)?;
    let live = analysis::live(&kernel.code, &blocks)?;
    let busy = analysis::busy(&kernel.code, &blocks, options.uninitialised)?;
    let addresses = Addresses::trace(&kernel, &blocks)?;
    let links = Links::resolve(&kernel, &addresses, program)?;
    let mut sites = Sites::classify(&kernel, &addresses, options);
    let mut resources = Resources::find(&kernel, &sites, &links, options)?;
    let checks = Checks::place(&kernel, &blocks, [&live, &busy], &mut sites, &mut resources);
    let parameter = Parameter::lay_out(&kernel, &addresses, &links, &sites, &checks)?;
    let job = Job {
        kernel: &kernel,
        live: &live,
        links: &links,
        sites: &sites,
        resources: &resources,
        checks: &checks,
        parameter: &parameter,
        options,
    };
    let changes = emit::kernel(&job)?;
    let rewritten = match options.in_module {
        true => cubin::extend(&kernel, &changes)?,
        false => cubin::write(&kernel, &changes)?,
    };
    let plan = Plan::new(cubin, &kernel, &links, (&addresses, &sites), parameter);
    Ok(Rewritten {
        cubin: rewritten,
        plan,
        variables: links.variables.iter().map(|variable| variable.1).collect(),
    })
}
