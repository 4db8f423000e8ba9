//! Calls into stand-ins for cuBLAS, cuBLASLt and NCCL.

use super::*;

/// The folder of [`PROGRAM`], with the stand-ins and their users added.
static FOLDER: LazyLock<&Path> = LazyLock::new(|| {
    let folder = PROGRAM.parent().unwrap();
    let compile = |source, flags: &str| {
        compile(
            folder,
            source,
            &format!("-g -D_GNU_SOURCE -Wl,-rpath,$ORIGIN {flags}"),
        )
    };
    // As NVIDIA's, the symbols of cuBLAS have the file's name as their version, and NCCL's have none.
    for (name, flags) in [
        ("libcublas.so.12", "-DCUBLAS -DCOPY=12 -Wl,--default-symver"),
        ("libcublas.so.13", "-DCUBLAS -DCOPY=13 -Wl,--default-symver"),
        (
            "libcublasLt.so.13",
            "-DCUBLAS_LT -DCOPY=13 -Wl,--default-symver",
        ),
        ("libnccl.so.2", "-DNCCL -DCOPY=2"),
        ("libtracer.so", "-DCUBLAS -DCOPY=0"),
    ] {
        compile(
            "stand_ins.c",
            &format!("-shared -fPIC {flags} -Wl,-soname,{name} -o {name}"),
        );
    }
    for version in [12, 13] {
        compile(
            "plugin.c",
            &format!("-shared -fPIC libcublas.so.{version} -ldl -o plugin{version}.so"),
        );
    }
    compile(
        "linked.c",
        "libcuda.so.1 libcublas.so.13 libcublasLt.so.13 libnccl.so.2 -ldl -o linked",
    );
    compile("loading.c", "-fPIE -pie libcuda.so.1 -ldl -o loading");
    folder
});

fn command(line: &str) -> Command {
    let (program, arguments) = line.split_once(' ').unwrap();
    let mut command = Command::new(FOLDER.join(program));
    command.args(arguments.split(' ')).env_clear();
    command
}

fn run(options: &str, line: &str) -> Run {
    preloaded(&mut command(line), "1", options)
}

/// Checks that `line` finds nothing and prints what it does without gpusafe, on or off. Gives that.
#[track_caller]
fn is_unharmed(line: &str) -> String {
    let native = String::from_utf8(command(line).output().unwrap().stdout).unwrap();
    assert_eq!(run("", line).ends(3, &[]).out, native, "{line}");
    let off = preloaded(&mut command(line), "0", "");
    assert_eq!(
        (off.status, &off.out, &*off.err),
        (3, &native, ""),
        "{line}"
    );
    native
}

#[test]
fn a_product_that_reads_32_bytes_too_many_names_its_call_operand_object_and_stacks() {
    let run = run("", "linked gemm 1");
    let run = run.ends(86, &["out-of-bounds read of 192 bytes in global memory"]);
    assert!(!run.out.contains("cublasSgemm"), "{}", run.out);
    for words in [
        "in cublasSgemm\n",
        "the access ends 32 bytes after, a 160-byte allocation from cudaMalloc, made at:\n      #0 floats ",
        "called at:\n      #0 gemm ",
        "note: operand A has 6 columns of 8 4-byte elements, with leading dimension 8\n",
    ] {
        assert!(run.err.contains(words), "{words}\n{}", run.err);
    }
}

#[test]
fn each_operand_may_fill_its_object_and_no_more() {
    for (scenario, finding, operand) in [
        ("gemm", "out-of-bounds read", "A"),
        ("captured", "out-of-bounds read", "A"),
        ("freed", "use-after-free read", "A"),
        ("pooled", "out-of-bounds read of 192 bytes", "A"),
        ("released", "use-after-free read", "A"),
        ("dot", "out-of-bounds read of 156 bytes", "y"),
        ("result", "out-of-bounds write of 4 bytes", "result"),
        ("strided", "out-of-bounds read of 176 bytes", "A"),
        ("backwards", "out-of-bounds read of 176 bytes", "A"),
        ("scattered", "out-of-bounds read", "A"),
        ("mapped", "out-of-bounds read", "A"),
        ("batched", "out-of-bounds read of 168 bytes", "Barray"),
        ("bias", "out-of-bounds read of 16 bytes", "BIAS_POINTER"),
        (
            "workspace",
            "out-of-bounds write of 1024 bytes",
            "workspace",
        ),
        ("reduce", "out-of-bounds write of 164 bytes", "recvbuff"),
        ("in-place", "out-of-bounds write of 176 bytes", "recvbuff"),
    ] {
        assert!(is_unharmed(&format!("linked {scenario} 0")).ends_with("status 42\n"));
        let run = run("", &format!("linked {scenario} 1"));
        let report = &run.ends(86, &[finding]).err;
        assert!(
            report.contains(&format!("operand {operand} has")),
            "{report}"
        );
    }
}

