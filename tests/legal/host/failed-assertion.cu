// A kernel's failed `assert` is the program's own error, and no finding.

#include <assert.h>

#include "../../harness.cuh"

__global__ void insist(const int *values) { assert(values[threadIdx.x] == 1); }

int main() {
    int *values = device_array<int>(1);
    insist<<<1, 1>>>(values);
    puts(cudaGetErrorName(cudaDeviceSynchronize()));
    puts(cudaGetErrorName(cudaFree(values)));
    puts(cudaGetErrorName(cudaMalloc(&values, 4)));
}
