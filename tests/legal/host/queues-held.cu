// A buffer that an unchecked kernel has used is freed while copies that wait for the host hold all
// the hardware's queues. A read of its canary then would never end.
//
// flags: --kernel-exclude append
// checked: some

#include <unistd.h>

#include "../../gate.cuh"

__global__ void append(long *log, int length) { log[length] = 1; }

int main() {
    const size_t bytes = 1 << 20;
    cudaStream_t own = new_stream(), others[8];
    for (cudaStream_t &stream : others) stream = new_stream();
    char *results = device_array<char>(bytes), *host;
    CHECK(cudaMallocHost(&host, bytes));
    volatile Signal *signal = new_signal();
    // The first round loads the kernels.
    for (Signal first : {GO, WAIT}) {
        long *log;
        CHECK(cudaMallocAsync(&log, 101 * sizeof(long), own));
        append<<<1, 1, 0, own>>>(log, 100);
        finish();
        *signal = first;
        for (cudaStream_t stream : others) {
            hold<<<1, 1, 0, stream>>>(signal);
            CHECK(cudaMemcpyAsync(host, results, bytes, cudaMemcpyDeviceToHost, stream));
        }
        // Long enough for the canaries to be scanned.
        usleep(300'000);
        CHECK(cudaFreeAsync(log, own));
        if (first == WAIT) open_gate(signal);
        finish();
    }
}
