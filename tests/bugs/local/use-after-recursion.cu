// A recursive search returns a pointer into its deepest frame.
//
// finding: use-after-return read of 4 bytes in local memory
// at: bug
// without-ptx: finding: out-of-bounds read of 4 bytes in local memory
// without-ptx: says: below the stack pointer

#include "../bug.cuh"

__device__ __noinline__ int *deepest(int *best, int depth, bool bug) {
    int own[2] = {depth, *best};
    if (depth == 0) return bug ? own : best;
    int *found = deepest(own, depth - 1, bug);
    return found == own ? best : found;
}

__global__ void search(int *out, int depth, bool bug) {
    int *found = deepest(out, depth, bug);
    out[1] = *found; // <- bug
}

void run(bool bug) { search<<<1, 1>>>(device_array<int>(2), 3, bug); }
