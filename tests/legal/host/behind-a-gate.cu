// Kernels have their first launch, and one that needs other checks, while earlier work waits for the
// host. CUDA has their module loaded, and so neither launch waits.
//
// each: kernel host-function host-node
//
// case: many-threads
// args: many-threads
// says: a launch runs unchecked
// checked: some

#include "../../gate.cuh"

// Only the data says that the threads beyond the buffer do nothing.
__global__ void fill(int *values, const int *count) {
    if (threadIdx.x < *count) values[threadIdx.x] = 1;
}

__global__ void add(int *values, const int *index) { values[*index] += 2; }

void launch_host_node(void *signal) {
    const cudaHostNodeParams params = {await_on_host, signal};
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddHostNode(&node, graph, nullptr, 0, &params));
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphLaunch(executable, 0));
}

int main(int, char **argv) {
    int one = 1, *count = device_copy(&one, 1), *values = device_array<int>(2);
    volatile Signal *signal = new_signal();
    fill<<<1, 1>>>(values, count);
    finish();
    if (strcmp(argv[1], "host-function") == 0) CHECK(cudaLaunchHostFunc(0, await_on_host, (void *)signal));
    else if (strcmp(argv[1], "host-node") == 0) launch_host_node((void *)signal);
    else hold<<<1, strcmp(argv[1], "kernel") == 0 ? 1 : 64>>>(signal);
    fill<<<1, 32>>>(values, count);
    add<<<1, 1>>>(values, count);
    open_gate(signal);
    print_digest("values", values, 2);
}
