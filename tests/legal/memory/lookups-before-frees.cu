// Queued kernels load pointers to stream-ordered buffers that the host has long since freed, and later
// such kernels are queued behind the frees.
//
// each: one two

#include "../../harness.cuh"
#include "../../hold_up.cuh"

__global__ void remember(int **slot, int *buffer, int count) {
    *slot = buffer;
    for (int i = 0; i < count; i++) buffer[i] = i;
}

__global__ void sum(int **slot, int count, int *total) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(total, (*slot)[i]);
}

int main(int, char **arguments) {
    int streams = strcmp(arguments[1], "two") == 0 ? 2 : 1;
    int **slots = device_array<int *>(2), *total = device_array<int>(1);
    cudaStream_t stream[2] = {new_stream(), new_stream()};
    cudaEvent_t event;
    CHECK(cudaEventCreate(&event));
    for (int round = 0; round < 700; round++) {
        int own = round % streams, count = 1 + round * 37 % 900, *buffer;
        if (round % 300 == 1) hold_up<<<1, 1, 0, stream[own]>>>(100);
        if (round % 3 == 0) {
            CHECK(cudaEventRecord(event, stream[1 - own]));
            CHECK(cudaStreamWaitEvent(stream[own], event));
        }
        CHECK(cudaMallocAsync(&buffer, count * sizeof(int), stream[own]));
        remember<<<1, 1, 0, stream[own]>>>(slots + own, buffer, count);
        sum<<<1, 64, 0, stream[own]>>>(slots + own, count, total);
        CHECK(cudaFreeAsync(buffer, stream[own]));
    }
    printf("%d\n", read_back(total));
}
