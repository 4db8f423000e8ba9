//! Tools from PyPI, in a virtual environment inside the build folder.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::folders::{cached, target_folder};
use crate::succeed;

/// The interpreter of an environment that has `requirements`.
pub fn provide(requirements: &[&str]) -> Result<PathBuf> {
    let folder = cached(target_folder()?.join("python"), |folder| {
        succeed(Command::new("python3").args(["-m", "venv"]).arg(folder))
    })?;
    let python = folder.join("bin/python");
    let install = "-m pip install --quiet --disable-pip-version-check".split(' ');
    succeed(Command::new(&python).args(install).args(requirements))?;
    Ok(python)
}
