//! Which frames of a stack are the program's own.

use gpusafe_report::Frame;

const CUDA_LIBRARIES: [&str; 3] = ["libcuda.so", "libcudart.so", "libcudart-"];
/// Parts of the names of static cudart's inner functions, and of what nvcc writes for a launch.
const CUDA_FUNCTIONS: [&str; 6] = [
    "libcudart_static_",
    "cudart::",
    "__cudart",
    "__cudaLaunchKernel",
    "__device_stub_",
    "cudaError cuda",
];
/// Between Python code and CUDA, the frames of these libraries say nothing that the Python does not.
const FRAMEWORK_LIBRARIES: [&str; 7] = [
    "libffi",
    "_ctypes.",
    "__triton_launcher.",
    "libtorch",
    "libc10",
    "libcublas",
    "libcudnn",
];
/// Nor do those of the libraries in these packages.
const FRAMEWORK_FOLDERS: [&str; 6] = [
    "/cuda/bindings/",
    "/cuda/core/",
    "/cupy/",
    "/cupy_backends/",
    "/jaxlib/",
    "/jax_plugins/",
];
const CUDA_HEADERS: [&str; 2] = ["cuda_runtime.h", "cuda_runtime_api.h"];

/// `frames` without CUDA's below the program's call, and without the C library's above it all.
pub(crate) fn users_frames(mut frames: Vec<Frame>) -> Vec<Frame> {
    let mut first = frames.iter().rposition(is_cudas).map_or(0, |last| last + 1);
    // Static cudart is entered once. A further function with such a name is the program's.
    if !frames[..first].iter().any(is_entry_point) && frames.get(first).is_some_and(is_entry_point)
    {
        first += 1;
    }
    if first < frames.len() {
        frames.drain(..first);
    }
    let starts_rust = |frame: &Frame| function(frame).contains("__rust_begin_short_backtrace");
    frames.truncate(frames.iter().position(starts_rust).unwrap_or(usize::MAX));
    let main = frames.iter().position(|frame| function(frame) == "main");
    let outside_libc = |frame: &Frame| !file_name(&frame.module).starts_with("libc.so");
    if let Some(last) = main.or_else(|| frames.iter().rposition(outside_libc)) {
        frames.truncate(last + 1);
    }
    frames
}

/// Whether the library at `path` is part of CUDA, or of the way from Python to it.
pub(crate) fn is_framework(path: &str) -> bool {
    let name = base_name(path);
    let mut libraries = CUDA_LIBRARIES.iter().chain(&FRAMEWORK_LIBRARIES);
    libraries.any(|library| name.starts_with(library))
        || FRAMEWORK_FOLDERS.iter().any(|folder| path.contains(folder))
}

fn function(frame: &Frame) -> &str {
    frame.function.as_deref().unwrap_or_default()
}

fn file_name(path: &Option<String>) -> &str {
    base_name(path.as_deref().unwrap_or_default())
}

pub(crate) fn base_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn without_parameters(function: &str) -> &str {
    let mut heads = function
        .match_indices('(')
        .map(|(at, _)| function.split_at(at));
    let split = heads.find(|(_, rest)| !rest.starts_with("(anonymous namespace)"));
    split.map_or(function, |(name, _)| name)
}

fn is_cudas(frame: &Frame) -> bool {
    let module = file_name(&frame.module);
    let name = without_parameters(function(frame));
    CUDA_LIBRARIES
        .iter()
        .any(|library| module.starts_with(library))
        || CUDA_FUNCTIONS.iter().any(|part| name.contains(part))
        || CUDA_HEADERS.contains(&file_name(&frame.file))
}

/// A C function such as `cudaMalloc`. NVIDIA ships them without line information.
fn is_entry_point(frame: &Frame) -> bool {
    let name = function(frame);
    let rest = name.strip_prefix("cuda").unwrap_or_default();
    rest.starts_with(char::is_uppercase) && !name.contains('(') && frame.file.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Trims frames written as `function` or `function@module`.
    fn trimmed(frames: &[&str]) -> Vec<String> {
        let frame = |text: &&str| {
            let (function, module) = text.split_once('@').unwrap_or((text, "/bin/app"));
            Frame {
                function: Some(function.to_owned()).filter(|name| !name.is_empty()),
                module: Some(module.into()),
                ..Frame::default()
            }
        };
        let frames = users_frames(frames.iter().map(frame).collect());
        frames.iter().map(|frame| function(frame).into()).collect()
    }

    #[test]
    fn static_cudart_and_launch_stubs_go() {
        let stack = [
            "libcudart_static_4d8b33a1",
            "",
            "__cudaLaunchKernel",
            "__device_stub__Z5scalePfi(float*, int)",
            "step()",
            "main",
            "__libc_start_main@/lib/libc.so.6",
            "_start",
        ];
        assert_eq!(trimmed(&stack), ["step()", "main"]);
    }

    #[test]
    fn stubs_in_an_anonymous_namespace_go_too() {
        let stack = [
            "__device_stub__ZN12_GLOBAL__N_14fillIiEEvPT_(int*)",
            "void (anonymous namespace)::__wrapper__device_stub_fill<int>(int*&)",
            "void (anonymous namespace)::fill<int>(int*)",
            "(anonymous namespace)::run(cudart::Options)",
        ];
        assert_eq!(trimmed(&stack), stack[2..]);
    }

    #[test]
    fn a_programs_function_may_be_named_like_cudas() {
        let stack = ["libcudart_static_4d8b", "cudaMalloc", "cudaSetUp", "main"];
        assert_eq!(trimmed(&stack), ["cudaSetUp", "main"]);
        let stack = [
            "@/lib/libcudart.so.13",
            "cudaFree@/lib/libcudart.so.13",
            "cudaDrop",
            "main",
        ];
        assert_eq!(trimmed(&stack), ["cudaDrop", "main"]);
        assert_eq!(
            trimmed(&["cudaSetUp(int)", "main"]),
            ["cudaSetUp(int)", "main"]
        );
    }

    #[test]
    fn a_thread_ends_at_its_start_routine() {
        let stack = ["work()", "@/lib/libc.so.6", "clone@/lib/libc.so.6"];
        assert_eq!(trimmed(&stack), ["work()"]);
        let stack = ["app::main", "std::__rust_begin_short_backtrace", "main"];
        assert_eq!(trimmed(&stack), ["app::main"]);
    }
}
