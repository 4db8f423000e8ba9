// A kernel is given the second half of a buffer, and the length of the whole.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: after a 512-byte allocation

#include "../bug.cuh"

__global__ void number(int *out) {
    out[threadIdx.x] = threadIdx.x; // <- bug
}

void run(bool bug) { number<<<1, bug ? 128 : 64>>>(device_array<int>(128) + 64); }
