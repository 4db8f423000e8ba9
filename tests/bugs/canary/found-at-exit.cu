// In guard mode, a kernel writes into the slack before a buffer that is never freed.
//
// nvcc: -g
// flags: --mode guard
// finding: canary-overwritten
// at: made
// says: before a 1000-byte allocation
// says: prepend(long*, int)
// checked: none
//
// case: guard-at-start
// flags: --mode guard --guard-side start
// finding: out-of-bounds write
// says: before a 1000-byte allocation
// checked: none

#include "../bug.cuh"

__global__ void prepend(long *log, int first) { log[first - 1] = 1; }

void run(bool bug) {
    long *log;
    CHECK(cudaMalloc(&log, 1000)); // <- made
    prepend<<<1, 1>>>(log, bug ? 0 : 1);
}
