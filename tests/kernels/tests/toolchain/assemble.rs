//! Every kernel of the test programs assembles once instrumented, and still fits its launches.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpusafe_container::{self as container, CompileOptions, Kind};
use gpusafe_evaluator::random::{Kernel, Tape, seeds};
use gpusafe_ptx::split::{Sharing, Split};
use gpusafe_ptx::{Entries, Entry, Options, instrument, ir};
use gpusafe_suite::catalog;

use crate::tools::{assemble, cached, compile_file, options_for, registers, test_each};

const DEVICE_SM: u32 = 90;
/// ptxas takes most of the time over the few modules this large, so they get only the default mode.
const LARGE_PTX_BYTES: usize = 150_000;
/// Flags that do not change the GPU code, and so do not call for another build.
const HOST_FLAGS: [&str; 4] = ["-g", "-lcuda", "-cudart", "shared"];

/// The most threads in a block whose threads have this many registers each.
fn largest_block(registers: u32) -> u64 {
    let warps = (65_536 / (32 * registers.max(1).next_multiple_of(8))).min(32);
    (32 * (warps - warps % 4)).into()
}

/// Instruments and assembles a module, whose original machine code is `cubin`.
fn check(ptx: &str, compiled: &CompileOptions, cubin: &[u8]) -> Result<()> {
    check_with(ptx, compiled, &options_for(cubin, compiled, true)?)?;
    if ptx.len() >= LARGE_PTX_BYTES {
        return Ok(());
    }
    let options = Options {
        uninitialised: true,
        permissive: true,
        ..options_for(cubin, compiled, false)?
    };
    check_with(ptx, compiled, &options).context("with all that options can add")
}

/// Assembles what the runtime would: each entry of a kernel by itself where it can be, and the rest together.
fn check_with(ptx: &str, compiled: &CompileOptions, options: &Options) -> Result<()> {
    let split = if compiled.relocatable {
        Split::of_link(&[gpusafe_ptx::Unit::Ptx(ptx)], options)?.remove(0)
    } else {
        Split::new(&ir::parse(ptx)?, options)
    };
    for (kernel, _) in split.kernels() {
        if let Some(part) = split.text(ptx, kernel) {
            let compiled = CompileOptions {
                relocatable: false,
                ..compiled.clone()
            };
            check_apart(&part, kernel, &compiled, options)
                .with_context(|| format!("{kernel} apart"))?;
        }
    }
    if split.uses_variables || split.kernels().any(|(_, sharing)| sharing > Sharing::Code) {
        let whole = Options {
            entries: Entries::Lookups,
            tied: Split::tied(&[split]).remove(0),
            ..options.clone()
        };
        check_piece(ptx, compiled, &whole)?;
    }
    Ok(())
}

fn check_apart(
    part: &str,
    kernel: &str,
    compiled: &CompileOptions,
    options: &Options,
) -> Result<()> {
    let with = |entries| Options {
        entries,
        relocatable: false,
        registers: [(kernel.to_owned(), options.registers[kernel])].into(),
        ..options.clone()
    };
    let plan = gpusafe_ptx::plan(part, &with(Entries::All))?
        .kernels
        .remove(0);
    let variants = plan.variants.iter().map(gpusafe_ptx::Variant::entry);
    for entry in variants.chain([Entry::Lookup]) {
        check_piece(part, compiled, &with(Entries::Only(entry)))
            .with_context(|| format!("{entry:?}"))?;
    }
    Ok(())
}

