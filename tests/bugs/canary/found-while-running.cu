// A kernel without PTX writes into the slack after a buffer, and goes on for seconds.
//
// nvcc: -g -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// finding: canary-overwritten
// at: made
// says: serve(long*, int, int)
// never: the kernel ended
// checked: none

#include "../bug.cuh"

__global__ void serve(long *replies, int slot, int milliseconds) {
    replies[slot] = 1;
    __threadfence_system();
    for (int i = 0; i < milliseconds; i++) __nanosleep(1'000'000);
    printf("the kernel ended\n");
}

void run(bool bug) {
    setbuf(stdout, nullptr);
    long *replies;
    CHECK(cudaMalloc(&replies, 1000)); // <- made
    serve<<<1, 1>>>(replies, bug ? 125 : 124, bug ? 3000 : 50);
}
