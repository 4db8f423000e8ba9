// An optional output is null, and is written all the same.
//
// finding: null-access write of 4 bytes
// at: bug

#include "../bug.cuh"

__global__ void report(int *optional) {
    optional[3] = 1; // <- bug
}

void run(bool bug) { report<<<1, 1>>>(bug ? nullptr : device_array<int>(4)); }
