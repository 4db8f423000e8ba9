// Two buffers change roles in each round, and one is too short to be written.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 128-byte allocation

#include "../bug.cuh"

__global__ void relax(int *from, int *to, int rounds) {
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
        to[threadIdx.x + 1] = from[threadIdx.x] + 1; // <- bug
        __syncthreads();
        int *written = to;
        to = from;
        from = written;
    }
}

void run(bool bug) { relax<<<1, 32>>>(device_array<int>(bug ? 32 : 33), device_array<int>(33), 2); }
