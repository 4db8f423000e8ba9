// An operand of a call of cuBLAS is a few elements too short, or has been freed.
//
// nvcc: -g
// args: gemm
// finding: out-of-bounds read of 67596 bytes in global memory
// at: made gemm
// says: in cublasSgemm
// says: ends 32 bytes after, a 67564-byte allocation
// says: operand A has 131 columns of 129 4-byte elements
// checked: any
//
// case: transposed
// args: transposed
// finding: out-of-bounds read of 68120 bytes
// says: operand B has 131 columns of 130 4-byte elements
// checked: any
//
// case: strided
// args: strided
// finding: out-of-bounds write of 201240 bytes
// says: in cublasGemmStridedBatchedEx_64
// says: operand C has
// checked: any
//
// case: pointers
// args: pointers
// finding: out-of-bounds read of 16 bytes
// says: operand Barray has
// checked: any
//
// case: gemv
// args: gemv
// finding: out-of-bounds write of 1028 bytes
// says: operand y has 129 4-byte elements, 2 apart
// checked: any
//
// case: dot
// args: dot
// finding: out-of-bounds read of 524 bytes
// says: in cublasSdot
// checked: any
//
// case: freed
// args: freed
// finding: use-after-free read
// says: operand A has
// checked: any

#include "../../cublas.cuh"
#include "../bug.cuh"

constexpr int M = 129, N = 130, K = 131;

float *floats(int count) { return device_array<float>(count); }

void gemm(void *handle, bool bug) {
    float *a = device_array<float>(M * K - 8 * bug); // <- made
    float *b = floats(K * N), *c = floats(M * N);
    CHECK(BLAS(Sgemm_v2)(handle, PLAIN, PLAIN, M, N, K, &ONE, a, M, b, K, &ZERO, c, M)); // <- gemm
}

void transposed(void *handle, bool bug) {
    float *a = floats(K * M), *b = floats(N * K - bug), *c = floats(M * N);
    CHECK(BLAS(Sgemm_v2)(handle, TRANSPOSED, TRANSPOSED, M, N, K, &ONE, a, K, b, N, &ZERO, c, M));
}

void strided(void *handle, bool bug) {
    const long m = M, n = N, k = K, batch = 3;
    float *a = floats(batch * m * k), *b = floats(k * n), *c = floats(batch * m * n - bug);
    CHECK(BLAS(GemmStridedBatchedEx_64)(handle, PLAIN, PLAIN, m, n, k, &ONE, a, CUDA_R_32F, m, m * k, b,
                                        CUDA_R_32F, k, 0L, &ZERO, c, CUDA_R_32F, m, m * n, batch,
                                        COMPUTE_FLOAT, ANY_ALGORITHM));
}

void pointers(void *handle, bool bug) {
    float *a[] = {floats(M * K), floats(M * K)}, *b[] = {floats(K * N), floats(K * N)};
    float *c[] = {floats(M * N), floats(M * N)};
    CHECK(BLAS(SgemmBatched)(handle, PLAIN, PLAIN, M, N, K, &ONE, device_copy(a, 2), M,
                             device_copy(b, 2 - bug), K, &ZERO, device_copy(c, 2), M, 2));
}

void gemv(void *handle, bool bug) {
    float *a = floats(M * N), *x = floats(N), *y = floats(2 * M - 1 - bug);
    CHECK(BLAS(Sgemv_v2)(handle, PLAIN, M, N, &ONE, a, M, x, 1, &ZERO, y, -2));
}

void dot(void *handle, bool bug) {
    float result;
    CHECK(BLAS(Sdot_v2)(handle, K, floats(K), 1, floats(K - bug), 1, &result));
}

void freed(void *handle, bool bug) {
    float *a = floats(M * K), *b = floats(K * N), *c = floats(M * N);
    if (bug) CHECK(cudaFree(a));
    CHECK(BLAS(Sgemm_v2)(handle, PLAIN, PLAIN, M, N, K, &ONE, a, M, b, K, &ZERO, c, M));
}

const struct {
    const char *name;
    void (*call)(void *, bool);
} CALLS[] = {{"gemm", gemm}, {"transposed", transposed}, {"strided", strided}, {"pointers", pointers},
             {"gemv", gemv}, {"dot", dot},               {"freed", freed}};

void run(bool bug) { chosen(CALLS).call(new_blas_handle(), bug); }
