// An unchecked kernel writes into a buffer's slack. That is freed while work that waits for the host holds all
// the hardware's queues, so no copy could read its canary.
//
// nvcc: -g
// each: small block
// flags: --kernel-exclude append
// finding: canary-overwritten
// at: made
// says: append(long**, int)
// never: WARNING
// checked: any

#include "../../queues.cuh"
#include "../bug.cuh"

__global__ void append(long **log, int length) { (*log)[length] = 1; }

void run(bool bug) {
    const int length = strcmp(first_argument, "small") == 0 ? 101 : 375'001;
    cudaStream_t own = new_stream();
    long *log;
    CHECK(cudaMallocAsync(&log, length * sizeof(long), own)); // <- made
    long **slot = device_copy(&log, 1);
    finish();
    append<<<1, 1, 0, own>>>(slot, bug ? length : length - 1);
    volatile Signal *signal = hold_all_queues();
    // Long enough for the canaries to be scanned.
    if (!bug) usleep(300'000);
    CHECK(cudaFreeAsync(log, own));
    open_gate(signal);
}
