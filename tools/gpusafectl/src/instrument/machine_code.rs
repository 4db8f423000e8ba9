//! Adds the checks to the machine code of a module that has no usable PTX.

use anyhow::{Result, bail};
use gpusafe_container::{self as container, Cubin, Embedded, Fatbin, Kind};
use gpusafe_report::{closed_kernel, closed_reason};
use gpusafe_sass::isa::Arch;
use gpusafe_sass::{Offline, Options, rewrite};

use super::{Module, Row};

/// None if the image has no linked machine code for `arch`, or for any GPU whose code is known.
pub(super) fn checked(
    embedded: &Embedded<'_>,
    arch: Option<u32>,
    halts: bool,
) -> Option<Result<Module>> {
    let newest = || match Fatbin::parse(embedded.image) {
        Ok(fatbin) => {
            let cubins = fatbin
                .entries
                .iter()
                .filter(|entry| entry.kind == Kind::Cubin);
            cubins
                .map(|entry| entry.target.sm)
                .filter(|&sm| Arch::of(sm).is_some())
                .max()
        }
        Err(_) => Some(Cubin::parse(embedded.image).ok()?.target().sm),
    };
    let device = arch.or_else(newest).filter(|_| !embedded.unit)?;
    let code = container::choose(embedded.image, device).ok()?;
    let target = Cubin::parse(&code.bytes).ok()?.target();
    (target.runs_on(device) && Arch::of(target.sm).is_some())
        .then(|| module(&code.bytes, target.sm, halts))
}

fn module(cubin: &[u8], sm: u32, halts: bool) -> Result<Module> {
    let kernels = Cubin::parse(cubin)?.kernels()?;
    if let Some(library) = kernels
        .iter()
        .find_map(|kernel| closed_kernel(&kernel.name))
    {
        bail!(closed_reason(library));
    }
    let source = format!("{} bytes of machine code for sm_{sm}", cubin.len());
    let (mut module, options) = (
        Module {
            source,
            kernels: Vec::new(),
            files: Vec::new(),
        },
        Options {
            halts,
            ..Options::default()
        },
    );
    for kernel in kernels {
        let outcome = rewrite(cubin, sm, &kernel.name, &options, &mut Offline);
        module.kernels.push(Row {
            name: kernel.name,
            counts: outcome
                .as_ref()
                .map(|rewritten| rewritten.plan.counts)
                .unwrap_or_default(),
            unchecked_reason: outcome.as_ref().err().map(ToString::to_string),
        });
        module
            .files
            .extend(outcome.map(|rewritten| ("cubin", rewritten.cubin)));
    }
    Ok(module)
}
