// Warp collectives, barriers and a spin lock, between accesses that take the slow check.

#include "../../harness.cuh"

__global__ void combine(const int *one_based, const int *order, int *lock, volatile int *total,
                        int *out) {
    int value = one_based[order[thread_index()] + 1];
    unsigned odd = __ballot_sync(~0u, value & 1);
    if (value & 1) value += __reduce_add_sync(odd, one_based[value + 1]);
    for (int step = 16; step; step /= 2) {
        value += __shfl_xor_sync(~0u, value, step) % 7 + one_based[step];
    }
    out[thread_index()] = value + __syncthreads_count(one_based[threadIdx.x + 1] > 50);
    if (threadIdx.x % 32 < 2) {
        while (atomicCAS(lock, 0, 1) != 0) {}
        __threadfence();
        *total = *total + value;
        __threadfence();
        atomicExch(lock, 0);
    }
}

int main() {
    int *values = device_noise<int>(256), *order = device_noise<int>(256, 256);
    int *total = device_array<int>(1), *out = device_array<int>(256);
    combine<<<2, 128>>>(values - 1, order, device_array<int>(1), total, out);
    print_digest("out", out, 256);
    printf("%d\n", read_back(total));
}
