//! Runs nvcc and ptxas.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpusafe_container::{CompileOptions, Cubin, Target};
use gpusafe_evaluator::Gpu;
use gpusafe_ptx::Options;
use gpusafe_suite::nvcc::{self, Build, Nvcc};
use gpusafe_suite::parallel;

/// Where compiled sources stay between runs.
pub fn cached(name: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// What nvcc makes of a file.
pub fn compile_file(source: &Path, output: PathBuf, flags: Vec<String>) -> Result<Vec<u8>> {
    let build = Build {
        output,
        sources: vec![source.to_owned()],
        flags,
    };
    Nvcc::find()?.build(&build)?;
    Ok(fs::read(build.output)?)
}

/// What nvcc makes of a text.
pub fn compile(name: &str, source: &str, flags: &str) -> Result<Vec<u8>> {
    let file = cached(format!("{name}.cu"));
    fs::write(&file, source)?;
    compile_file(
        &file,
        cached(name),
        flags.split(' ').map(str::to_owned).collect(),
    )
}

fn ptxas() -> Result<PathBuf> {
    nvcc::find_tool("ptxas").context("cannot find ptxas: run `cargo xtask test`")
}

/// The cubin that ptxas makes for the module's own target.
pub fn assemble(ptx: &str, options: &CompileOptions) -> Result<Vec<u8>> {
    let target = Target::of_ptx(ptx).context("no .target")?;
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("in.ptx"), ptx)?;
    let mut command = Command::new(ptxas()?);
    command
        .current_dir(&folder)
        .arg(format!("-arch=sm_{target}"))
        .args(options.arguments());
    let run = command.args(["in.ptx", "-o", "out.cubin"]).output()?;
    ensure!(
        run.status.success(),
        "ptxas failed in {}:\n{}",
        folder.keep().display(),
        String::from_utf8_lossy(&run.stderr)
    );
    Ok(fs::read(folder.path().join("out.cubin"))?)
}

/// The registers that ptxas gives each kernel. They stay between runs, so only new PTX is assembled.
pub fn registers(ptx: &str, options: &CompileOptions) -> Result<BTreeMap<String, u32>> {
    let tool = ptxas()?.metadata()?;
    let key = (ptx, options.arguments(), tool.len(), tool.modified()?);
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
    let (folder, name) = (cached("registers"), format!("{hash:016x}.json"));
    if let Ok(Ok(known)) = fs::read(folder.join(&name)).map(|json| serde_json::from_slice(&json)) {
        return Ok(known);
    }
    let found = registers_in(&assemble(ptx, options)?)?;
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(name), serde_json::to_vec(&found)?)?;
    Ok(found)
}

fn registers_in<T: FromIterator<(String, u32)>>(cubin: &[u8]) -> Result<T> {
    let kernels = Cubin::parse(cubin)?.kernels()?.into_iter();
    Ok(kernels.map(|one| (one.name, one.registers)).collect())
}

/// The options with which the runtime would instrument the PTX of `cubin`.
pub fn options_for(cubin: &[u8], compiled: &CompileOptions, halt: bool) -> Result<Options> {
    Ok(Options {
        metadata_address: Gpu::METADATA,
        relocatable: compiled.relocatable,
        halt,
        registers: registers_in(cubin)?,
        ..Options::default()
    })
}

/// Tests each item, on all cores, and fails with every complaint.
pub fn test_each<T: Sync>(items: &[T], test: impl Fn(&T) -> Result<()> + Sync) {
    let jobs = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let errors = parallel::map(items, jobs, |item| {
        test(item).err().map(|error| format!("{error:#}"))
    });
    let errors: Vec<_> = errors.into_iter().flatten().collect();
    assert!(!items.is_empty(), "nothing to test");
    assert!(
        errors.is_empty(),
        "{} of {} failed:\n{}",
        errors.len(),
        items.len(),
        errors.join("\n")
    );
}
