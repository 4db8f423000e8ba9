// A kernel overruns its buffer by one element, whichever way it is launched.
//
// each: extended cluster cooperative captured node node-set exec-set exec-update child-graph clone
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 124-byte allocation

#include "../../launchers.cuh"
#include "../bug.cuh"

__global__ void number(int *out) {
    out[threadIdx.x] = threadIdx.x; // <- bug
}

void run(bool bug) {
    chosen(LAUNCHERS).launch({number, device_array<int>(bug ? 31 : 32), device_array<int>(32)});
}
