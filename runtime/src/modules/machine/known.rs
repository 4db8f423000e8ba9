//! What PyTorch's kernels do past the end of a tensor on purpose, and without harm.
//! `docs/reference/coverage.md` lists the same for users.

use gpusafe_sass::Tolerance;

/// What to let a kernel do, by its mangled name.
pub fn tolerance(kernel: &str) -> Tolerance {
    Tolerance {
        // Memory-efficient attention reads its bias in 16 bytes, also at the end of the last row.
        vector_reads: kernel.contains("PyTorchMemEffAttention"),
        // `fastAtomicAdd` pairs an element with the next, and `scatter_add` gives it too long a tensor.
        paired_additions: kernel.starts_with("_ZN2at6native"),
    }
}
