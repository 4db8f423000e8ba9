// `cp.async` reads past the end of its global source.
//
// finding: out-of-bounds read of 16 bytes in global memory
// at: bug
// says: 0 bytes after a 496-byte allocation

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void prefetch(const float4 *in, float *out) {
    __shared__ float4 stage[32];
    copy_async_16(stage + threadIdx.x, in + threadIdx.x); // <- bug
    wait_for_copies();
    *out = stage[threadIdx.x].x;
}

void run(bool bug) { prefetch<<<1, 32>>>(device_array<float4>(32 - bug), device_array<float>(1)); }
