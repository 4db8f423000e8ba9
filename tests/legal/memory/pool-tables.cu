// Kernels load pointers to pooled objects, which the host releases and replaces before they run.
//
// each: header nvtx

#include "../../pools.cuh"
#include "../../stall.cuh"

struct Span {
    int *first;
    int count;
};

__device__ Span SPANS[64];

__global__ void put(int index, Span span) { SPANS[index] = span; }

// Uses a span by its start, by its end and as a 1-based array.
__global__ void touch(int index, int *volatile *pointers) {
    Span span = SPANS[index];
    pointers += 2 * index;
    if (threadIdx.x == 0) pointers[0] = span.first + span.count, pointers[1] = span.first - 1;
    __syncthreads();
    int *end = pointers[0], *biased = pointers[1];
    for (int i = threadIdx.x; i < span.count; i += blockDim.x) {
        atomicAdd(span.first + i, 1);
        atomicAdd(end - 1 - i, 2);
        atomicAdd(biased + i + 1, 4);
    }
}

// Waits until the host hands it a span.
__global__ void serve(volatile Span *inbox) {
    for (int i = 0; inbox->count == 0 && i < 10'000; i++) __nanosleep(1'000'000);
    __threadfence_system();
    inbox->first[inbox->count - 1] += 8;
}

int *pool, **pointers;
Annotations chosen_pool;

// Carves objects of `count` elements, one every `stride`, queues work on each, and releases them.
void use(int count, int stride, cudaStream_t stream, int index) {
    for (int i = 0; i < 3; i++) chosen_pool.add(pool + 32 + i * stride, count * sizeof(int));
    for (int i = 0; i < 3; i++) {
        put<<<1, 1, 0, stream>>>(index, {pool + 32 + i * stride, count});
        touch<<<1, 64, 0, stream>>>(index, pointers);
    }
    for (int i = 0; i < 3; i++) chosen_pool.release(pool + 32 + i * stride);
}

void layouts(cudaStream_t *streams, int stream_count) {
    const int LAYOUTS[][2] = {{2000, 2048}, {32, 32}, {3, 3}, {100, 256}, {33, 36}, {1024, 1024}, {31, 32}};
    int index = 0;
    for (auto [count, stride] : LAYOUTS) {
        stall<<<1, 1, 0, streams[0]>>>(2);
        use(count, stride, streams[index % stream_count], index);
        index++;
    }
}

int main(int, char **argv) {
    chosen_pool = ANNOTATIONS[strcmp(argv[1], "nvtx") == 0];
    pool = device_array<int>(1 << 14), pointers = device_array<int *>(128);
    cudaStream_t streams[] = {new_stream(), new_stream(), cudaStreamPerThread};
    for (int stream_count : {1, 3, 1}) {
        layouts(streams, stream_count);
        print_digest("streams", pool, 1 << 14);
    }

    Span *inbox;
    CHECK(cudaMallocHost(&inbox, sizeof *inbox));
    *inbox = {};
    chosen_pool.add(pool + 32, 40);
    serve<<<1, 1, 0, streams[0]>>>(inbox);
    chosen_pool.add(pool + 32, 4000);
    inbox->first = pool + 32;
    __atomic_store_n(&inbox->count, 1000, __ATOMIC_RELEASE);
    chosen_pool.release(pool + 32);
    print_digest("served", pool, 1 << 14);

    cudaGraphExec_t graph = instantiate(capture([](cudaStream_t stream) { layouts(&stream, 1); }));
    for (int round = 0; round < 2; round++) {
        use(10, 64, 0, 0);
        replay(graph);
    }
    print_digest("graph", pool, 1 << 14);

    CHECK(cudaDeviceReset());
    pool = device_array<int>(1 << 14), pointers = device_array<int *>(128);
    use(100, 256, 0, 0);
    print_digest("reset", pool, 1 << 14);
}
