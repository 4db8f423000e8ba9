// A heap object is read right after `delete`.
//
// finding: use-after-free read of 4 bytes in heap memory
// at: bug

#include "../bug.cuh"

__global__ void consume(int **slot, int *out, bool early) {
    volatile int *value = *slot = new int(7);
    if (early) delete value;
    *out = *value; // <- bug
}

void run(bool bug) { consume<<<1, 1>>>(device_array<int *>(1), device_array<int>(1), bug); }
