// After `cudaDeviceReset`, with buffers still live, variables start afresh and kernels run again.

#include "../../harness.cuh"

__device__ int ROUNDS = 5;

__global__ void accumulate(int **table) {
    int *scratch = new int(++ROUNDS);
    table[0][9] += *scratch;
    delete scratch;
}

int main() {
    for (int round = 0; round < 3; round++) {
        int *values = device_array<int>(10), **table = device_copy(&values, 1), *pinned, *pooled;
        CHECK(cudaMallocHost(&pinned, 100 + round));
        CHECK(cudaMallocAsync(&pooled, 100, 0));
        CHECK(cudaFreeAsync(pooled, 0));
        accumulate<<<1, 1>>>(table);
        accumulate<<<1, 1>>>(table);
        printf("%d\n", read_back(values + 9));
        CHECK(cudaDeviceReset());
    }
}