fn check_piece(ptx: &str, compiled: &CompileOptions, options: &Options) -> Result<()> {
    let instrumented = instrument(ptx, options)?;
    let entries = registers(&instrumented.ptx, compiled)?;
    let module = ir::parse(ptx)?;
    for (name, &before) in &options.registers {
        let kernel = instrumented
            .plan
            .kernels
            .iter()
            .find(|kernel| kernel.name == *name);
        // The relocatable cubin renames static kernels.
        let (Some(kernel), Some(function)) = (kernel, module.function(name)) else {
            ensure!(compiled.relocatable, "{name} is not in the plan");
            continue;
        };
        ensure!(
            kernel.unchecked_reason.is_none(),
            "{name}: {:?}",
            kernel.unchecked_reason
        );
        let stated = function
            .directive("maxntid")
            .or(function.directive("reqntid"));
        let needed =
            largest_block(before).min(stated.map_or(u64::MAX, |sides| sides.iter().product()));
        for entry in kernel
            .variants
            .iter()
            .map(|variant| &variant.name)
            .chain([name])
        {
            let after = *entries
                .get(entry)
                .with_context(|| format!("{entry} is missing"))?;
            ensure!(
                largest_block(after) >= needed,
                "{entry} has {after} registers for {before}, so a block of {needed} no longer fits"
            );
        }
    }
    Ok(())
}

fn check_source(root: &Path, source: &Path, flags: &[String]) -> Result<()> {
    let name = format!(
        "{}{}.fatbin",
        source.strip_prefix(root)?.display(),
        flags.concat()
    );
    let fatbin = compile_file(
        source,
        cached(name),
        [flags, &["-fatbin".to_owned()]].concat(),
    )?;
    let selected = match container::select(&fatbin, DEVICE_SM) {
        // Some programs are built without PTX on purpose.
        Err(container::Error::MachineCodeOnly(_)) if !flags.is_empty() => return Ok(()),
        selected => selected?,
    };
    let code = container::choose(&fatbin, DEVICE_SM)?;
    let cubin = match code.kind {
        Kind::Cubin => code.bytes.into_owned(),
        _ => assemble(&selected.ptx, &selected.options)?,
    };
    check(&selected.ptx, &selected.options, &cubin)
}

fn check_sources(root: &Path, sources: BTreeSet<(PathBuf, Vec<String>)>) {
    test_each(&Vec::from_iter(sources), |(source, flags)| {
        check_source(root, source, flags).with_context(|| format!("{} {flags:?}", source.display()))
    });
}

fn tests_folder() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn the_suite_assembles() {
    let mut sources = BTreeSet::new();
    let tests = catalog::load(tests_folder(), &cached("unused")).unwrap();
    for test in tests.into_iter().filter(|test| !test.build.is_script()) {
        let mut flags = test.build.flags;
        flags.retain(|flag| !HOST_FLAGS.contains(&flag.as_str()));
        sources.extend(
            test.build
                .sources
                .into_iter()
                .map(|source| (source, flags.clone())),
        );
    }
    check_sources(tests_folder(), sources);
}

#[test]
fn the_benchmark_assembles() {
    let files = fs::read_dir(tests_folder().join("bench/programs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let sources = files.filter(|file| file.extension().is_some_and(|extension| extension == "cu"));
    check_sources(
        tests_folder(),
        sources.map(|source| (source, Vec::new())).collect(),
    );
}

#[test]
fn each_form_of_data_assembles() {
    let (ptx, compiled) = (include_str!("forms.ptx"), CompileOptions::default());
    check(ptx, &compiled, &assemble(ptx, &compiled).unwrap()).unwrap();
}

#[test]
fn random_kernels_assemble_for_old_and_new_targets() {
    const HEADERS: [&str; 4] = [
        ".version 6.3\n.target sm_75",
        ".version 7.0\n.target sm_80",
        ".version 8.0\n.target sm_90a",
        ".version 9.0\n.target sm_120",
    ];
    let cases: Vec<_> = seeds(24).zip(HEADERS.iter().cycle()).collect();
    test_each(&cases, |&(seed, header)| {
        let ptx = Kernel::generate(&mut Tape::seeded(seed))
            .to_ptx("k")
            .replace(".version 8.0\n.target sm_90", header);
        let compiled = CompileOptions::default();
        check(&ptx, &compiled, &assemble(&ptx, &compiled)?).with_context(|| format!("seed {seed}"))
    });
}
