//! What PyTorch's kernels do on purpose and without harm, though it would be a finding.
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

/// Whether a kernel, by its mangled name, reads unwritten memory and drops what it gets.
pub fn reads_unwritten(kernel: &str) -> bool {
    // An embedding's backward pass scans as many counts as there are indices, and has written one for
    // each distinct index. Only exclusive scans take an `InputValue`, so `cumsum` stays checked.
    kernel.starts_with("_ZN14at_cuda_detail")
        && kernel.contains("DeviceScanKernel")
        && kernel.contains("InputValue")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exclusive_scans_of_pytorch_may_read_unwritten_memory() {
        let scan = |namespace, start| format!("_ZN{namespace}3cub16DeviceScanKernelI{start}EE");
        assert!(reads_unwritten(&scan("14at_cuda_detail", "10InputValue")));
        assert!(!reads_unwritten(&scan("14at_cuda_detail", "8NullType")));
        assert!(!reads_unwritten(&scan("", "10InputValue")));
    }
}
