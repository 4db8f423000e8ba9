// An unchecked kernel takes the place of a checked one in an executable graph, and writes into the slack.
//
// each: node child
// nvcc: -g
// flags: --kernel-exclude append
// finding: canary-overwritten
// at: made
// says: after a 1000-byte allocation
// says: append(long*, int)
// checked: some

#include "../bug.cuh"

__global__ void clear(long *log, int length) { log[length] = 0; }

__global__ void append(long *log, int length) { log[length] = 1; }

using Kernel = void(long *, int);

cudaGraph_t graph_of(Kernel *kernel, void **arguments, cudaGraphNode_t *node) {
    cudaGraph_t graph;
    cudaKernelNodeParams params = kernel_node(kernel, 1, arguments);
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddKernelNode(node, graph, nullptr, 0, &params));
    return graph;
}

// After an update from another graph, gpusafe does not know which node is which.
cudaGraphExec_t swap_node(void **arguments) {
    cudaGraphNode_t node, other;
    cudaGraphExecUpdateResultInfo result;
    cudaGraphExec_t executable = instantiate(graph_of(clear, arguments, &node));
    CHECK(cudaGraphExecUpdate(executable, graph_of(clear, arguments, &other), &result));
    cudaKernelNodeParams params = kernel_node(append, 1, arguments);
    CHECK(cudaGraphExecKernelNodeSetParams(executable, node, &params));
    return executable;
}

cudaGraphExec_t swap_child(void **arguments) {
    cudaGraph_t parent;
    cudaGraphNode_t node, inner;
    CHECK(cudaGraphCreate(&parent, 0));
    CHECK(cudaGraphAddChildGraphNode(&node, parent, nullptr, 0, graph_of(clear, arguments, &inner)));
    cudaGraphExec_t executable = instantiate(parent);
    CHECK(cudaGraphExecChildGraphNodeSetParams(executable, node, graph_of(append, arguments, &inner)));
    return executable;
}

const struct {
    const char *name;
    cudaGraphExec_t (*swap)(void **);
} WAYS[] = {{"node", swap_node}, {"child", swap_child}};

void run(bool bug) {
    long *log = device_array<long>(125); // <- made
    int length = bug ? 125 : 124;
    void *arguments[] = {&log, &length};
    clear<<<1, 1>>>(log, 0);
    replay(chosen(WAYS).swap(arguments));
    CHECK(cudaFree(log));
}
