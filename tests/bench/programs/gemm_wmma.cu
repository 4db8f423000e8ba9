// Half-precision product on tensor cores; each warp computes 32 x 32 results.
// Planted bug: A lacks its last row.
#include <cuda_fp16.h>
#include <mma.h>

#include "bench.cuh"

namespace wmma = nvcuda::wmma;

// A is row-major and B column-major. All sizes are multiples of 64.
__global__ void gemm_wmma(int n, int k, const half* a, const half* b, float* c) {
    int warp = threadIdx.x / 32;
    int row = blockIdx.y * 64 + warp / 2 * 32, col = blockIdx.x * 64 + warp % 2 * 32;
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left[2];
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> right[2];
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum[2][2];
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 2; j++) wmma::fill_fragment(sum[i][j], 0.0f);
    for (int base = 0; base < k; base += 16) {
        for (int i = 0; i < 2; i++) {
            wmma::load_matrix_sync(left[i], a + (row + 16 * i) * k + base, k);
            wmma::load_matrix_sync(right[i], b + (col + 16 * i) * k + base, k);
        }
        for (int i = 0; i < 2; i++)
            for (int j = 0; j < 2; j++) wmma::mma_sync(sum[i][j], left[i], right[j], sum[i][j]);
    }
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 2; j++)
            wmma::store_matrix_sync(c + (row + 16 * i) * n + col + 16 * j, sum[i][j], n, wmma::mem_row_major);
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int m = 2048, n = 2048, k = 2048;
    Array<half> a((m - run.bug) * k, Uniform{1}), b(n * k, Uniform{2});
    Array<float> c(m * n);
    run.time(c, [&] { gemm_wmma<<<dim3(n / 64, m / 64), 128>>>(n, k, a, b, c); });
}
