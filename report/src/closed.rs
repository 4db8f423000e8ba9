//! Knows NVIDIA's closed libraries, and NCCL, by the names of their files and kernels.
//!
//! gpusafe neither rewrites nor disassembles their code: the licence of the closed ones forbids
//! it, and NCCL is too large.

use std::path::Path;

/// In each pattern, a `*` at either end stands for any text.
struct Library {
    name: &'static str,
    /// File names, between `lib` and `.so`.
    files: &'static str,
    /// The outermost namespace of a kernel, or its name if it has none.
    kernels: &'static str,
    /// Private types, anywhere in a kernel's name. No public header declares them.
    types: &'static str,
}

const NCCL: &str = "NCCL";

#[rustfmt::skip]
const LIBRARIES: &[Library] = &[
    Library {
        name: NCCL,
        files: "nccl",
        kernels: "ncclDevKernel* ncclKernel_* ncclSymDevKernel* ncclSymkDevKernel*",
        types: "",
    },
    Library {
        name: "cuDNN",
        files: "cudnn cudnn_adv* cudnn_cnn* cudnn_ops* cudnn_engines_* cudnn_graph cudnn_heuristic cudnn_ext",
        kernels: "cudnn cudnn_infer cudnn_train cudnn_generated_* xmma_cudnn cask_cudnn* cutlass_cudnn* \
                  cutlass__5x_cudnn *_scudnn_* *8cudnn_* *4cudnn_* *6cudnn_* *_kernel__5x_cudnn \
                  implicit_convolve_sgemm implicit_convolveNd_sgemm precomputed_convolve_sgemm",
        types: "",
    },
    Library {
        name: "cuSPARSELt",
        files: "cusparseLt",
        kernels: "cusparseLt cusparselt *_xmma_sparse_*",
        types: "",
    },
    Library {
        name: "TensorRT",
        files: "nvinfer nvinfer_plugin nvinfer_vc_plugin nvinfer_lean nvinfer_dispatch nvinfer_builder_resource* \
                tensorrt_rtx",
        kernels: "xmma_trt cask_trt genericReformat __myl_* *_execute_kernel_trt",
        types: "",
    },
    Library { name: "cuBLASLt", files: "cublasLt", kernels: "cublasLt", types: "" },
    Library {
        name: "cuBLAS",
        files: "cublas cublasmp nvblas",
        kernels: "cublas nvjet_* xmma* *_xmma_* \
                  maxwell_sgemm_* volta_sgemm_* volta_dgemm_* volta_cgemm_* volta_zgemm_* \
                  ampere_sgemm_* ampere_dgemm_* ampere_cgemm_* ampere_zgemm_* \
                  *_s884gemm_* *_h884gemm_* *_s1688gemm_* *_h1688gemm_* *_s16816gemm_* *_h16816gemm_*",
        types: "cublasGemvParams cublasGemvTensor cublasSplitKParams cublasDotParams cublasAxpyParams \
                cublasScalParams cublasNrm2Params cublasCopyParams cublasSwapParams cublasGerParams \
                cublasIamaxParams cublasTrsmParams cublasTrsmBatchParams cublasTransposeParams \
                cutlass_70_ cutlass_75_ cutlass_80_",
    },
    Library {
        name: "cuFFT",
        files: "cufft cufftw cufftMp",
        kernels: "",
        types: "loadstore_modifier_t",
    },
    Library {
        name: "cuSOLVER",
        files: "cusolver cusolverMg cusolverMp",
        kernels: "cusolver",
        types: "",
    },
    Library { name: "cuSPARSE", files: "cusparse", kernels: "cusparse", types: "" },
    Library { name: "cuDSS", files: "cudss", kernels: "cudss", types: "" },
    Library {
        name: "cuRAND",
        files: "curand",
        kernels: "gen_sequenced gen_quasi gen_quasi_scrambled gen_mtgp generate_seed_pseudo",
        types: "",
    },
    Library {
        name: "NPP",
        files: "nppc nppial nppicc nppicom nppidei nppif nppig nppim nppist nppisu nppitc npps nppPlus*",
        kernels: "ForEachPixelNaive* ForEachTupleByteQuad*",
        types: "",
    },
    Library {
        name: "nvJPEG",
        files: "nvjpeg nvjpeg2k",
        kernels: "nvjpeg nvjpeg2k",
        types: "",
    },
    Library { name: "nvTIFF", files: "nvtiff", kernels: "nvtiff", types: "" },
    Library { name: "nvCOMP", files: "nvcomp", kernels: "nvcomp", types: "" },
    Library {
        name: "cuTENSOR",
        files: "cutensor cutensorMg cutensorMp",
        kernels: "cutensor_internal_namespace",
        types: "",
    },
    Library {
        name: "cuQuantum",
        files: "custatevec cutensornet cudensitymat",
        kernels: "custatevec",
        types: "",
    },
    Library {
        name: "NVSHMEM",
        files: "nvshmem nvshmem_host",
        kernels: "nvshmemi_*",
        types: "",
    },
    Library { name: "cuFile", files: "cufile", kernels: "", types: "" },
    Library { name: "OptiX", files: "nvoptix", kernels: "", types: "" },
];

