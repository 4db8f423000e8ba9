// One of a warp's threads leaves its own small pooled buffer, which may end at any byte.
//
// each: 4 128 400 1024 5000
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void clear(int *const *table, int count, bool one_more) {
    int *own = table[threadIdx.x];
#pragma unroll 1
    for (int i = 0; i < count + (one_more && threadIdx.x == 20); i++) own[i] = 0; // <- bug
}

void run(bool bug) {
    int bytes = atoi(first_argument), *pool = device_array<int>(1 << 16), *table[32];
    for (int i = 0; i < 32; i++) nvtx_add(table[i] = pool + 2048 * i, bytes);
    clear<<<1, 32>>>(device_copy(table, 32), bytes / 4, bug);
}
