// Pointers with tags in their low and high bits, split in halves, and rounded to an alignment.

#include "../../harness.cuh"

constexpr uint64_t ADDRESS_BITS = 0x0000fffffffffffc;

__global__ void unpack(const uint64_t *words, uint64_t word, int *out) {
    uint64_t own = words[threadIdx.x];
    int *shifted = (int *)(word << 16 >> 18 << 2);
    out[threadIdx.x] = *(int *)(own & ADDRESS_BITS) + (own >> 48) + (own & 3) + *shifted;
}

__global__ void join(unsigned low, unsigned high, int *out) {
    out[threadIdx.x] += ((int *)(uint64_t(high) << 32 | low))[threadIdx.x];
}

__global__ void round_up(char *unaligned, int *out) {
    int *aligned = (int *)((uintptr_t(unaligned) + 63) & ~uintptr_t(63));
    out[threadIdx.x] += aligned[threadIdx.x];
}

// Each lane writes through the pointer of the next.
__global__ void pass_on(int *even, int *odd) {
    int *own = threadIdx.x % 2 ? odd : even;
    ((int *)__shfl_sync(~0u, uint64_t(own), (threadIdx.x + 1) % 32))[threadIdx.x] += threadIdx.x;
}

int main() {
    int *values = device_noise<int>(48), *out = device_array<int>(32);
    uint64_t words[32];
    for (uint64_t i = 0; i < 32; i++) words[i] = uint64_t(values + i) | i << 48 | i % 4;
    unpack<<<1, 32>>>(device_copy(words, 32), words[7], out);
    join<<<1, 32>>>(uint64_t(values), uint64_t(values) >> 32, out);
    round_up<<<1, 32>>>((char *)values + 1, out);
    pass_on<<<1, 32>>>(values, out);
    print_digest("out", out, 32);
}
