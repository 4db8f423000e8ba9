// A `float4` store goes through an argument that is aligned only for `float`.
//
// finding: misaligned-access write of 16 bytes in global memory
// at: bug

#include "../bug.cuh"

__global__ void splat(float4 *out, float value) {
    out[threadIdx.x] = make_float4(value, value, value, value); // <- bug
}

void run(bool bug) { splat<<<1, 1>>>((float4 *)(device_array<float>(64) + (bug ? 1 : 4)), 1); }
