// A `float4` load starts inside the buffer and ends outside.
//
// finding: out-of-bounds read of 16 bytes in global memory
// at: bug
// says: 1016-byte allocation

#include "../bug.cuh"

__global__ void sum_quads(const float4 *in, float *out) {
    float4 quad = in[threadIdx.x]; // <- bug
    out[threadIdx.x] = quad.x + quad.y + quad.z + quad.w;
}

void run(bool bug) {
    sum_quads<<<1, 64>>>((float4 *)device_array<float>(bug ? 254 : 256), device_array<float>(64));
}
