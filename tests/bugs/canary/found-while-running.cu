// A kernel without PTX writes into the slack after a buffer, and goes on for seconds.
//
// nvcc: -g -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// finding: canary-overwritten
// at: made
// says: serve(long*, int, int, int volatile*)
// prints: told while the kernel ran
// checked: none

#include <unistd.h>

#include "../bug.cuh"

__global__ void serve(long *replies, int slot, int milliseconds, volatile int *ended) {
    replies[slot] = 1;
    __threadfence_system();
    for (int i = 0; i < milliseconds; i++) __nanosleep(1'000'000);
    *ended = 1;
}

void run(bool bug) {
    int *ended;
    CHECK(cudaMallocHost(&ended, sizeof(int)));
    *ended = 0;
    long *replies;
    CHECK(cudaMalloc(&replies, 1000)); // <- made
    serve<<<1, 1>>>(replies, bug ? 125 : 124, bug ? 3000 : 50, ended);
    cudaError_t status;
    while ((status = cudaStreamQuery(0)) == cudaErrorNotReady) usleep(1000);
    if (status != cudaSuccess && !*ended) puts("told while the kernel ran");
}
