// A kernel without PTX writes into the slack of a stream-ordered block, which the host has long freed and reused.
//
// nvcc: -g -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// finding: canary-overwritten
// at: made
// says: after a 3000008-byte allocation
// says: append(long*, int)
// checked: none
//
// case: after-many-launches
// args: late
// flags: --kernel-exclude append
// finding: canary-overwritten
// at: made
// says: after a 3000008-byte allocation
// says: append(long*, int)
// checked: some
//
// case: where-all-have-guard-pages
// args: late
// flags: --machine-code off
// missed: where every object has a canary, only the first launches are watched
// says: an unchecked kernel may write just beside an object unseen
// checked: none

#include "../../gate.cuh"
#include "../bug.cuh"

__global__ void append(long *log, int length) { log[length] = 1; }

void run(bool bug) {
    cudaStream_t stream = new_stream();
    volatile Signal *signal = new_signal();
    long *first = device_array<long>(1);
    append<<<1, 1, 0, stream>>>(first, 0);
    for (int i = 0; i < 300 && strcmp(first_argument, "late") == 0; i++) append<<<1, 1, 0, stream>>>(first, 0);
    hold<<<1, 1, 0, stream>>>(signal);
    for (int round = 0; round < 4; round++) {
        long *log;
        int length = 375'000 + round;
        CHECK(cudaMallocAsync(&log, length * sizeof(long), stream)); // <- made
        append<<<1, 1, 0, stream>>>(log, bug && round == 1 ? length : length - 1);
        CHECK(cudaFreeAsync(log, stream));
    }
    open_gate(signal);
}
