//! What is compiled and loaded for a launch, and when.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::{Run, compile, preload, preloaded};

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = scratch().keep();
    for (source, flags) in [
        (
            "driver.c",
            "-shared -fPIC -Wl,-Bsymbolic -o librest.so -ldl",
        ),
        (
            "kernels_driver.c",
            "-shared -fPIC -Wl,--no-as-needed,-soname,libcuda.so.1 -o libcuda.so.1 -L. -lrest -ldl",
        ),
        (
            "kernels_compiler.c",
            "-shared -fPIC -o libnvidia-ptxjitcompiler.so.1",
        ),
        ("kernels.c", "-o kernels libcuda.so.1 -L. -lrest"),
    ] {
        compile(&folder, source, flags);
    }
    folder
});

fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn program(steps: &str, cache: &TempDir) -> Command {
    let module = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/host/kernels.ptx");
    program_with(&module, steps, cache)
}

fn program_with(module: &Path, steps: &str, cache: &TempDir) -> Command {
    let mut command = Command::new(FOLDER.join("kernels"));
    command
        .arg(module)
        .args(steps.split(' '))
        .env_clear()
        .env("LD_LIBRARY_PATH", &*FOLDER)
        .env("XDG_CACHE_HOME", cache.path());
    command
}

fn run(command: &mut Command) -> Run {
    let run = preloaded(command, "1", "stats:machine-code=off");
    run.ends(3, &[]);
    run
}

/// What the driver saw after the program's own module.
fn events(run: &Run) -> String {
    let mut lines = run.out.lines();
    assert_eq!(lines.next(), Some("load original"), "{}", run.err);
    Vec::from_iter(lines).join(", ")
}

fn cold(steps: &str) -> String {
    events(&run(&mut program(steps, &scratch())))
}

#[test]
fn a_launch_that_is_wholly_proved_compiles_nothing() {
    assert_eq!(cold("get scatter fits fill"), "launch original fill");
}

#[test]
fn each_variant_is_compiled_when_first_needed_and_has_the_kernels_name() {
    assert_eq!(
        cold("overruns fill fits fill overruns fill untracked fill unload"),
        "compile, load variant, launch variant fill, launch original fill, launch variant fill, \
         compile, load lookup, launch lookup fill, unload lookup, unload variant, unload original"
    );
}

#[test]
fn a_second_run_compiles_nothing_even_with_a_copy_of_the_library() {
    let cache = scratch();
    run(&mut program("fits scatter", &cache));
    let (library, copy) = (
        std::env::current_exe().unwrap(),
        cache.path().join("copy.so"),
    );
    std::fs::copy(library.with_file_name("libgpusafe.so"), &copy).unwrap();
    let mut again = program("fits scatter", &cache);
    let output = preload(&mut again, "1", "")
        .env("LD_PRELOAD", copy)
        .output();
    assert_eq!(
        String::from_utf8(output.unwrap().stdout).unwrap(),
        "load original\nload variant\nlaunch variant scatter\n"
    );
}

#[test]
fn a_variant_follows_the_settings_of_its_kernel() {
    assert_eq!(
        cold("fits scatter share scatter fits scatter"),
        "compile, load variant, launch variant scatter, launch variant scatter with 100000"
    );
}

#[test]
fn a_preloaded_kernel_has_checks_before_one_that_may_wait_for_it_runs() {
    assert_eq!(
        cold("get scatter fits await busy fits scatter idle fits scatter"),
        "compile, load lookup, launch original await, compile, launch lookup scatter, \
         load variant, launch variant scatter"
    );
}

#[test]
fn a_launch_runs_unchecked_and_says_so_rather_than_load_behind_an_endless_kernel() {
    let run = run(&mut program(
        "fits fill fits await busy overruns fill",
        &scratch(),
    ));
    assert_eq!(
        events(&run),
        "launch original fill, launch original await, compile, launch original fill"
    );
    assert!(
        run.err
            .contains("WARNING: gpusafe: a launch runs unchecked"),
        "{}",
        run.err
    );
}

#[test]
fn a_failure_of_the_compiler_is_told_and_not_cached() {
    let cache = scratch();
    let failed = run(program("fits scatter fits scatter", &cache).env("REFUSE", "1"));
    assert_eq!(
        events(&failed),
        "compile, launch original scatter, launch original scatter"
    );
    assert!(failed.err.contains("did not compile"), "{}", failed.err);
    assert_eq!(
        events(&run(&mut program("fits scatter", &cache))),
        "compile, load variant, launch variant scatter"
    );
}

#[test]
fn a_long_compilation_names_its_kernel_while_it_lasts() {
    let cache = scratch();
    let mut command = program("fits scatter", &cache);
    let mut child = preload(command.env("STALL", "1"), "1", "")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(child.stderr.as_mut().unwrap())
        .lines()
        .next();
    let line = line.unwrap().unwrap();
    assert!(line.contains("compiling checks for scatter"), "{line}");
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(3));
}

#[test]
fn a_module_that_frees_without_checks_leaves_malloc_to_cuda() {
    const CUDA_MACHINE: u8 = 190;
    for (source, frees) in [("kernels_compiler.c", true), ("kernels_driver.c", false)] {
        // A host object with another machine's number has all that is asked of this cubin.
        let folder = scratch();
        compile(folder.path(), source, "-c -o module");
        let module = folder.path().join("module");
        let mut bytes = std::fs::read(&module).unwrap();
        (bytes[18], bytes[48]) = (CUDA_MACHINE, 90);
        std::fs::write(&module, bytes).unwrap();
        let run = run(&mut program_with(&module, "fits fill", &folder));
        let is_left = run.err.contains("in-kernel malloc is not checked, since");
        assert_eq!(is_left, frees, "{}", run.err);
    }
}

#[test]
fn each_stream_brings_the_gpus_tables_up_to_date_since_anothers_copy_may_not_have_run() {
    let events = cold(
        "untracked fill copies untracked fill allocate busy \
         stream 16 untracked fill untracked fill stream 32 untracked fill idle",
    );
    assert_eq!(
        events.replace("launch lookup fill", "launch"),
        "compile, load lookup, launch, launch, copy, launch, launch, copy, launch"
    );
}

#[test]
fn launches_follow_the_set_up_of_the_tables_and_the_host_does_not_wait_for_it() {
    let events = cold("held untracked fill idle untracked fill");
    let launch = "launch lookup fill";
    assert!(
        events.ends_with(&format!("follow, {launch}, {launch}")),
        "{events}"
    );
    assert!(!events.contains("wait"), "{events}");
}

#[test]
fn handles_of_a_dead_context_stand_for_nothing_when_cuda_uses_them_again() {
    assert_eq!(
        cold("retain fits scatter reset retain fits scatter overruns fill unload"),
        "compile, load variant, launch variant scatter, \
         launch original scatter, launch original fill, unload original"
    );
}
