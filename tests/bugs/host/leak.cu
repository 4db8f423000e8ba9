// One of two buffers is never freed.
//
// nvcc: -g
// flags: --leak-check
// sanitizer: --leak-check full
// finding: leak
// at: made
// says: 1234-byte allocation
// never: 4321-byte
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    void *forgotten, *tidied;
    CHECK(cudaMalloc(&forgotten, 1234)); // <- made
    CHECK(cudaMalloc(&tidied, 4321));
    CHECK(cudaFree(tidied));
    if (!bug) CHECK(cudaFree(forgotten));
}
