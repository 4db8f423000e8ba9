//! Where tasks put what they make and fetch.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Cargo's build folder, which this program lies two levels below.
pub fn target_folder() -> Result<PathBuf> {
    let executable = std::env::current_exe()?;
    Ok(executable
        .ancestors()
        .nth(2)
        .context("xtask is not in a build folder")?
        .into())
}

/// Makes `folder` exist and hold nothing.
pub fn empty_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}

/// Has `fill` make `folder`, unless it is there. An interrupted one is started again.
pub fn cached(folder: PathBuf, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let stamp = folder.join(".complete");
    if !stamp.exists() {
        empty_folder(&folder)?;
        fill(&folder)?;
        fs::write(stamp, "")?;
    }
    Ok(folder)
}
