// A kernel writes to a buffer that was freed 1,000 allocations ago, all of its size and still live.
//
// finding: use-after-free write of 4 bytes in global memory
// at: bug
// says: 4000-byte allocation
//
// case: guard
// flags: --mode guard
// finding: use-after-free
// says: 4000-byte allocation
// checked: none

#include "../bug.cuh"

__global__ void touch(int *buffer) {
    *buffer = 1; // <- bug
}

void run(bool bug) {
    int *stale = device_array<int>(1000), *fresh;
    CHECK(cudaFree(stale));
    for (int i = 0; i < 1000; i++) CHECK(cudaMalloc(&fresh, 4000));
    touch<<<1, 1>>>(bug ? stale : fresh);
}
