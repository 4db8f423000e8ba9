// A store runs off a `__managed__` array.
//
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after
// says: 100-byte

#include "../bug.cuh"

__managed__ int SCORES[25];

__global__ void score() {
    SCORES[threadIdx.x] = threadIdx.x; // <- bug
}

void run(bool bug) { score<<<1, bug ? 26 : 25>>>(); }
