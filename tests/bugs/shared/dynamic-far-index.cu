// An index points 40 KB past a small dynamic shared array.
//
// finding: out-of-bounds read of 4 bytes in shared memory
// at: bug
// says: 39900 bytes after

#include "../bug.cuh"

__global__ void look_up(int *out, int index) {
    extern __shared__ int table[];
    table[threadIdx.x] = threadIdx.x;
    __syncthreads();
    *out = table[index]; // <- bug
}

void run(bool bug) { look_up<<<1, 25, 100>>>(device_array<int>(1), bug ? 10'000 : 24); }
