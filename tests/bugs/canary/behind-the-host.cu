// A kernel without PTX writes into the slack of a stream-ordered block, which the host has long freed and reused.
//
// nvcc: -g -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// finding: canary-overwritten
// at: made
// says: after a 3000008-byte allocation
// says: append(long*, int)
// checked: none

#include "../bug.cuh"

__global__ void append(long *log, int length) { log[length] = 1; }

// Runs until the host has queued all the rest.
__global__ void hold(volatile int *go) {
    while (!*go) {}
}

void run(bool bug) {
    cudaStream_t stream = new_stream();
    int *go;
    CHECK(cudaMallocHost(&go, sizeof *go));
    *go = 0;
    append<<<1, 1, 0, stream>>>(device_array<long>(1), 0);
    hold<<<1, 1, 0, stream>>>(go);
    for (int round = 0; round < 4; round++) {
        long *log;
        int length = 375'000 + round;
        CHECK(cudaMallocAsync(&log, length * sizeof(long), stream)); // <- made
        append<<<1, 1, 0, stream>>>(log, bug && round == 1 ? length : length - 1);
        CHECK(cudaFreeAsync(log, stream));
    }
    *(volatile int *)go = 1;
}
