// An unsigned `i - 1` wraps to 2^32 - 1.
//
// finding: out-of-bounds read of 4 bytes in global memory
// at: bug
// says: after a 256-byte allocation

#include "../bug.cuh"

__global__ void previous(const int *in, int *out, unsigned first) {
    unsigned i = first + threadIdx.x;
    out[threadIdx.x] = in[i - 1]; // <- bug
}

void run(bool bug) { previous<<<1, 32>>>(device_array<int>(64), device_array<int>(32), !bug); }
