//! `gpusafectl instrument`, on files that the real toolkit makes and reads.

use super::*;

const PTX: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/demo/scale.ptx");
const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/demo/scale.cu");

impl Installation {
    fn instrument(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(self.gpusafectl(&["instrument"]).args(arguments))
    }

    fn toolkit(&self, tool: &str, arguments: &[&str]) {
        let folder = PathBuf::from(std::env::var_os("GPUSAFE_CUDA_BIN").unwrap_or_default());
        let mut command = Command::new(folder.join(tool));
        let status = command.args(arguments).current_dir(&self.0).status();
        assert!(
            status
                .expect("`cargo xtask test` provides the toolkit")
                .success()
        );
    }
}

/// The checked and unchecked accesses in the row of `kernel`.
fn counts(outcome: &Outcome, kernel: &str) -> [u32; 2] {
    let row = outcome.stdout.lines().find(|line| line.ends_with(kernel));
    let cells: Vec<_> = row.expect(&outcome.stdout).split_whitespace().collect();
    [0, 3].map(|column| cells[column].parse().unwrap())
}

#[test]
fn ptx_is_counted_and_the_output_assembles() {
    let installation = Installation::new();
    let outcome = installation
        .instrument(&[PTX, "-o", "out.ptx"])
        .expect(0, "written to out.ptx");
    assert_eq!(counts(&outcome, "scale(float*, int)"), [1, 0]);
    installation.toolkit("ptxas", &["-arch=sm_90", "out.ptx"]);
}

#[test]
fn modules_are_picked_by_number() {
    let installation = Installation::new();
    installation
        .instrument(&[PTX, "--modules", "1", "--on-error", "continue"])
        .expect(0, "module 1: 1 kernel in ");
    installation
        .instrument(&[PTX, "--modules", "1,2"])
        .expect(1, "has no module 2, but 1 module");
}

#[test]
fn machine_code_is_checked_if_its_instructions_are_known() {
    let installation = Installation::new();
    installation.toolkit("nvcc", &["-ccbin", "g++", "-arch=sm_90", "-cubin", SOURCE]);
    installation
        .instrument(&["scale.cubin", "-o", "checked.ptx"])
        .expect(0, "machine code for sm_90");
    installation.toolkit("nvdisasm", &["checked.cubin"]);
    installation.toolkit("nvcc", &["-ccbin", "g++", "-arch=sm_100", "-cubin", SOURCE]);
    installation
        .instrument(&["scale.cubin"])
        .expect(1, "code=compute_100");
}

#[test]
fn each_module_of_an_executable_is_listed() {
    let installation = Installation::new();
    let main = "__global__ void other(int *p) { p[1] = p[0]; } int main() {}";
    fs::write(installation.path("main.cu"), main).unwrap();
    installation.toolkit(
        "nvcc",
        &[
            "-ccbin",
            "g++",
            "-arch=sm_90",
            SOURCE,
            "main.cu",
            "-o",
            "app",
        ],
    );
    let outcome = installation
        .instrument(&["app", "-o", "out.ptx"])
        .expect(0, "written to out.2.ptx");
    assert_eq!(counts(&outcome, "scale(float*, int)"), [1, 0]);
    assert_eq!(counts(&outcome, "other(int*)"), [2, 0]);
    assert!(!outcome.stdout.contains("not instrumented"), "{outcome:#?}");
    installation
        .instrument(&["app", "--arch", "sm_80"])
        .expect(1, "no code for sm_80");
}

#[test]
fn a_syntax_error_is_told_once() {
    let installation = Installation::new();
    let ptx = ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry broken(;\n";
    std::fs::write(installation.path("broken.ptx"), ptx).unwrap();
    let outcome = installation
        .instrument(&["broken.ptx"])
        .expect(1, "not valid PTX");
    let text = outcome.stdout + &outcome.stderr;
    assert_eq!(text.matches("line 4: ").count(), 1, "{text}");
}

#[test]
fn other_files_are_refused_with_the_reason() {
    let installation = Installation::new();
    for (file, reason) in [
        ("absent", "cannot read absent"),
        ("/dev/zero", "it is a device"),
        ("libgpusafe.so", "it holds no CUDA code"),
        ("library.c", "nor PTX"),
    ] {
        installation.instrument(&[file]).expect(1, reason);
    }
}

#[test]
fn closed_libraries_are_refused_by_file_name_or_soname() {
    let installation = Installation::new();
    std::fs::copy(PTX, installation.0.path().join("libcudnn_ops.so.9")).unwrap();
    installation
        .instrument(&["libcudnn_ops.so.9"])
        .expect(1, "is not instrumented: cuDNN is NVIDIA's closed code");
    for (soname, words) in [
        ("libnccl.so.2", "is not instrumented: NCCL"),
        ("libnccl_helpers.so", "it holds no CUDA code"),
    ] {
        let mut cc = Command::new("cc");
        cc.args("-shared -x c /dev/null -o renamed.so".split(' '));
        let cc = cc.arg(format!("-Wl,-soname,{soname}"));
        assert!(cc.current_dir(&installation.0).status().unwrap().success());
        installation.instrument(&["renamed.so"]).expect(1, words);
    }
}

#[test]
fn a_closed_library_under_another_name_is_refused_by_its_kernels() {
    let installation = Installation::new();
    let ptx = std::fs::read_to_string(PTX).unwrap();
    let ptx = ptx.replace("_Z5scale", "_ZN8cusparse5scaleE");
    std::fs::write(installation.0.path().join("app.ptx"), ptx).unwrap();
    installation
        .instrument(&["app.ptx", "-o", "out.ptx"])
        .expect(1, "app.ptx: cuSPARSE is NVIDIA's closed code");
    assert!(!installation.0.path().join("out.ptx").exists());
}
