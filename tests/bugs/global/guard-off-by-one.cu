// The kernel's guard lets one thread too many through.
//
// nvcc: -g
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug made launched
// says: fill(float*, int)
// says: thread (232,0,0) of block (3,0,0)
// says: 0 bytes after a 4000-byte allocation
// checked: all

#include "../bug.cuh"

__global__ void fill(float *out, int last) {
    int i = thread_index();
    if (i <= last) out[i] = 1; // <- bug
}

void run(bool bug) {
    float *out;
    CHECK(cudaMalloc(&out, 1000 * sizeof(float))); // <- made
    fill<<<4, 256>>>(out, bug ? 1000 : 999); // <- launched
    CHECK(cudaDeviceSynchronize());
}
