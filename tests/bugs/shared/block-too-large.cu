// A kernel written for 128 threads is launched with 129; no argument is involved.
//
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: thread (128,0,0)

#include "../bug.cuh"

__global__ void reverse(float *values) {
    __shared__ float tile[128];
    tile[threadIdx.x] = values[threadIdx.x]; // <- bug
    __syncthreads();
    values[threadIdx.x] = tile[127 - threadIdx.x % 128];
}

void run(bool bug) { reverse<<<1, bug ? 129 : 128>>>(device_array<float>(256)); }
