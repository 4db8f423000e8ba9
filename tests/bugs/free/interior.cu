// A pointer into the middle of a buffer is freed.
//
// nvcc: -g
// finding: invalid-free
// at: bug
// says: 400-byte allocation
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    int *buffer = device_array<int>(100);
    CHECK(cudaFree(buffer + (bug ? 4 : 0))); // <- bug
}
