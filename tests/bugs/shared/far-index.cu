// A shared histogram is indexed by a value far beyond all of the block's shared memory.
//
// finding: out-of-bounds atomic of 4 bytes in shared memory
// at: bug
// says: 398976 bytes after

#include "../bug.cuh"

__global__ void histogram(const int *value, int *out) {
    __shared__ int bins[256];
    bins[threadIdx.x] = 0;
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(&bins[*value], 1); // <- bug
    __syncthreads();
    out[threadIdx.x] = bins[threadIdx.x];
}

void run(bool bug) {
    int value = bug ? 100'000 : 255;
    histogram<<<1, 256>>>(device_copy(&value, 1), device_array<int>(256));
}
