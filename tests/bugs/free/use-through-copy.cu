// A copy of a pointer, kept in device memory, outlives its buffer.
//
// finding: use-after-free write of 4 bytes in global memory
// at: bug
// says: 1200-byte allocation

#include "../bug.cuh"

__global__ void keep(int **slot, int *pointer) { *slot = pointer + 10; }

__global__ void use(int **slot) {
    **slot = 1; // <- bug
}

void run(bool bug) {
    int **slot = device_array<int *>(1), *buffer = device_array<int>(300);
    keep<<<1, 1>>>(slot, buffer);
    use<<<1, 1>>>(slot);
    if (bug) CHECK(cudaFree(buffer));
    use<<<1, 1>>>(slot);
}
