//! `gpusafectl run`, with shell scripts for programs.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use gpusafe_options::Options;
use gpusafe_report::{Activity, Detector, Finding, Kind, Record, Reporter};
use nix::sys::signal::{Signal, kill, raise};
use nix::unistd::Pid;

use super::*;

/// `cuda ROLE` in a script starts this test program again, as a process that uses the runtime.
const PRELUDE: &str = r#"cuda() {
    ROLE=$1 "$TESTS" --exact run::a_finding_in_a_killed_descendant_fails_the_run >/dev/null
}"#;

/// Does what the runtime would, if this process was started by `cuda`.
fn play_role() {
    let Ok(role) = std::env::var("ROLE") else {
        return;
    };
    let mut reporter = Reporter::new(Options::from_env().unwrap().unwrap().report).unwrap();
    if role != "clean" {
        reporter.report(Finding::new(Kind::NullAccess, Detector::ExactCheck));
    }
    if role == "killed" {
        raise(Signal::SIGKILL).unwrap();
    }
    std::process::exit(reporter.finish(&Activity::default()).unwrap_or(0).into());
}

impl Installation {
    fn script(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.gpusafectl(&["run"]);
        command
            .args(flags)
            .args(["sh", "-c", &format!("{PRELUDE}\n{script}")]);
        command.env("TESTS", std::env::current_exe().unwrap());
        command
    }

    fn run(&self, flags: &[&str], script: &str) -> Outcome {
        Outcome::of(&mut self.script(flags, script))
    }
}

#[test]
fn a_finding_in_a_killed_descendant_fails_the_run() {
    play_role();
    let outcome = Installation::new().run(&[], "cuda clean; (cuda killed); cuda buggy; exit 0");
    let outcome = outcome.expect(86, "SUMMARY: gpusafe: 2 findings in 3 processes;");
    assert_eq!(
        outcome
            .stderr
            .matches("== ERROR: gpusafe: null-access")
            .count(),
        2
    );
    assert_eq!(outcome.stderr.matches("SUMMARY").count(), 1);
}

#[test]
fn findings_of_orphans_and_of_inner_runs_count() {
    let installation = Installation::new();
    let orphan = "mkfifo gone; (cat gone; cuda buggy) & exec 3>gone";
    installation.run(&[], orphan).expect(86, "1 finding");
    let inner = format!("./gpusafectl run sh -c '{PRELUDE}; cuda buggy'; exit 0");
    installation.run(&[], &inner).expect(86, "1 finding");
}

#[test]
fn exit_statuses() {
    let installation = Installation::new();
    installation.run(&[], "mkfifo pipe").expect(0, "0 findings");
    for (flags, script, code, words) in [
        (&[][..], "cuda clean; exit 7", 7, "0 findings"),
        (&[], "true", 0, "nothing was checked"),
        (&["--error-exitcode", "3"], "cuda buggy", 3, "1 finding"),
        (
            &["--error-exitcode=0"],
            "cuda buggy; exit 5",
            5,
            "1 finding",
        ),
        (
            &["--require-checked", "0"],
            "true",
            87,
            "the runtime never loaded",
        ),
        (&["--leak-chek"], "true", 2, "--leak-check"),
        (&["--mode", "fast"], "true", 2, "expected full or guard"),
        (&["--suppressions", "library.c"], "true", 2, "library.c:1: "),
        (
            &["--log-file", "library.c/log"],
            "true",
            2,
            "cannot write the log file",
        ),
        (&["--log-file", "pipe"], "true", 2, "it is a named pipe"),
        (&["--leak-check", "full"], "", 127, "as in `--leak-check`"),
        (&["./absent"], "", 127, "cannot run ./absent"),
        (&["./library.c"], "", 126, "cannot run ./library.c"),
    ] {
        installation.run(flags, script).expect(code, words);
    }
}

#[test]
fn it_dies_as_the_program_did() {
    let installation = Installation::new();
    for signal in [
        libc::SIGSEGV,
        libc::SIGPIPE,
        libc::SIGTERM,
        libc::SIGRTMIN() + 1,
    ] {
        let outcome = installation.run(&[], &format!("ulimit -c 0; kill -{signal} $$"));
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome:#?}");
    }
}

