//! `cargo xtask test-shim`: builds the kernel shim with DKMS, and tests it in a virtual machine.
//!
//! Kernels, their headers and DKMS are unpacked into the build folder. Nothing is installed, and
//! no module is ever loaded outside the guest.

mod guest;
pub mod kernel;
mod modules;
mod tools;

use std::panic::resume_unwind;
use std::thread;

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
    tools::check()?;
    let work = target_folder()?.join("shim");
    let programs = guest::build_programs()?;
    let mut guests = Vec::new();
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
        guests.push((kernel, root));
    }
    // Each guest is emulated on one thread, so they run side by side.
    thread::scope(|scope| {
        let filter = arguments.filter.as_deref();
        let running: Vec<_> = (guests.iter())
            .map(|(kernel, root)| scope.spawn(move || guest::boot(kernel, root, filter)))
            .collect();
        let mut running = running.into_iter();
        running.try_for_each(|guest| guest.join().unwrap_or_else(|it| resume_unwind(it)))
    })
}
