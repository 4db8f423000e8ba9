// A kernel overruns its buffer in a graph's node whose parameters gpusafe cannot set at each launch.
//
// each: conditional device-graph device-updatable
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 124-byte allocation
// checked: any
// needs: source lines

#include "../bug.cuh"

__global__ void number(int *out) {
    out[threadIdx.x] = threadIdx.x; // <- bug
}

cudaGraph_t always_taken(cudaGraph_t graph) {
    cudaGraphNode_t node;
    cudaGraphNodeParams params = {cudaGraphNodeTypeConditional};
    CHECK(cudaGraphConditionalHandleCreate(&params.conditional.handle, graph, 1, cudaGraphCondAssignDefault));
    params.conditional.type = cudaGraphCondTypeIf;
    params.conditional.size = 1;
    CHECK(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &params));
    return params.conditional.phGraph_out[0];
}

void run(bool bug) {
    auto is = [](const char *kind) { return strcmp(first_argument, kind) == 0; };
    int *out = device_array<int>(bug ? 31 : 32);
    void *arguments[] = {&out};
    cudaKernelNodeParams params = kernel_node(number, 32, arguments);
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddKernelNode(&node, is("conditional") ? always_taken(graph) : graph, nullptr, 0, &params));
    if (is("device-updatable")) {
        cudaKernelNodeAttrValue value = {};
        value.deviceUpdatableKernelNode.deviceUpdatable = 1;
        CHECK(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeDeviceUpdatableKernelNode, &value));
    }
    CHECK(cudaGraphInstantiate(&executable, graph, is("device-graph") ? cudaGraphInstantiateFlagDeviceLaunch : 0));
    CHECK(cudaGraphKernelNodeGetParams(node, &params));
    REQUIRE(params.func == (void *)number);
    replay(executable);
    REQUIRE(read_back(out + 30) == 30);
}
