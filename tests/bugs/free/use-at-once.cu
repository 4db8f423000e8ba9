// A kernel reads a buffer that has just been freed.
//
// nvcc: -g
// finding: use-after-free read of 4 bytes in global memory
// at: bug made freed
// says: 4000-byte allocation

#include "../bug.cuh"

__global__ void fetch(const int *in, int *out) {
    *out = in[5]; // <- bug
}

void run(bool bug) {
    int *in, *out = device_array<int>(1);
    CHECK(cudaMalloc(&in, 4000)); // <- made
    if (bug) CHECK(cudaFree(in)); // <- freed
    fetch<<<1, 1>>>(in, out);
}
