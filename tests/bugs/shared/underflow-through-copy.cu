// A load runs from the start of one shared array into the one before, through a stored pointer.
//
// finding: out-of-bounds read of 4 bytes in shared memory
// at: bug
// says: 4 bytes before
// says: 128-byte
// without-ptx: missed: a generic pointer has the bounds of all shared memory

#include "../bug.cuh"

__global__ void differences(int *volatile *rows, int *out, int first) {
    __shared__ int upper[32], lower[32];
    upper[threadIdx.x] = lower[threadIdx.x] = threadIdx.x;
    rows[0] = upper, rows[1] = lower;
    __syncthreads();
    int column = threadIdx.x;
    if (column >= first) out[column] = rows[1][column - 1]; // <- bug
}

void run(bool bug) {
    differences<<<1, 32>>>(device_array<int *>(2), device_array<int>(32), bug ? 0 : 1);
}
