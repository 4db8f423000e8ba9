// Dense matrix product through tiles in shared memory, with ragged edges.
// Planted bug: C lacks its last element.
#include "bench.cuh"

constexpr int TILE = 32;

__global__ void gemm_tiled(int m, int n, int k, const float* __restrict__ a, const float* __restrict__ b,
                           float* __restrict__ c) {
    __shared__ float tile_a[TILE][TILE], tile_b[TILE][TILE];
    int tx = threadIdx.x, ty = threadIdx.y;
    int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
    float sum = 0;
    for (int base = 0; base < k; base += TILE) {
        tile_a[ty][tx] = row < m && base + tx < k ? a[row * k + base + tx] : 0.0f;
        tile_b[ty][tx] = base + ty < k && col < n ? b[(base + ty) * n + col] : 0.0f;
        __syncthreads();
        for (int i = 0; i < TILE; i++) sum += tile_a[ty][i] * tile_b[i][tx];
        __syncthreads();
    }
    if (row < m && col < n) c[row * n + col] = sum;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int m = 1500, n = 1400, k = 1300;
    Array<float> a(m * k, Uniform{1}), b(k * n, Uniform{2}), c(m * n - run.bug);
    run.time(c, [&] { gemm_tiled<<<dim3(blocks(n, TILE), blocks(m, TILE)), dim3(TILE, TILE)>>>(m, n, k, a, b, c); });
}
