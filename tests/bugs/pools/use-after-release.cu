// A kernel is launched on a buffer that has gone back to the program's own pool.
//
// each: header nvtx
// finding: use-after-free write of 4 bytes
// at: bug
// says: 400-byte allocation

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void clear(int *values) {
    values[threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    int *values = device_array<int>(1 << 16) + 512;
    chosen(ANNOTATIONS).add(values, 400);
    if (bug) chosen(ANNOTATIONS).release(values);
    clear<<<1, 100>>>(values);
    chosen(ANNOTATIONS).release(bug ? nullptr : values);
}
