// `cudaFree` right after a launch waits for the kernel, and a static destructor may free too.

#include "../../harness.cuh"

__global__ void slow_copy(const int *in, int *out) {
    for (int i = 0; i < 20; i++) __nanosleep(500'000);
    out[threadIdx.x] = ((const volatile int *)in)[threadIdx.x];
}

struct FreedAtExit {
    int *buffer = nullptr;
    ~FreedAtExit() { cudaFree(buffer); }
} result;

int main() {
    int *in = device_noise<int>(64);
    result.buffer = device_array<int>(64);
    slow_copy<<<1, 64, 0, new_stream()>>>(in, result.buffer);
    CHECK(cudaFree(in));
    print_digest("copy", result.buffer, 64);
}
