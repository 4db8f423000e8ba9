// A buffer is freed in one stream while a kernel that reads it still waits in another.
//
// nvcc: -g
// finding: use-after-free
// at: freed
// says: 4000-byte allocation

#include "../../hold_up.cuh"
#include "../bug.cuh"

__global__ void consume(const int *in, int *out) { *out = *in; }

void run(bool bug) {
    cudaStream_t owner = new_stream(), reader = new_stream();
    int *buffer, *out = device_array<int>(1);
    CHECK(cudaMallocAsync(&buffer, 4000, owner));
    finish();
    // The first round loads both kernels, which may wait for the device.
    for (int milliseconds : {0, bug ? 500 : 1}) {
        hold_up<<<1, 1, 0, reader>>>(milliseconds);
        consume<<<1, 1, 0, reader>>>(buffer, out);
    }
    if (!bug) CHECK(cudaStreamSynchronize(reader));
    CHECK(cudaFreeAsync(buffer, owner)); // <- freed
    CHECK(cudaStreamSynchronize(owner));
}
