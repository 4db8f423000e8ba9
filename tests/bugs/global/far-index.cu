// An index that comes from data points 400 MB past its table.
//
// finding: out-of-bounds read of 4 bytes in global memory
// at: bug
// says: after a 4000-byte allocation
// says: thread (2,0,0)

#include "../bug.cuh"

__global__ void gather(const int *table, const int *indexes, int *out) {
    int index = indexes[threadIdx.x];
    out[threadIdx.x] = table[index]; // <- bug
}

void run(bool bug) {
    int indexes[] = {0, 999, bug ? 100'000'000 : 100, 7};
    gather<<<1, 4>>>(device_array<int>(1000), device_copy(indexes, 4), device_array<int>(4));
}
