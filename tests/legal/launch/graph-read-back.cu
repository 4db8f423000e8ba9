// A program reads a captured node's kernel and parameters, changes them, and replays after frees.

#include "../../harness.cuh"

__global__ void add(int *values, int count, int amount) {
    if (threadIdx.x < count) values[threadIdx.x] += amount;
}

int main() {
    int *small = device_array<int>(10), *large = device_array<int>(64);
    cudaGraph_t graph = capture([&](cudaStream_t stream) {
        add<<<1, 64, 0, stream>>>(small, 10, 5);
    });
    cudaGraphNode_t node;
    cudaKernelNodeParams seen;
    size_t nodes;
    CHECK(cudaGraphGetNodes(graph, nullptr, &nodes));
    REQUIRE(nodes == 1);
    CHECK(cudaGraphGetNodes(graph, &node, &nodes));
    CHECK(cudaGraphKernelNodeGetParams(node, &seen));
    printf("%d %d %d\n", seen.func == (void *)add, *(int **)seen.kernelParams[0] == small,
           *(int *)seen.kernelParams[2]);
    cudaGraphExec_t step = instantiate(graph);
    replay(step);
    print_digest("small", small, 10);

    // The old buffer is freed, but the graph no longer uses it when it next runs.
    CHECK(cudaFree(small));
    int count = 64;
    void *arguments[] = {&large, &count, seen.kernelParams[2]};
    seen.kernelParams = arguments;
    CHECK(cudaGraphExecKernelNodeSetParams(step, node, &seen));
    for (int round = 0; round < 3; round++) {
        replay(step);
        CHECK(cudaFree(device_array<int>(64)));
    }
    print_digest("large", large, 64);

    // Nor does a node that is switched off.
    CHECK(cudaGraphNodeSetEnabled(step, node, 0));
    CHECK(cudaFree(large));
    replay(step);
}
