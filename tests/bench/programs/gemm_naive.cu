// Dense matrix product straight from global memory, one result a thread.
// Planted bug: B lacks its last row.
#include "bench.cuh"

__global__ void gemm_naive(int m, int n, int k, const float* a, const float* b, float* c) {
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    int col = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= m || col >= n) return;
    float sum = 0;
    for (int i = 0; i < k; i++) sum += a[row * k + i] * b[i * n + col];
    c[row * n + col] = sum;
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int m = 1200, n = 1280, k = 1024;
    Array<float> a(m * k, Uniform{1}), b((k - run.bug) * n, Uniform{2}), c(m * n);
    run.time(c, [&] { gemm_naive<<<dim3(blocks(n, 16), blocks(m, 16)), dim3(16, 16)>>>(m, n, k, a, b, c); });
}
