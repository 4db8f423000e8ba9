// A function that is given either of two shared arrays overruns the shorter.
//
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: 0 bytes after
// says: 64-byte
// without-ptx: missed: a generic pointer has the bounds of all shared memory

#include "../bug.cuh"

__device__ __noinline__ void number(int *array, int count) {
    if (threadIdx.x < count) array[threadIdx.x] = threadIdx.x; // <- bug
}

__global__ void number_both(int *out, int count) {
    __shared__ int small[16], large[32];
    number(small, count);
    number(large, 32);
    __syncthreads();
    out[threadIdx.x] = small[threadIdx.x / 2] + large[31 - threadIdx.x];
}

void run(bool bug) { number_both<<<1, 32>>>(device_array<int>(32), bug ? 17 : 16); }