fn matches(patterns: &str, name: &str) -> bool {
    patterns.split_ascii_whitespace().any(|pattern| {
        let text = pattern.trim_matches('*');
        match (pattern.starts_with('*'), pattern.ends_with('*')) {
            (true, true) => name.contains(text),
            (true, false) => name.ends_with(text),
            (false, true) => name.starts_with(text),
            (false, false) => name == text,
        }
    })
}

/// The name of the closed library that has this path or SONAME.
pub fn closed_library(path: &Path) -> Option<&'static str> {
    let name = path.file_name()?.to_str()?.strip_prefix("lib")?;
    let (stem, _) = (name.split_once(".so")).or_else(|| name.split_once("_static"))?;
    // A wheel that carries its own copy adds a hash to the name.
    let is_hash = |text: &str| text.len() >= 8 && text.bytes().all(|b| b.is_ascii_hexdigit());
    let hashed = stem.split_once('-').filter(|(_, hash)| is_hash(hash));
    let stem = hashed.map_or(stem, |(stem, _)| stem);
    let library = LIBRARIES.iter().find(|it| matches(it.files, stem))?;
    Some(library.name)
}

/// The name of the closed library that has the kernel with this mangled name. This finds copies
/// that are linked statically, as far as their kernels have telling names.
pub fn closed_kernel(mangled: &str) -> Option<&'static str> {
    let outermost = outermost(mangled).unwrap_or(mangled);
    let library = LIBRARIES.iter().find(|library| {
        let mut types = library.types.split_ascii_whitespace();
        matches(library.kernels, outermost) || types.any(|name| mangled.contains(name))
    })?;
    Some(library.name)
}

/// Likewise for a module of PTX, by any of its kernels.
pub fn closed_ptx(ptx: &str) -> Option<&'static str> {
    // nvcc links it into programs, whose own kernels stay open.
    if ptx.contains("_cuda_device_runtime_c") {
        return Some("CUDA's device runtime");
    }
    let ends_name = |c: char| c == '(' || c.is_whitespace();
    let after_each_keyword = ptx.split(".entry").skip(1);
    after_each_keyword
        .filter_map(|rest| rest.trim_start().split(ends_name).next())
        .find_map(closed_kernel)
}

const TOO_LARGE: &str = "is too large to rewrite";
const CLOSED: &str = "is NVIDIA's closed code, which gpusafe does not rewrite";

/// Why the code of the library with this name runs unchanged, as a summary or an error says it.
pub fn closed_reason(name: &str) -> String {
    match name {
        NCCL => format!("{name} {TOO_LARGE}"),
        _ => format!("{name} {CLOSED}"),
    }
}

