// An operand of cublasLtMatmul is too short: a batch of matrices by 32 bytes, or the bias by one element.
//
// nvcc: -g
// args: batch
// finding: out-of-bounds read of 204360 bytes in global memory
// at: made bug
// says: in cublasLtMatmul
// says: ends 32 bytes after, a 204328-byte allocation
// says: operand B has 130 columns of 131 4-byte elements, with leading dimension 131, in a batch of 3
// checked: any
//
// case: bias
// args: bias
// finding: out-of-bounds read of 512 bytes
// says: operand BIAS_POINTER has 128 4-byte elements
// checked: any

#include "../../cublas.cuh"
#include "../bug.cuh"

constexpr int M = 128, N = 130, K = 131;

void run(bool bug) {
    bool has_bias = strcmp(first_argument, "bias") == 0;
    int batch = has_bias ? 1 : 3;
    float *a = device_array<float>(batch * M * K), *d = device_array<float>(batch * M * N);
    float *b = device_array<float>(batch * K * N - 8 * (bug && !has_bias)); // <- made
    LtProduct product(M, N, K, batch, has_bias ? device_array<float>(M - bug) : nullptr);
    product.run(a, b, d); // <- bug
}
