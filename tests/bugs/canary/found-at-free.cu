// A kernel without PTX writes into the slack after a buffer, which is then freed.
//
// nvcc: -g -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// finding: canary-overwritten
// at: made
// says: after a 1000-byte allocation
// says: append(long*, int)
// never: went on
// checked: none

#include "../bug.cuh"

__global__ void append(long *log, int length) { log[length] = 1; }

void run(bool bug) {
    long *log;
    CHECK(cudaMalloc(&log, 1000)); // <- made
    append<<<1, 1>>>(log, bug ? 125 : 124);
    CHECK(cudaFree(log));
    CHECK(cudaDeviceSynchronize());
    fputs("went on\n", stderr);
}
