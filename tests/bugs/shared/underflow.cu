// A scan reads before the first element of a shared array, where another array ends.
//
// finding: out-of-bounds read of 4 bytes in shared memory
// at: bug
// says: 4 bytes before
// says: 256-byte

#include "../bug.cuh"

__global__ void scan_step(int *out, int first) {
    __shared__ int flags[64], sums[64];
    int i = threadIdx.x;
    flags[i] = sums[i] = out[i];
    __syncthreads();
    if (i < first) return;
    int left = sums[i - 1]; // <- bug
    out[i] = left + flags[63 - i];
}

void run(bool bug) { scan_step<<<1, 64>>>(device_array<int>(64), bug ? 0 : 1); }
