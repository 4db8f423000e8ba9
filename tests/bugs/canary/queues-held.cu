// An unchecked kernel writes into a buffer's slack. That is freed while copies that wait for the host hold
// all the hardware's queues, so a read of its canary then would never end.
//
// nvcc: -g
// flags: --kernel-exclude append
// finding: canary-overwritten
// at: made
// checked: some

#include <unistd.h>

#include "../../gate.cuh"
#include "../bug.cuh"

__global__ void append(long *log, int length) { log[length] = 1; }

void run(bool bug) {
    const size_t bytes = 1 << 20;
    cudaStream_t own = new_stream(), others[8];
    for (cudaStream_t &stream : others) stream = new_stream();
    char *results = device_array<char>(bytes), *host;
    CHECK(cudaMallocHost(&host, bytes));
    volatile Signal *signal = new_signal();
    long *log;
    CHECK(cudaMallocAsync(&log, 101 * sizeof(long), own)); // <- made
    append<<<1, 1, 0, own>>>(log, bug ? 101 : 100);
    finish();

    for (cudaStream_t stream : others) {
        hold<<<1, 1, 0, stream>>>(signal);
        CHECK(cudaMemcpyAsync(host, results, bytes, cudaMemcpyDeviceToHost, stream));
    }
    // Long enough for the canaries to be scanned.
    usleep(300'000);
    CHECK(cudaFreeAsync(log, own));
    open_gate(signal);
}
