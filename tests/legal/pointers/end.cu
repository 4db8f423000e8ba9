// End pointers, read backwards, for each kind of memory in which objects may touch.

#include "../../harness.cuh"

__device__ int FIRST[128], SECOND[128];

__global__ void count_back(int *end, int count) {
    while (count) *--end = count--;
}

__global__ void sum_back(int *const *end, int count, int *sum) {
    atomicAdd(sum, (*end)[-1 - int(threadIdx.x) % count]);
}

int main() {
    int *buffers[10], *sum = device_array<int>(1);
    for (int i = 0; i < 2; i++) {
        buffers[i] = device_array<int>(128);
        CHECK(cudaMallocManaged(&buffers[2 + i], 512));
        CHECK(cudaMallocHost(&buffers[4 + i], 512));
        CHECK(cudaMallocAsync(&buffers[6 + i], 512, 0));
    }
    CHECK(cudaGetSymbolAddress((void **)&buffers[8], FIRST));
    CHECK(cudaGetSymbolAddress((void **)&buffers[9], SECOND));
    for (int *buffer : buffers) {
        int *end = buffer + 128;
        count_back<<<1, 1>>>(end, 128);
        sum_back<<<1, 128>>>(device_copy(&end, 1), 128, sum);
        printf("%d\n", read_back(sum));
    }
}
