// A store runs off a callee's array into the frame of its caller.
//
// finding: out-of-bounds write of 4 bytes in local memory
// at: bug
// says: 32 bytes after

#include "../bug.cuh"

__device__ __noinline__ int work(const int *weights, int slot) {
    int scratch[8] = {};
    scratch[slot] = 1; // <- bug
    return scratch[weights[slot]];
}

__global__ void start(int *out, int slot) {
    int weights[64];
    for (int i = 0; i < 64; i++) weights[i] = out[i];
    *out = work(weights, slot);
}

void run(bool bug) { start<<<1, 1>>>(device_array<int>(64), bug ? 16 : 7); }
