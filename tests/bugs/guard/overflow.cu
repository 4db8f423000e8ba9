// A store lands in the page after a buffer.
//
// nvcc: -g
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
//
// case: guard
// flags: --mode guard
// finding: out-of-bounds write
// at: made
// says: after an 8192-byte allocation
// checked: none
//
// case: no-ptx
// nvcc: -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// finding: out-of-bounds write
// at: made
// says: after an 8192-byte allocation
// says: PTX
// checked: none
//
// case: ptx-in-debug-data
// nvcc: -gencode arch=compute_90,code=sm_90 -lineinfo
// finding: out-of-bounds write of 4 bytes in global memory
// says: 40 bytes after an 8192-byte allocation
// checked: all

#include "../bug.cuh"

__global__ void store_at(int *buffer, int index) {
    buffer[index] = 1; // <- bug
}

void run(bool bug) {
    int *buffer;
    CHECK(cudaMalloc(&buffer, 8192)); // <- made
    store_at<<<1, 1>>>(buffer, bug ? 2058 : 2047);
}
