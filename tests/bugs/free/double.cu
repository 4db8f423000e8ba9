// A buffer is freed twice.
//
// nvcc: -g
// finding: double-free
// at: bug made freed
// says: 400-byte allocation
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    int *buffer;
    CHECK(cudaMalloc(&buffer, 400)); // <- made
    CHECK(cudaFree(buffer)); // <- freed
    if (!bug) buffer = nullptr;
    CHECK(cudaFree(buffer)); // <- bug
}
