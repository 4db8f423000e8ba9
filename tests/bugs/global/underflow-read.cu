// A stencil reads the left neighbour of the first element.
//
// finding: out-of-bounds read of 4 bytes in global memory
// at: bug
// says: 4 bytes before a 400-byte allocation

#include "../bug.cuh"

__global__ void shift(const float *in, float *out, int first) {
    int i = threadIdx.x;
    if (i < first) return;
    out[i] = in[i - 1]; // <- bug
}

void run(bool bug) {
    shift<<<1, 100>>>(device_array<float>(100), device_array<float>(100), bug ? 0 : 1);
}
