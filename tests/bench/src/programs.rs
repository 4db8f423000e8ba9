//! Where the programs' sources and executables are, and building the ones that are out of date.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gpusafe_suite::nvcc::{Build, Nvcc};
use gpusafe_suite::parallel;

use crate::catalog::Column;

/// How CUDA 13.0 asks for memcheck's checks to be compiled in.
const SANITIZE: &str = "--sanitize=memcheck";

pub struct Programs {
    pub sources: PathBuf,
    pub executables: PathBuf,
}

impl Programs {
    /// How to make the executable that `column` runs.
    pub fn build_of(&self, program: &str, column: Column) -> Build {
        let (suffix, flags) = match column {
            Column::Compiled => (".sanitized", vec![SANITIZE.to_owned()]),
            _ => ("", Vec::new()),
        };
        let build = Build {
            output: self.executables.join(format!("{program}{suffix}")),
            sources: vec![self.sources.join(format!("{program}.cu"))],
            flags,
        };
        build
            .without_ptx()
            .filter(|_| column == Column::MachineCode)
            .unwrap_or(build)
    }
}

/// Makes those of `builds` that are out of date. With none, it needs no compiler.
pub fn refresh(builds: BTreeSet<Build>, jobs: NonZeroUsize) -> Result<()> {
    let stale: Vec<Build> = builds
        .into_iter()
        .filter(|build| !build.is_fresh())
        .collect();
    if stale.is_empty() {
        return Ok(());
    }
    let nvcc = Nvcc::find()?;
    let make = |build: &Build| {
        eprintln!("building {}", build.output.display());
        nvcc.build(build).with_context(|| {
            let hint = if !build.flags.iter().any(|flag| flag == SANITIZE) {
                String::new()
            } else {
                format!("; if this nvcc lacks {SANITIZE}, leave `compiled` out of --columns")
            };
            format!("cannot build {}{hint}", build.output.display())
        })
    };
    parallel::map(&stale, jobs, make).into_iter().collect()
}
