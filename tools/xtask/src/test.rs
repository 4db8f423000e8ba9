//! Every check of the project, the quickest first.

use std::process::Command;

use anyhow::Result;

use crate::folders::target_folder;
use crate::{cargo, succeed, toolkit};

const STEPS: [&str; 4] = [
    "fmt --all --check",
    "clippy --workspace --all-targets -- --deny warnings",
    // Tests alone do not leave libgpusafe.so beside gpusafectl, where the GPU suite needs it.
    "build --workspace",
    "test --workspace --no-fail-fast",
];

pub fn run() -> Result<()> {
    let toolkit = toolkit::provide()?;
    // Without a GPU the suite shows its cases as skipped.
    let suite = Command::new(target_folder()?.join("debug/gpusafe-suite"));
    for mut step in STEPS.map(cargo).into_iter().chain([suite]) {
        succeed(step.env(toolkit::VARIABLE, &toolkit))?;
    }
    Ok(())
}
