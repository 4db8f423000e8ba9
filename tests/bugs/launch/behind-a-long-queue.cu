// A kernel's first launch is proved. A later one needs its checks loaded, behind seconds of other work.
//
// alone: its kernel would hold those of the others up
// extra-seconds: 10
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 400-byte allocation

#include "../../stall.cuh"
#include "../bug.cuh"

__global__ void clear(int *values) {
    values[threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    int *values = device_array<int>(100);
    clear<<<1, 100>>>(values);
    stall<<<1, 1>>>(bug ? 6000 : 0);
    clear<<<1, 100 + bug>>>(values);
}
