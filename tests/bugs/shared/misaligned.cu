// An array of `double` is carved from dynamic shared memory after an odd number of `int`s.
//
// finding: misaligned-access write of 8 bytes in shared memory
// at: bug

#include "../bug.cuh"

__global__ void carve(double *out, int counters) {
    extern __shared__ int block[];
    double *sums = (double *)(block + counters);
    sums[threadIdx.x] = *out; // <- bug
    __syncthreads();
    *out = counters + block[0];
}

void run(bool bug) { carve<<<1, 1, 64>>>(device_array<double>(1), bug ? 3 : 4); }
