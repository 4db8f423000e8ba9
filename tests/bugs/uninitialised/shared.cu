// A block sums more of a shared array than its threads have written.
//
// flags: --uninitialised
// each: static dynamic
// finding: uninitialised-read of 4 bytes in shared memory
// at: bug
// without-ptx: missed: shared memory is not filled in machine code

#include "../bug.cuh"

template <bool DYNAMIC> __global__ void sum(float *total, int count) {
    __shared__ float fixed[64];
    extern __shared__ float sized[];
    float *partial = DYNAMIC ? sized : fixed;
    partial[threadIdx.x] = threadIdx.x;
    __syncthreads();
    if (threadIdx.x != 0) return;
    float all = 0;
#pragma unroll 1
    for (int i = 0; i < count; i++) all += partial[i]; // <- bug
    *total = all;
}

void run(bool bug) {
    auto kernel = strcmp(first_argument, "dynamic") == 0 ? sum<true> : sum<false>;
    float *total = device_array<float>(1);
    // What this launch leaves in shared memory must not count as written for the next.
    kernel<<<1, 64, 64 * sizeof(float)>>>(total, 64);
    REQUIRE(read_back(total) == 2016);
    kernel<<<1, 48, 64 * sizeof(float)>>>(total, bug ? 64 : 48);
}
