//! Keeps NVIDIA's closed libraries, and NCCL, from being instrumented.

use std::path::Path;

use anyhow::{Result, bail};
use gpusafe_report::{closed_library, closed_ptx, closed_reason};
use object::LittleEndian as Le;
use object::elf::{DT_SONAME, FileHeader64};
use object::read::elf::{Dyn, FileHeader};

/// Fails if the file at `path`, which holds `bytes`, is such a library by its name or its SONAME.
pub fn refuse(path: &Path, bytes: &[u8]) -> Result<()> {
    let by_soname = || closed_library(Path::new(soname(bytes)?));
    if let Some(library) = closed_library(path).or_else(by_soname) {
        let reason = closed_reason(library);
        bail!(
            "{} is not instrumented: {reason}. `gpusafectl run` gives its kernels guard pages, \
             and checks the operands of cuBLAS's products and NCCL's collectives",
            path.display()
        );
    }
    Ok(())
}

/// Fails if this module is from a copy of such a library that was linked statically.
pub fn refuse_module(ptx: &str) -> Result<()> {
    match closed_ptx(ptx) {
        Some(library) => bail!(closed_reason(library)),
        None => Ok(()),
    }
}

fn soname(bytes: &[u8]) -> Option<&str> {
    let header = FileHeader64::<Le>::parse(bytes).ok()?;
    let sections = header.sections(Le, bytes).ok()?;
    let (entries, strings) = sections.dynamic(Le, bytes).ok()??;
    let entry = entries.iter().find(|it| it.d_tag(Le) == DT_SONAME)?;
    let name = entry.string(Le, sections.strings(Le, bytes, strings).ok()?);
    str::from_utf8(name.ok()?).ok()
}
