// A kernel overruns a `__device__` array whose address the host passed to it.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after
// says: 40-byte

#include "../bug.cuh"

__device__ float TOTALS[10];

__global__ void clear(float *totals) {
    totals[threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    float *totals;
    CHECK(cudaGetSymbolAddress((void **)&totals, TOTALS));
    clear<<<1, bug ? 11 : 10>>>(totals);
}
