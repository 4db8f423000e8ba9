//! Kernels of PyTorch that read past a tensor on purpose, and do no harm by it.
//! `docs/guide/frameworks.md` lists them for users.

/// Parts of mangled names.
const WHOLE_VECTORS: [&str; 1] = [
    // Memory-efficient attention reads its bias in 16 bytes, also at the end of the last row.
    "PyTorchMemEffAttention",
];

/// See [`gpusafe_sass::Options::reads_whole_vectors`].
pub fn reads_whole_vectors(kernel: &str) -> bool {
    WHOLE_VECTORS.iter().any(|part| kernel.contains(part))
}
