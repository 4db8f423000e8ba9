//! `cargo xtask package`: the Debian packages, the wheel and the files for fleets.

mod binaries;
mod deb;
mod tree;
mod wheel;

use std::path::PathBuf;

use anyhow::Result;

use crate::folders::{empty_folder, target_folder};
use binaries::Binaries;
pub use binaries::old_glibc;
pub use deb::SHIM_SOURCES;
use tree::Tree;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The file with the licences of the crates that gpusafe uses.
const NOTICES: &str = "THIRD-PARTY-NOTICES";

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Pack a quick, unoptimised build for this machine's glibc
    #[arg(long)]
    pub debug: bool,
}

/// Gives the folder that holds the results.
pub fn run(arguments: &Arguments) -> Result<PathBuf> {
    let work = target_folder()?.join("package");
    let binaries = Binaries::build(&work, arguments.debug)?;
    let dist = target_folder()?.join("dist");
    empty_folder(&dist)?;
    deb::main_package(&binaries, &Tree::new(work.join("deb"))?, &dist)?;
    deb::dkms_package(&Tree::new(work.join("dkms"))?, &dist)?;
    wheel::build(&binaries, &Tree::new(work.join("wheel"))?, &dist)?;
    let fleet = Tree::new(dist.join("fleet"))?;
    for name in ["Containerfile", "alerts.yaml", "cdi.yaml", "daemonset.yaml"] {
        fleet.fill_in(format!("packaging/fleet/{name}"), name, &[])?;
    }
    Ok(dist)
}
