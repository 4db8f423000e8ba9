// A function that is not inlined overruns the buffer it is given.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 64-byte allocation
//
// case: debug
// nvcc: -G
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug

#include "../bug.cuh"

__device__ __noinline__ void put(int *array, int index) {
    array[index] = index; // <- bug
}

__global__ void put_each(int *array) { put(array, threadIdx.x); }

void run(bool bug) { put_each<<<1, bug ? 17 : 16>>>(device_array<int>(16)); }
