// A free comes after a kernel only by the legacy stream's order, or an event moves on without `cudaEventRecord`.
//
// each: after-legacy in-legacy graph

#include "../../harness.cuh"
#include "../../hold_up.cuh"

constexpr size_t COUNT = 8 << 20;

__global__ void fill(int *buffer, int value) { buffer[thread_index()] = value; }

__global__ void count_others(const int *buffer, int value, int *count) {
    if (buffer[thread_index()] != value) atomicAdd(count, 1);
}

// The early rounds' blocks have guard pages, and the later ones tags. `meanwhile` comes after each free.
template <typename F> void rounds(cudaStream_t user, cudaStream_t freer, F meanwhile) {
    cudaStream_t taker;
    CHECK(cudaStreamCreateWithFlags(&taker, cudaStreamNonBlocking));
    int *count = device_array<int>(1), *buffer, others;
    CHECK(cudaMemset(count, 0, sizeof *count));
    for (int round = 0; round < 24; round++) {
        CHECK(cudaMallocAsync(&buffer, COUNT * sizeof(int), freer));
        finish();
        fill<<<COUNT / 256, 256, 0, user>>>(buffer, 1);
        hold_up<<<1, 1, 0, user>>>(50);
        count_others<<<COUNT / 256, 256, 0, user>>>(buffer, 1, count);
        CHECK(cudaFreeAsync(buffer, freer));
        meanwhile();
        CHECK(cudaMallocAsync(&buffer, COUNT * sizeof(int), taker));
        fill<<<COUNT / 256, 256, 0, taker>>>(buffer, 2);
        CHECK(cudaFreeAsync(buffer, taker));
        finish();
    }
    CHECK(cudaMemcpy(&others, count, sizeof others, cudaMemcpyDeviceToHost));
    REQUIRE(others == 0);
}

int main(int, char **argv) {
    auto is = [&](const char *name) { return strcmp(argv[1], name) == 0; };
    cudaStream_t blocking, aside;
    CHECK(cudaStreamCreate(&blocking));
    if (is("after-legacy")) rounds(0, blocking, [] {});
    if (is("in-legacy")) rounds(blocking, 0, [] {});
    if (is("graph")) {
        cudaEvent_t event;
        cudaGraph_t graph;
        cudaGraphNode_t node;
        cudaGraphExec_t executable;
        CHECK(cudaStreamCreateWithFlags(&aside, cudaStreamNonBlocking));
        CHECK(cudaEventCreate(&event));
        CHECK(cudaGraphCreate(&graph, 0));
        CHECK(cudaGraphAddEventRecordNode(&node, graph, nullptr, 0, event));
        CHECK(cudaGraphInstantiate(&executable, graph));
        rounds(blocking, blocking, [&] {
            CHECK(cudaEventRecord(event, blocking));
            CHECK(cudaGraphLaunch(executable, aside));
            CHECK(cudaEventSynchronize(event));
        });
    }
}
