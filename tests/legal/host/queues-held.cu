// Work that waits for the host holds all the hardware's queues. Meanwhile a module has its first launch, which
// needs more stack and a heap, or the kernels' tables grow. Neither may wait.
//
// each: launch blocks
// never: WARNING

#include "../../queues.cuh"

__device__ __noinline__ int sum(int *const *values, int count) {
    return count == 0 ? 0 : (*values[count - 1] ^ sum(values, count - 1)) + 1;
}

__global__ void sum_up(int *const *values, int count, int *total) {
    int *own = (int *)malloc(sizeof(int));
    *own = sum(values, count);
    *total = *(volatile int *)own;
    free(own);
}

int main(int, char **argv) {
    const bool has_blocks = strcmp(argv[1], "blocks") == 0;
    int **values, *total = device_array<int>(1);
    CHECK(cudaMallocHost(&values, 3 * sizeof *values));
    for (int i = 0; i < 3; i++) values[i] = device_array<int>(1);
    cudaFuncAttributes attributes;
    CHECK(cudaFuncGetAttributes(&attributes, sum_up));
    if (has_blocks) sum_up<<<1, 1>>>(values, 3, total);
    volatile Signal *signal = hold_all_queues();
    for (int i = 0; i < 100'000 && has_blocks; i++) CHECK(cudaMalloc(&values[i % 3], 256));
    for (int i = 0; i < 3; i++) CHECK(cudaMemsetAsync(values[i], 0, sizeof(int)));
    sum_up<<<1, 1>>>(values, 3, total);
    open_gate(signal);
    finish();
    REQUIRE(read_back(total) == 3);
}
