//! Python frames in reports, and the functions that adapt CuPy.

use super::*;

#[test]
fn a_report_names_the_python_lines_and_not_the_interpreters_own_code() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/script.py");
    let mut python = Command::new("python3");
    python
        .arg(script)
        .arg(PROGRAM.with_file_name("libcuda.so.1"));
    let version = "import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 16))";
    let known = Command::new("python3").args(["-c", version]).status();
    let known = known.expect("these tests need python3").success();
    let run = preloaded(&mut python, "1", "");
    run.ends(86, &["double-free"]);
    for (function, line) in [("größe", 12), ("釋放", 17), ("<module>", 20)] {
        let frame = format!(" {function} {script}:{line}\n");
        assert_eq!(run.err.contains(&frame), known, "{}", run.err);
    }
    assert!(!known || !run.err.contains("_PyEval"), "{}", run.err);
}

#[test]
fn an_array_of_cupys_is_known_to_be_freed_after_its_bytes_have_gone_to_another() {
    let file = |path| format!("{}/{path}", env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new("python3");
    python
        .arg(file("tests/host/arrays.py"))
        .arg(PROGRAM.with_file_name("libcuda.so.1"))
        .arg(file("src/frameworks/arrays/adapt.py"));
    let run = preloaded(&mut python, "1", "");
    run.ends(86, &["use-after-free"]);
    assert!(run.err.contains("allocation from CuPy"), "{}", run.err);
    assert_eq!(run.out, "set 400\n0 True\n");
}
