// A function overruns a buffer that a kernel in another translation unit gives it.
//
// nvcc: -rdc=true
// with: separate-compilation.part.cu
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 60-byte allocation

#include "../bug.cuh"

__device__ void store_index(int *array, int index) {
    array[index] = index; // <- bug
}

__global__ void store_each(int *array);

void run(bool bug) { store_each<<<1, 16>>>(device_array<int>(bug ? 15 : 16)); }
