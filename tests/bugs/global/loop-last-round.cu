// A counted loop runs one round too many.
//
// finding: out-of-bounds read of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 4012-byte allocation

#include "../bug.cuh"

__global__ void total(const float *in, float *out, int count) {
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        sum += in[i]; // <- bug
    }
    *out = sum;
}

void run(bool bug) {
    total<<<1, 1>>>(device_array<float>(1003), device_array<float>(1), 1003 + bug);
}
