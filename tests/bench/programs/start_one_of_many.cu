// Start-up of a program that launches one tiny kernel of a module with 24.
#include "bench.cuh"

template <int N>
__global__ void smooth(const float* in, const int* order, float* out) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < 12; tap++) sum += in[order[threadIdx.x + tap * N]] * (tap + N);
    out[threadIdx.x] = sum;
}

// Keeps the kernels from 1 to `N` in the module.
template <int N>
const void* unused(int which) {
    if constexpr (N == 0) return nullptr;
    else return which == N ? (const void*)smooth<N> : unused<N - 1>(which);
}

__global__ void gather(const float* in, const int* order, float* out) { out[threadIdx.x] = in[order[threadIdx.x]]; }

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int n = 256;
    if (unused<23>(-argc)) return 1;
    Array<float> in(n, Uniform{1}), out(n);
    Array<int> order(n, Between{0, n - 1, 2});
    run.time(out, [&] { gather<<<1, n>>>(in, order, out); });
}
