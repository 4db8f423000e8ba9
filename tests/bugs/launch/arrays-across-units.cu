// A function overruns a local or shared array that a kernel in another translation unit gives it.
//
// nvcc: -rdc=true
// with: arrays-across-units.part.cu
// args: local
// finding: out-of-bounds write of 4 bytes in local memory
// at: bug
// says: 0 bytes after
// says: 32-byte
// without-ptx: missed: the arrays of one frame have no bounds of their own
//
// case: shared
// args: shared
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: 0 bytes after
// says: 32-byte
// without-ptx: missed: a generic pointer has the bounds of all shared memory

#include "../bug.cuh"

__device__ void fill(int *array, int count) {
#pragma unroll 1
    for (int i = 0; i < count; i++) array[i] = i; // <- bug
}

__global__ void fill_local(int *out, int count);
__global__ void fill_shared(int *out, int count);

void run(bool bug) {
    auto kernel = strcmp(first_argument, "local") == 0 ? fill_local : fill_shared;
    kernel<<<1, 1>>>(device_array<int>(1), bug ? 9 : 8);
}
