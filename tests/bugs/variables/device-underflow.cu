// A load lands just before a `__device__` array.
//
// finding: out-of-bounds read of 8 bytes in global memory
// at: bug
// says: 8 bytes before
// says: HISTORY

#include "../bug.cuh"

__device__ double LATEST[32], HISTORY[32];

__global__ void recall(int step) {
    LATEST[step] = HISTORY[step - 1]; // <- bug
}

void run(bool bug) { recall<<<1, 1>>>(bug ? 0 : 1); }