#[test]
fn signals_reach_the_program() {
    let installation = Installation::new();
    for (signal, last_words) in [(Signal::SIGTERM, "caught\n"), (Signal::SIGKILL, "")] {
        let script = "trap 'echo caught; exit 9' TERM; echo ready
            for _ in $(seq 600); do sleep 0.1; done; echo missed";
        let mut command = installation.script(&[], script);
        // A killed run cannot remove its temporary files.
        command.env("TMPDIR", installation.path(""));
        let pipes = command.stdout(Stdio::piped()).stderr(Stdio::null());
        let mut run = pipes.spawn().unwrap();
        let mut stdout = BufReader::new(run.stdout.take().unwrap());
        stdout.read_line(&mut String::new()).unwrap();
        kill(Pid::from_raw(run.id().cast_signed()), signal).unwrap();
        let mut rest = String::new();
        stdout.read_to_string(&mut rest).unwrap();
        assert_eq!(rest, last_words);
        assert_eq!(
            run.wait().unwrap().code(),
            (signal == Signal::SIGTERM).then_some(9)
        );
    }
}

#[test]
fn the_program_ignores_the_signals_that_it_would_without_gpusafe() {
    let installation = Installation::new();
    for trap in ["", "trap '' PIPE HUP"] {
        let show = "grep SigIgn /proc/self/status";
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{trap}\n{show}; ./gpusafectl run {show}")]);
        let stdout = Outcome::of(shell.current_dir(&installation.0)).stdout;
        let (native, protected) = stdout.split_at(stdout.len() / 2);
        assert!(native.starts_with("SigIgn"), "{stdout}");
        assert_eq!(native, protected);
    }
}

#[test]
fn a_closed_standard_error_changes_no_status() {
    let installation = Installation::new();
    for (flag, code) in [("./absent", 127), ("--mode=fast", 2), ("--stats", 86)] {
        let (_, closed) = std::io::pipe().unwrap();
        let mut command = installation.script(&[flag], "cuda buggy");
        assert_eq!(command.stderr(closed).status().unwrap().code(), Some(code));
    }
}

#[test]
fn an_empty_spool_variable_names_no_folder() {
    let installation = Installation::new();
    let files = || fs::read_dir(&installation.0).unwrap().count();
    let before = files();
    Outcome::of(installation.script(&[], "true").env("GPUSAFE_SPOOL", "")).expect(0, "0 findings");
    assert_eq!(files(), before);
}

#[test]
fn a_failed_run_says_where_its_report_really_is() {
    let installation = Installation::new();
    installation
        .run(&["--log-file", "100%%.%p"], "cuda buggy")
        .expect(86, "/100%.%p\n");
    let outcome = installation.run(&["--log-file", "/dev/full"], "cuda buggy");
    let outcome = outcome.expect(86, "ERROR: gpusafe: null-access");
    assert_eq!(outcome.stderr.matches("SUMMARY").count(), 1);
    assert!(!outcome.stderr.contains("the report is in"), "{outcome:#?}");
}

#[test]
fn the_runtime_is_preloaded_after_the_users_libraries_and_flags_win() {
    let installation = Installation::new();
    let script = r#"echo "$PRELOADED ${LD_PRELOAD%%:*} $GPUSAFE $GPUSAFE_OPTIONS""#;
    let mut command = installation.script(&["--mode=full", "--kernel_include", "b::c"], script);
    command.envs([
        ("LD_PRELOAD", "libm.so.6"),
        ("GPUSAFE", "guard"),
        ("GPUSAFE_OPTIONS", "kernel_include=a:stats=1"),
    ]);
    let expected = "yes libm.so.6 1 stats='1':mode='full':kernel-include='b::c'\n";
    assert_eq!(Outcome::of(&mut command).stdout, expected);
}

#[test]
fn a_relative_log_file_survives_a_change_of_folder() {
    let installation = Installation::new();
    fs::write(installation.path("log"), "an earlier run").unwrap();
    let flags = ["--format", "json", "--log-file", "log"];
    installation
        .run(&flags, "cd /; cuda buggy")
        .expect(86, "the report is in");
    let log = fs::read_to_string(installation.path("log")).unwrap();
    let records: Vec<Record> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(matches!(&records[..], [Record::Finding(_), Record::Summary(s)] if s.findings == 1));
}

#[test]
fn sarif_is_one_document_for_all_processes() {
    let outcome = Installation::new().run(&["--format=sarif"], "cuda buggy; cuda buggy");
    let document: serde_json::Value = serde_json::from_str(&outcome.stderr).unwrap();
    assert_eq!(document["runs"][0]["results"].as_array().unwrap().len(), 2);
}
