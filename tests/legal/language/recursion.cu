// Recursive functions that hand arrays in their frames to their callees.
//
// case: debug
// nvcc: -G

#include "../../harness.cuh"

__device__ __noinline__ int descend(const int *parent, const int *weights, int depth) {
    int own[5];
    for (int i = 0; i < 5; i++) own[i] = parent[(i + depth) % 5] + weights[depth];
    if (depth == 0) return own[threadIdx.x % 5];
    return descend(own, weights, depth - 1) - own[depth % 5] + descend(parent, weights, depth / 4);
}

__global__ void explore(const int *weights, int *out) {
    out[thread_index()] = descend(weights, weights, 12 - threadIdx.x % 3);
}

int main() {
    CHECK(cudaDeviceSetLimit(cudaLimitStackSize, 4096));
    int *out = device_array<int>(128);
    explore<<<2, 64>>>(device_noise<int>(13), out);
    print_digest("out", out, 128);
}
