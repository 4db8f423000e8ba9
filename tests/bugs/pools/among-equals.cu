// A launch has a thread too many for its buffer, one of several equal ones that touch in a pool.
//
// each: 0 1
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 1024-byte allocation
// without-ptx: missed: only PTX tells this pointer from a biased one to the neighbour

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void clear(int *values, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i <= count) values[i] = 0; // <- bug
}

void run(bool bug) {
    int *pool = device_array<int>(1024);
    for (int i = 0; i < 4; i++) gpusafe_register(pool + 256 * i, 1024);
    clear<<<3, 128>>>(pool + 256 * atoi(first_argument), bug ? 256 : 255);
}
