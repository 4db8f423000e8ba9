//! The runtime's host side, preloaded into a real process against a stand-in for libcuda.

mod gpus;
mod kernels;
mod libraries;
mod limits;
mod pipes;
mod python;
mod service;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))
        .unwrap()
        .keep();
    compile(
        &folder,
        "driver.c",
        "-shared -fPIC -Wl,-Bsymbolic,-soname,libcuda.so.1 -o libcuda.so.1 -ldl",
    );
    compile(
        &folder,
        "program.c",
        "-g -D_GNU_SOURCE -o program libcuda.so.1 -Wl,-rpath,$ORIGIN -ldl -pthread",
    );
    folder.join("program")
});

fn compile(folder: &Path, source: &str, flags: &str) {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/host");
    let mut cc = Command::new("cc");
    let cc = cc.arg(sources.join(source)).args(flags.split(' '));
    assert!(cc.current_dir(folder).status().unwrap().success());
}

struct Run {
    status: i32,
    out: String,
    err: String,
}

fn run(switch: &str, options: &str, scenario: &str) -> Run {
    preloaded(&mut program(scenario), switch, options)
}

fn program(scenario: &str) -> Command {
    let mut command = Command::new(&*PROGRAM);
    command.args(scenario.split(' ')).env_clear();
    command
}

fn preload<'a>(command: &'a mut Command, switch: &str, options: &str) -> &'a mut Command {
    let library = std::env::current_exe()
        .unwrap()
        .with_file_name("libgpusafe.so");
    let variables = [
        ("GPUSAFE", switch),
        ("GPUSAFE_OPTIONS", options),
        ("LD_PRELOAD", library.to_str().unwrap()),
    ];
    command.envs(variables)
}

