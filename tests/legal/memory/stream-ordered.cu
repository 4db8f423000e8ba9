// Buffers are freed in stream order while their kernels still wait, and across streams by events.
//
// case: guard
// flags: --mode guard
// checked: none

#include "../../harness.cuh"

__global__ void produce(int *buffer, int count, int **slot) {
    __nanosleep(200'000);
    for (int i = threadIdx.x; i < count; i += blockDim.x) buffer[i] = i + count;
    *slot = buffer;
}

__global__ void consume(int *const *slot, const int *one_based, int count, unsigned *hash) {
    *hash = *hash * 31 + (*slot)[count - 1] + one_based[1];
}

int main() {
    cudaStream_t streams[] = {new_stream(), new_stream()};
    cudaEvent_t ready;
    cudaMemPool_t pool;
    CHECK(cudaEventCreate(&ready));
    CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
    int **slot = device_array<int *>(1);
    unsigned *hash = device_array<unsigned>(1);
    for (int round = 0; round < 60; round++) {
        cudaStream_t producer = streams[round % 2], consumer = streams[1 - round % 2];
        int count = 1 + round * 7919 % (round % 10 ? 2000 : 2'000'000), *buffer;
        CHECK(cudaMallocFromPoolAsync(&buffer, count * sizeof(int), pool, producer));
        produce<<<1, 256, 0, producer>>>(buffer, count, slot);
        CHECK(cudaEventRecord(ready, producer));
        CHECK(cudaStreamWaitEvent(consumer, ready));
        consume<<<1, 1, 0, consumer>>>(slot, buffer - 1, count, hash);
        CHECK(cudaFreeAsync(buffer, consumer));
    }
    printf("%u\n", read_back(hash));

    // Each kind of free takes the other's buffers.
    int *pooled, *plain = device_array<int>(100);
    CHECK(cudaMallocAsync(&pooled, 400, 0));
    finish();
    CHECK(cudaFree(pooled));
    produce<<<1, 32, 0, streams[0]>>>(plain, 100, slot);
    CHECK(cudaFreeAsync(plain, streams[0]));
    finish();
    CHECK(cudaMemPoolTrimTo(pool, 0));
}