/// Whether `text` holds a [`closed_reason`].
pub fn holds_closed_reason(text: &str) -> bool {
    text.contains(TOO_LARGE) || text.contains(CLOSED)
}

/// The first identifier of a mangled C++ name.
fn outermost(mangled: &str) -> Option<&str> {
    let rest = mangled.strip_prefix("_Z")?.trim_start_matches(['N', 'L']);
    let (length, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    rest.get(..length.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_known_by_their_whole_stem() {
        for (path, library) in [
            ("/usr/lib/libcublas.so.13.1.0.3", "cuBLAS"),
            ("torch.libs/libcublasLt-b6d14a74.so.11", "cuBLASLt"),
            ("libcudnn_engines_precompiled.so.9", "cuDNN"),
            ("libcusparseLt.so.0", "cuSPARSELt"),
            ("libcufft_static_nocallback.a", "cuFFT"),
            ("libnppist.so", "NPP"),
            ("libnccl.so.2", "NCCL"),
            ("libcublas_wrapper.so", ""),
            ("libnccl-net.so", ""),
            ("libnvinfer_plugin_tensorrt_llm.so", ""),
            ("cublas.cpython-312-x86_64-linux-gnu.so", ""),
            ("/opt/libcublas.so.13/libmine.so", ""),
            ("libcudart.so.13", ""),
            ("", ""),
        ] {
            assert_eq!(
                closed_library(Path::new(path)).unwrap_or(""),
                library,
                "{path}"
            );
        }
    }

    #[test]
    fn kernels_are_known_by_their_outermost_name_or_a_private_type() {
        for (kernel, library) in [
            (
                "_Z40ncclDevKernel_AllReduce_Sum_bf16_RING_LL24ncclDevKernelArgsStorageILm4096EE",
                "NCCL",
            ),
            ("nvjet_tst_128x64_64x8_2x1_v_bz_TNT", "cuBLAS"),
            (
                "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32",
                "cuBLAS",
            ),
            ("ampere_sgemm_128x64_nn", "cuBLAS"),
            (
                "_ZN8cublasLt19splitKreduce_kernelILi32ELi16EEEvv",
                "cuBLASLt",
            ),
            ("_Z17gemv2T_kernel_valIii16cublasGemvParamsIfEEvv", "cuBLAS"),
            ("_ZN5cudnn3ops20pooling_fw_4d_kernelIffEEvv", "cuDNN"),
            (
                "sm80_xmma_fprop_implicit_gemm_execute_kernel__5x_cudnn",
                "cuDNN",
            ),
            ("_ZN8cusparse15csrmv_v3_kernelIiEEvv", "cuSPARSE"),
            ("_Z10vector_fftILj64EL20loadstore_modifier_t2EEvv", "cuFFT"),
        ] {
            assert_eq!(closed_kernel(kernel), Some(library), "{kernel}");
        }
    }

    #[test]
    fn ptx_is_known_by_its_kernels_alone() {
        let own = ".visible .entry scale(.param .u64 nvjet_in) { call ncclDevKernel_1; }\n";
        assert_eq!(closed_ptx(own), None);
        let linked = format!("{own}.entry\n\t_ZN8cusparse5csrmvEv\n() {{}}");
        assert_eq!(closed_ptx(&linked), Some("cuSPARSE"));
    }

    #[test]
    fn code_that_users_compile_is_theirs() {
        for kernel in [
            "_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalEEEvv",
            "_ZN7cutlass6KernelI48cutlass_tensorop_s1688gemm_f16_128x128_nn_align8EEvv",
            "_ZN3cub18DeviceReduceKernelIiEEvv",
            "_Z5setupP17curandStateXORWOW",
            "_Z9transposePf17cublasOperation_t",
            "_Z6reducePf14ncclDataType_t",
            "_ZN2at6native5cudnn4fillEv",
            "_Z16cublas_like_gemmPf",
            "_Z99short",
            "_Z1\u{e9}",
            "_Z",
        ] {
            assert_eq!(closed_kernel(kernel), None, "{kernel}");
        }
    }
}
