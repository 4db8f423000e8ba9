// A store runs off one `__device__` array, where another may begin.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after
// says: COUNTS

#include "../bug.cuh"

__device__ int BEFORE[64], COUNTS[64], AFTER[64];

__global__ void reset(int slot) {
    BEFORE[0] = AFTER[0] = slot;
    COUNTS[slot] = 0; // <- bug
}

void run(bool bug) { reset<<<1, 1>>>(bug ? 64 : 63); }
