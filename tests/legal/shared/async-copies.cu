// `cp.async`, bulk copies and matrix moves that end at the last byte, or fill the rest with zeros.
//
// without-ptx: checked: some

#include "../../hopper.cuh"

// The last chunks lie partly or wholly past the source, and say so by their source size.
__global__ void fill_with_zeros(const char *in, int size, int4 *out) {
    __shared__ int4 stage[32];
    int offset = threadIdx.x * 16, present = max(0, min(16, size - offset));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     shared_address(stage + threadIdx.x)),
                 "l"(__cvta_generic_to_global(in + offset)), "r"(present)
                 : "memory");
    wait_for_copies();
    out[threadIdx.x] = stage[threadIdx.x];
}

__global__ void shuffle_tile(int4 *values) {
    __shared__ int4 first[32], second[32];
    int lane = threadIdx.x;
    if (lane == 0) bulk_load(first, values, sizeof first);
    copy_async_16(second + lane, values + 31 - lane);
    wait_for_copies();
    __syncthreads();
    // The addresses that lanes 8 and up give are not used, and may lie outside the tile.
    store_matrix(second + 31 - lane, load_matrix(first + 24 + lane) + lane);
    fence_bulk();
    __syncthreads();
    if (lane == 0) bulk_store(values, second, sizeof second);
}

int main() {
    int4 *values = device_array<int4>(32);
    fill_with_zeros<<<1, 32>>>(device_noise<char>(457), 457, values);
    print_digest("filled", values, 32);
    shuffle_tile<<<1, 32>>>(values);
    print_digest("shuffled", values, 32);
}
