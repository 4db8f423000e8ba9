// Every lane of a warp stores its prefix sum, in a shared array that has room for half of them.
// After pytorch/pytorch#192300.
//
// finding: out-of-bounds write of 8 bytes in shared memory
// at: bug
// says: at prefix_sums
// says: thread (16,0,0)

#include "../bug.cuh"

__global__ void prefix_sums(long *values, unsigned lanes) {
    __shared__ long sums[16];
    long sum = values[threadIdx.x % 16];
    for (unsigned distance = 1; distance < warpSize; distance *= 2) {
        long lower = __shfl_up_sync(~0u, sum, distance);
        sum += threadIdx.x >= distance ? lower : 0;
    }
    if (threadIdx.x < lanes) sums[threadIdx.x] = sum; // <- bug
    __syncwarp();
    values[threadIdx.x % 16] = sums[15 - threadIdx.x % 16];
}

void run(bool bug) { prefix_sums<<<1, 32>>>(device_array<long>(16), bug ? 32 : 16); }
