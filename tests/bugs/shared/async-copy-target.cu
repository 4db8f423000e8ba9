// `cp.async` copies one chunk more than its shared array holds.
//
// finding: out-of-bounds write of 16 bytes in shared memory
// at: bug
// says: 0 bytes after

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void prefetch(float4 *values) {
    __shared__ float4 stage[8];
    copy_async_16(stage + threadIdx.x, values + threadIdx.x); // <- bug
    wait_for_copies();
    values[threadIdx.x] = stage[threadIdx.x % 8];
}

void run(bool bug) { prefetch<<<1, bug ? 9 : 8>>>(device_array<float4>(32)); }