fn preloaded(command: &mut Command, switch: &str, options: &str) -> Run {
    let output = preload(command, switch, options).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run {
        status: output.status.code().expect("it was not killed"),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

impl Run {
    #[track_caller]
    fn ends(&self, status: i32, findings: &[&str]) -> &Self {
        let found: Vec<_> = self
            .err
            .lines()
            .filter_map(|line| Some(line.split_once("== ERROR: gpusafe: ")?.1))
            .collect();
        assert_eq!(
            (self.status, found.len()),
            (status, findings.len()),
            "{}",
            self.err
        );
        for (found, expected) in found.iter().zip(findings) {
            assert!(found.starts_with(expected), "{}", self.err);
        }
        assert_eq!(
            self.err.matches("== SUMMARY: gpusafe: ").count(),
            1,
            "{}",
            self.err
        );
        self
    }
}

const ROUTES: &str = "linked placed\ndlsym placed\ndefault placed\nfound placed\nfuture native\nnext 1\nmissing 1\nabsent 1\n";

#[test]
fn every_route_to_the_driver_is_hooked_but_an_unknown_abi_is_not() {
    assert_eq!(run("1", "", "routes").ends(3, &[]).out, ROUTES);
}

#[test]
fn switched_off_it_does_nothing() {
    let run = run("0", "", "routes");
    assert_eq!(
        (run.status, run.out, run.err),
        (3, ROUTES.replace("placed", "native"), String::new())
    );
}

#[test]
fn children_forked_among_allocating_threads_exit_as_they_would() {
    run("1", "", "fork").ends(3, &[]);
}

#[test]
fn zero_size_and_out_of_memory_give_cudas_own_errors() {
    assert_eq!(run("1", "", "errors").ends(3, &[]).out, "1 2\n");
}

#[test]
fn after_the_first_finding_only_frees_succeed_and_no_output_is_lost() {
    for end in ["return", "abort", "crash"] {
        let run = run("1", "", &format!("stopped {end}"));
        assert_eq!(run.ends(86, &["invalid-free"]).out, "700 700 0\n", "{end}");
    }
}

#[test]
fn a_destructor_that_asks_about_a_capture_does_not_hear_of_a_fault() {
    let run = run("1", "", "asks-after-fault");
    assert_eq!(run.ends(86, &["device-assert"]).out, "0 0 710\n");
}

#[test]
fn the_first_finding_is_the_last() {
    let run = run("1", "", "double");
    assert_eq!(run.ends(86, &["double-free"]).out, "0\n0\n0\n");
    assert!(
        run.err.contains("100-byte allocation") && run.err.contains("program.c:"),
        "{}",
        run.err
    );
}

#[test]
fn continuing_folds_repeats_and_still_fails_the_run() {
    assert_eq!(
        run("1", "on-error=continue", "double")
            .ends(86, &["double-free"])
            .out,
        "0\n1\n1\n"
    );
}

#[test]
fn frees_of_what_was_not_allocated_are_findings() {
    run("1", "", "interior").ends(86, &["invalid-free"]);
    run("1", "", "stack").ends(86, &["invalid-free"]);
}

#[test]
fn a_memset_one_byte_too_long_never_runs() {
    assert_eq!(
        run("1", "on-error=continue", "memset")
            .ends(86, &["out-of-bounds write of 101 bytes"])
            .out,
        "set 100\n"
    );
}

#[test]
fn destructors_run_before_the_summary() {
    run("1", "leak-check=1", "destructor").ends(3, &[]);
    run("1", "leak-check=1", "nothing").ends(86, &["leak"]);
    run("1", "on-error=continue", "late-double").ends(86, &["double-free"]);
}

#[test]
fn a_leak_has_the_bytes_of_all_stacks_that_read_the_same() {
    run("1", "leak-check=1", "two-routes").ends(86, &["leak of 401 bytes"]);
}

#[test]
fn a_capture_ends_with_its_own_context() {
    for (scenario, waits) in [
        ("destroy-capturing", "1\n"),
        ("reset-capturing", "1\n"),
        ("destroy-other", "0\n"),
    ] {
        assert_eq!(run("1", "", scenario).ends(3, &[]).out, waits, "{scenario}");
    }
}

#[test]
fn one_unmap_ends_the_objects_of_all_reservations_that_it_spans() {
    run("1", "", "unmap-both").ends(86, &["use-after-free"]);
}

#[test]
fn an_unchecked_kernel_that_is_swapped_into_a_graph_gets_canaries_and_is_counted() {
    for how in ["kernel", "child", "any"] {
        let run = run("1", "require-checked=100", &format!("swap {how}"));
        assert_eq!(run.out, "swap\nwritten\n", "{how}");
        assert!(run.err.contains("0 of 1 launch"), "{}", run.err);
    }
}

/// The last two end by `_exit`, which leaves no later chance to report.
const AFTER_SCAN: [(&str, i32); 3] = [("exit", 86), ("free", 3), ("destroy", 3)];

#[test]
fn a_canary_that_the_scan_has_just_found_is_reported_before_the_program_goes_on() {
    for (next, status) in AFTER_SCAN {
        run("1", "", &format!("race-scan before {next}")).ends(status, &["canary"]);
    }
}

/// A wait can return while another thread's launch is entered in the history but not yet queued.
#[test]
fn a_canary_that_the_scan_saw_whole_after_a_wait_is_still_read_at_its_end() {
    for (next, status) in AFTER_SCAN {
        run("1", "", &format!("race-scan after {next}")).ends(status, &["canary"]);
    }
}

#[test]
fn freeing_what_died_with_its_context_is_only_an_error() {
    assert_eq!(run("1", "", "after-destroy").ends(3, &[]).out, "1\n");
}

#[test]
fn only_the_last_detach_ends_a_context() {
    assert_eq!(run("1", "", "detach").ends(3, &[]).out, "0 1\n");
}

#[test]
fn the_last_release_waits_for_findings_even_after_one_that_came_before_any_use() {
    assert_eq!(run("1", "", "probe").ends(3, &[]).out, "1\n");
}

#[test]
fn after_a_failure_in_a_green_context_allocations_fail_as_cudas_do() {
    let run = run("1", "on-error=continue", "green");
    assert_eq!(run.ends(86, &["device-assert"]).out, "710 710\n");
}

#[test]
fn a_program_with_address_sanitizer_starts() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(folder.path().join("main.c"), "int main() { return 3; }").unwrap();
    let mut cc = Command::new("cc");
    let cc = cc
        .args(["-fsanitize=address", "main.c"])
        .current_dir(&folder);
    assert!(cc.status().unwrap().success());
    let mut program = Command::new(folder.path().join("a.out"));
    // Its leak check cannot run where ptrace is forbidden.
    let run = preloaded(program.env("ASAN_OPTIONS", "detect_leaks=0"), "1", "");
    assert_eq!((run.status, run.err), (3, String::new()));
}

#[test]
fn a_memset_whose_finding_is_suppressed_runs() {
    let rules = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&rules, "call:cuMemsetD8").unwrap();
    let options = format!("suppressions={}", rules.path().display());
    let run = run("1", &options, "memset");
    assert_eq!(run.ends(3, &[]).out, "set 100\nset 101\n");
}

#[test]
fn a_bad_option_is_refused_by_name() {
    let run = run("1", "leak-chek=1", "nothing");
    assert!(
        run.status == 2 && run.err.contains("`leak_check`"),
        "{}",
        run.err
    );
}

#[test]
fn the_log_survives_calls_from_destructors() {
    let run = run("1", "verbose", "late-destroy");
    assert!(
        run.ends(3, &[]).err.contains("started") && !run.err.contains("panicked"),
        "{}",
        run.err
    );
}
