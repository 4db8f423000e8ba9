// The last block of a cluster stores past one shared array, where the next one begins.
//
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: 0 bytes after
// says: 128-byte

#include "../bug.cuh"

__global__ void __cluster_dims__(2) pair_up(int *out, int shift) {
    __shared__ int keys[32], values[32];
    keys[threadIdx.x] = values[threadIdx.x] = 1;
    keys[threadIdx.x + shift * blockIdx.x] = 2; // <- bug
    __syncthreads();
    out[threadIdx.x] = keys[31 - threadIdx.x] + values[31 - threadIdx.x];
}

void run(bool bug) { pair_up<<<2, 32>>>(device_array<int>(32), bug); }
