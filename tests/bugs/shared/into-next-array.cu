// A store runs off one shared array, where the next one begins.
//
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: 0 bytes after
// says: 128-byte
// says: keys
// without-ptx: finding: out-of-bounds write of 4 bytes in shared memory
// without-ptx: says: 0 bytes after a 128-byte array
//
// case: debug
// nvcc: -G
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug

#include "../bug.cuh"

__global__ void pair_up(int *out, int shift) {
    __shared__ int keys[32], values[32];
    values[threadIdx.x] = 1;
    keys[threadIdx.x + shift] = 2; // <- bug
    __syncthreads();
    out[threadIdx.x] = keys[31 - threadIdx.x] + values[31 - threadIdx.x];
}

void run(bool bug) { pair_up<<<1, 32>>>(device_array<int>(32), bug); }
