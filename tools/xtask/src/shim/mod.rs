//! `cargo xtask test-shim`: builds the kernel shim with DKMS, and tests it in a virtual machine.
//!
//! Kernels, their headers and DKMS are unpacked into the build folder. Nothing is installed, and
//! no module is ever loaded outside the guest.

mod guest;
pub mod kernel;
mod modules;

use anyhow::Result;

use crate::folders::{empty_folder, target_folder};

#[derive(clap::Args)]
pub struct Arguments {
    /// Use one kernel only
    #[arg(long, value_parser = kernel::SERIES.map(|(series, _)| series))]
    kernel: Option<String>,
    /// Run only the tests whose names hold this
    filter: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let work = target_folder()?.join("shim");
    let programs = guest::build_programs()?;
    for series in kernel::SERIES {
        if arguments.kernel.as_ref().is_some_and(|it| it != series.0) {
            continue;
        }
        let kernel = kernel::provide(series)?;
        let scratch = work.join(&kernel.release);
        empty_folder(&scratch)?;
        let root = scratch.join("root");
        modules::build(&kernel, &scratch, &root.join("modules"))?;
        guest::furnish(&root, &programs)?;
        guest::boot(&kernel, &root, arguments.filter.as_deref())?;
    }
    Ok(())
}
