// In-kernel malloc and free: 100,000 threads each allocate and fill an array; a second kernel sums and frees it.
#include "bench.cuh"

__device__ int length_of(int thread) { return 4 + thread % 29; }

__global__ void produce(int** arrays, int count) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= count) return;
    int* array = arrays[thread] = static_cast<int*>(malloc(length_of(thread) * sizeof(int)));
    for (int i = 0; array && i < length_of(thread); i++) array[i] = thread + i;
}

// A failed allocation changes the sum, and so the hash.
__global__ void consume(int** arrays, int count, int* sums) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= count) return;
    int* array = arrays[thread];
    int sum = 0;
    for (int i = 0; array && i < length_of(thread); i++) sum += array[i];
    sums[thread] = sum;
    free(array);
}

int main(int argc, char** argv) {
    using namespace bench;
    Run run(argc, argv);
    const int threads = 100'000;
    CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 128 << 20));
    Array<int*> arrays(threads);
    Array<int> sums(threads);
    run.time(sums, [&] {
        produce<<<blocks(threads, 256), 256>>>(arrays, threads);
        consume<<<blocks(threads, 256), 256>>>(arrays, threads, sums);
    });
}
