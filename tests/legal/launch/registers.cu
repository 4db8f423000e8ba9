// Kernels that just fit: 1,024 threads at the register limit, and a block sized by the attributes.

#include "../../harness.cuh"

template <int LIVE> __device__ void stir(const float *in, const int *order, float *out) {
    float held[LIVE];
#pragma unroll
    for (int i = 0; i < LIVE; i++) held[i] = in[order[threadIdx.x + i]];
#pragma unroll 1
    for (int round = 0; round < order[0] % 3 + 2; round++) {
#pragma unroll
        for (int i = 0; i < LIVE; i++) held[i] = held[i] * 0.01f + held[(i + 1) % LIVE];
        out[threadIdx.x] += held[0];
    }
}

__global__ void __launch_bounds__(1024) bounded(const float *in, const int *order, float *out) {
    stir<56>(in, order, out);
}

template <int LIVE> __global__ void unbounded(const float *in, const int *order, float *out) {
    stir<LIVE>(in, order, out);
}

int main() {
    float *in = device_noise<float>(500), *out = device_array<float>(1024);
    int *order = device_noise<int>(1024 + 230, 500);
    for (auto kernel : {bounded, unbounded<48>, unbounded<110>, unbounded<230>}) {
        cudaFuncAttributes attributes;
        CHECK(cudaFuncGetAttributes(&attributes, kernel));
        printf("%d threads\n", attributes.maxThreadsPerBlock);
        kernel<<<1, attributes.maxThreadsPerBlock>>>(in, order, out);
        print_digest("out", out, 1024);
    }
}
