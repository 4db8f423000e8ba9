// Calls of cuBLAS and cuBLASLt whose operands are as small as they may be, or are never used.
//
// checked: any

#include "../../cublas.cuh"

constexpr int M = 37, N = 41, K = 43, PITCH = 64;

float *floats(int count) { return device_noise<float>(count); }

// The last column has no padding.
constexpr int padded(int rows, int columns) { return (columns - 1) * PITCH + rows; }

int main() {
    void *handle = new_blas_handle();
    BlasFunction gemm = BLAS(Sgemm_v2), strided = BLAS(SgemmStridedBatched);
    float *a = floats(padded(K, M)), *b = floats(padded(K, N)), *c = floats(padded(M, N));
    auto multiply = [&](const char *label, int k, const float *alpha, float *left, const float *beta) {
        CHECK(gemm(handle, TRANSPOSED, PLAIN, M, N, k, alpha, left, PITCH, b, PITCH, beta, c, PITCH));
        print_digest(label, c, padded(M, N));
    };
    float *tiny = floats(1);
    multiply("padded", K, &ONE, a, &ZERO);
    multiply("no depth", 0, &ONE, tiny, &ONE);
    multiply("alpha of zero", K, &ZERO, tiny, &ONE);
    printf("short pitch %d\n", gemm(handle, PLAIN, PLAIN, M, N, K, &ONE, tiny, 1, b, PITCH, &ZERO, c, PITCH));

    float *batch = floats(3 * M * N);
    CHECK(strided(handle, TRANSPOSED, PLAIN, M, N, K, &ONE, a, PITCH, 0L, b, PITCH, 0L, &ZERO, batch, M,
                  long(M * N), 3));
    print_digest("shared inputs", batch, 3 * M * N);

    float *x = floats(3 * (K - 1) + 1), *y = floats(M);
    CHECK(BLAS(Sgemv_v2)(handle, TRANSPOSED, K, M, &ONE, a, PITCH, x, -3, &ZERO, y, 1));
    print_digest("backwards", y, M);

    CHECK(BLAS(SetPointerMode_v2)(handle, 1));
    multiply("factors on the device", K, floats(1), a, floats(1));
    CHECK(BLAS(Sdot_v2)(handle, M, x, 3, y, -1, tiny));
    print_digest("result on the device", tiny, 1);

    LtProduct(M, N, K, 3, nullptr).run(floats(3 * M * K), floats(3 * K * N), batch);
    print_digest("batch of cuBLASLt", batch, 3 * M * N);
}
