// A loaded pointer runs from one buffer of a pool in managed memory into the next, which touches it.
// A biased pointer to the next does just the same, so only strict provenance reports it.
//
// flags: --provenance strict
// finding: out-of-bounds read of 4 bytes
// at: bug
// says: 0 bytes after a 1024-byte allocation
// without-ptx: missed: it is not known which buffer a loaded pointer came from

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void pick(int *out, int *const *slot, int index) {
    *out = (*slot)[index]; // <- bug
}

void run(bool bug) {
    int *pool;
    CHECK(cudaMallocManaged(&pool, 4096));
    for (int i = 0; i < 4; i++) gpusafe_register(pool + 256 * i, 1024);
    int *second = pool + 256;
    pick<<<1, 1>>>(device_array<int>(1), device_copy(&second, 1), bug ? 256 : 255);
}
