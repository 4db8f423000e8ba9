// A large buffer is replaced by another, and the same launch is repeated with the old address.
//
// finding: use-after-free write of 4 bytes in global memory
// at: bug
// says: 8388608-byte allocation

#include "../bug.cuh"

__global__ void reset(float *buffer) {
    buffer[thread_index()] = 0; // <- bug
}

void run(bool bug) {
    float *old = device_array<float>(2 << 20);
    reset<<<8, 32>>>(old);
    CHECK(cudaFree(old));
    float *replacement = device_array<float>(2 << 20);
    reset<<<8, 32>>>(bug ? old : replacement);
}
