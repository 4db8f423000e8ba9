// A hand-built graph that has run well is replayed after its buffer was freed.
//
// finding: use-after-free atomic of 4 bytes in global memory
// at: bug

#include "../bug.cuh"

__global__ void tick(int *counter) {
    atomicAdd(counter, 1); // <- bug
}

void run(bool bug) {
    int *counter = device_array<int>(1), *unrelated = device_array<int>(1);
    void *arguments[] = {&counter};
    cudaKernelNodeParams parameters = kernel_node(tick, 1, arguments);
    cudaGraph_t graph;
    cudaGraphNode_t node;
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters));
    cudaGraphExec_t step = instantiate(graph);
    CHECK(cudaGraphDestroy(graph));
    replay(step);
    CHECK(cudaFree(bug ? counter : unrelated));
    replay(step);
}
