// Stream-ordered memory is freed and taken again while the GPU is far behind.
//
// each: exportable limited scratch hand-over gated
//
// case: guard
// each: scratch gated
// alone: its many mappings would wait for the driver's lock
// flags: --mode guard
// checked: none

#include "../../harness.cuh"
#include "../../hold_up.cuh"

constexpr size_t MIB = 1 << 20;

__global__ void await_gate(volatile int *gate) {
    for (int i = 0; !gate[0] && i < 20'000; i++) __nanosleep(1'000'000);
    gate[1] = gate[0];
}

__global__ void publish(int **slot, int *buffer) { *slot = buffer; }

__global__ void fill(int *const *slot, int count) {
    if (thread_index() < count) (*slot)[thread_index()] = count;
}

// A queued kernel's block goes to a smaller one. Then the pool is filled to its limit.
void reuse(cudaMemPool_t pool) {
    cudaStream_t stream = new_stream();
    int **slot = device_array<int *>(1), *blocks[65];
    for (int round = 0; round < 200; round++) {
        if (round % 100 < 2) hold_up<<<1, 1, 0, stream>>>(50);
        for (int count : {100'000, 1000}) {
            CHECK(cudaMallocFromPoolAsync(blocks, count * sizeof(int), pool, stream));
            publish<<<1, 1, 0, stream>>>(slot, blocks[0]);
            fill<<<count / 256 + 1, 256, 0, stream>>>(slot, count);
            CHECK(cudaFreeAsync(blocks[0], stream));
        }
    }
    finish();
    int served = 0;
    while (served < 65 && cudaMallocFromPoolAsync(blocks + served, MIB, pool, stream) == cudaSuccess) served++;
    printf("%d %s\n", served, cudaGetErrorName(cudaGetLastError()));
}

// A GiB for each of 300 steps is more than any GPU has.
void scratch(cudaStream_t taker, cudaStream_t giver) {
    cudaEvent_t event;
    CHECK(cudaEventCreate(&event));
    int **slot = device_array<int *>(1), *buffer;
    auto order = [&](cudaStream_t first, cudaStream_t second) {
        CHECK(cudaEventRecord(event, first));
        CHECK(cudaStreamWaitEvent(second, event));
    };
    for (int step = 0; step < 300; step++) {
        CHECK(cudaMallocAsync(&buffer, 1024 * MIB, taker));
        publish<<<1, 1, 0, taker>>>(slot, buffer);
        order(taker, giver);
        fill<<<4, 256, 0, giver>>>(slot, 1000);
        hold_up<<<1, 1, 0, giver>>>(2);
        CHECK(cudaFreeAsync(buffer, giver));
        order(giver, taker);
    }
}

// The kernel ends only when the host has made all its calls.
void gated() {
    int *gate;
    CHECK(cudaMallocHost(&gate, 2 * sizeof(int)));
    gate[0] = gate[1] = 0;
    await_gate<<<1, 1>>>(gate);
    for (int i = 0; i < 5000; i++) {
        void *buffer;
        CHECK(cudaMallocAsync(&buffer, 1024, 0));
        CHECK(cudaFreeAsync(buffer, 0));
    }
    *(volatile int *)gate = 1;
    finish();
    REQUIRE(gate[1] == 1);
}

int main(int, char **argv) {
    auto is = [&](const char *name) { return strcmp(argv[1], name) == 0; };
    cudaStream_t stream = new_stream();
    if (is("exportable") || is("limited")) reuse(new_pool(64 * MIB, is("exportable")));
    if (is("scratch") || is("hand-over")) scratch(stream, is("scratch") ? stream : new_stream());
    if (is("gated")) gated();
    finish();
}