#[test]
fn what_is_unused_unbounded_rejected_or_internal_is_no_finding() {
    for scenario in
        "alpha-zero host null rejected no-handle internal off-root mapped-and-captured".split(' ')
    {
        assert!(is_unharmed(&format!("linked {scenario} 1")).ends_with("status 42\n"));
    }
}

#[test]
fn a_call_counts_as_checked_only_if_all_its_operands_have_bounds() {
    for (scenario, checked) in [
        ("gemm", true),
        ("bias", true),
        ("in-place", true),
        ("host", false),
        ("batched", false),
    ] {
        let log = run("verbose", &format!("linked {scenario} 0")).err;
        assert_eq!(!log.contains("not all operands"), checked, "{log}");
    }
}

#[test]
fn before_the_driver_starts_calls_pass_through() {
    let run = run("", "linked gemm 1 without-init");
    assert_eq!(
        (&*run.out, &*run.err),
        ("cublasSgemm_v2 13 8\nstatus 42\n", "")
    );
}

#[test]
fn continuing_leaves_a_product_out_but_not_a_collective() {
    for (scenario, output) in [
        ("gemm", "status 0\n"),
        ("reduce", "ncclReduce 2 5\nstatus 42\n"),
    ] {
        let run = run("on-error=continue", &format!("linked {scenario} 1"));
        assert_eq!(run.ends(86, &["out-of-bounds"]).out, output);
    }
}

#[test]
fn a_suppressed_product_runs() {
    let rules = FOLDER.join("rules");
    std::fs::write(&rules, "call:^cublasSgemm$").unwrap();
    let run = run(
        &format!("suppressions={}", rules.display()),
        "linked gemm 1",
    );
    assert_eq!(run.ends(3, &[]).out, "cublasSgemm_v2 13 8\nstatus 42\n");
}

#[test]
fn each_caller_reaches_its_own_copy_of_a_library() {
    for (steps, copies) in [
        (
            "local plugin12.so multiply local plugin13.so multiply first multiply",
            "12 13 12",
        ),
        ("global libcublas.so.13 local plugin12.so multiply", "12"),
        (
            "global plugin12.so global plugin13.so multiply first multiply",
            "13 12",
        ),
        ("global libtracer.so local plugin12.so multiply", "0"),
        (
            "local plugin12.so multiply close local plugin13.so multiply",
            "12 13",
        ),
        ("local plugin13.so jump", "13"),
        (
            "local plugin12.so local plugin13.so look-up first look-up",
            "13 12",
        ),
        (
            "local libcublas.so.12 local libcublas.so.13 often dlsym first dlsym",
            "13 12",
        ),
        ("global libcublas.so.12 default program next", "12 12 12"),
    ] {
        let output = is_unharmed(&format!("loading {steps}"));
        let reached = output.lines().map(|line| line.split(' ').nth(1).unwrap());
        assert_eq!(Vec::from_iter(reached).join(" "), copies, "{steps}");
    }
}

#[test]
fn every_route_to_a_library_is_checked() {
    for steps in [
        "local plugin12.so multiply",
        "local plugin12.so jump",
        "local plugin12.so look-up",
        "local libcublas.so.12 often local libcublas.so.13 dlsym",
        "global libcublas.so.13 default",
        "global libcublas.so.13 program",
        "global libcublas.so.13 next",
    ] {
        run("", &format!("loading overstep {steps}")).ends(86, &["out-of-bounds read of 44 bytes"]);
    }
}

#[test]
fn a_probe_does_not_take_gpusafe_for_a_library() {
    for steps in ["", "local plugin13.so "] {
        let output = is_unharmed(&format!(
            "loading {steps}default next program local libnccl.so.2 dlsym"
        ));
        assert_eq!(output, "absent, error\n".repeat(4));
    }
}

#[test]
fn a_call_through_a_weak_reference_fails_if_there_is_no_library() {
    assert_eq!(run("", "loading weak").ends(3, &[]).out, "1 2\n");
}
