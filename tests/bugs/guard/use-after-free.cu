// A kernel increments a counter in a freed buffer.
//
// nvcc: -g
// finding: use-after-free atomic
// at: bug
//
// case: guard
// flags: --mode guard
// finding: use-after-free
// at: made freed
// says: 3000-byte allocation
// checked: none
//
// case: no-ptx
// nvcc: -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// finding: use-after-free
// at: made freed
// says: 3000-byte allocation
// checked: none

#include "../bug.cuh"

__global__ void tick(int *counter) {
    atomicAdd(counter, 1); // <- bug
}

void run(bool bug) {
    int *counter;
    CHECK(cudaMalloc(&counter, 3000)); // <- made
    if (bug) CHECK(cudaFree(counter)); // <- freed
    tick<<<1, 1>>>(counter);
}
