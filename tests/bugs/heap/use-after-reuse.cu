// A copy of a heap pointer is used after 1,000 rounds of `malloc` and `free`.
//
// finding: use-after-free read of 4 bytes in heap memory
// at: bug

#include "../bug.cuh"

__global__ void regrow(int *volatile *slots, int *out, bool refresh) {
    slots[0] = slots[1] = (int *)malloc(32);
    for (int round = 0; round < 1000; round++) {
        free(slots[0]);
        slots[0] = (int *)malloc(32);
    }
    if (refresh) slots[1] = slots[0];
    *out = slots[1][3]; // <- bug
}

void run(bool bug) { regrow<<<1, 1>>>(device_array<int *>(2), device_array<int>(1), !bug); }
