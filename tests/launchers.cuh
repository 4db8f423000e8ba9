// Every way to start a kernel from the host, beyond `<<<...>>>`.

#pragma once

#include "harness.cuh"

// One block of 32 threads is to run `kernel(buffer)`. A graph that is updated starts with `decoy`.
struct Job {
    void (*kernel)(int *);
    int *buffer;
    int *decoy;
};

inline cudaGraph_t captured(const Job &job, int *buffer) {
    return capture([&](cudaStream_t stream) { job.kernel<<<1, 32, 0, stream>>>(buffer); });
}

inline cudaGraph_t empty_graph() {
    cudaGraph_t graph;
    CHECK(cudaGraphCreate(&graph, 0));
    return graph;
}

// A hand-built graph of one node, and the parameters that point that node at the job's buffer.
struct OneNode {
    cudaGraph_t graph = empty_graph();
    cudaGraphNode_t node;
    void *arguments[1];
    cudaKernelNodeParams parameters;

    OneNode(Job &job, int *first_buffer) {
        parameters = kernel_node(job.kernel, 32, arguments);
        arguments[0] = &first_buffer;
        CHECK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters));
        arguments[0] = &job.buffer;
    }
};

inline void launch_extended(const Job &job, unsigned cluster_blocks) {
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {cluster_blocks, 1, 1};
    cudaLaunchConfig_t config = {dim3(cluster_blocks), dim3(32), 0, 0, &cluster};
    config.numAttrs = cluster_blocks > 1;
    CHECK(cudaLaunchKernelEx(&config, job.kernel, job.buffer));
}

inline void launch_cooperative(Job job) {
    void *arguments[] = {&job.buffer};
    CHECK(cudaLaunchCooperativeKernel((void *)job.kernel, 1, 32, arguments));
}

inline void set_in_graph(Job job) {
    OneNode built(job, job.decoy);
    CHECK(cudaGraphKernelNodeSetParams(built.node, &built.parameters));
    replay(instantiate(built.graph));
}

inline void set_in_executable(Job job) {
    OneNode built(job, job.decoy);
    cudaGraphExec_t executable = instantiate(built.graph);
    replay(executable);
    CHECK(cudaGraphExecKernelNodeSetParams(executable, built.node, &built.parameters));
    replay(executable);
}

inline void update_executable(Job job) {
    cudaGraphExec_t executable = instantiate(captured(job, job.decoy));
    replay(executable);
    cudaGraphExecUpdateResultInfo result;
    CHECK(cudaGraphExecUpdate(executable, captured(job, job.buffer), &result));
    replay(executable);
}

inline void launch_as_child(Job job) {
    cudaGraph_t parent = empty_graph();
    cudaGraphNode_t node;
    CHECK(cudaGraphAddChildGraphNode(&node, parent, nullptr, 0, captured(job, job.buffer)));
    replay(instantiate(parent));
}

inline void launch_clone(Job job) {
    cudaGraph_t original = captured(job, job.buffer), clone;
    CHECK(cudaGraphClone(&clone, original));
    CHECK(cudaGraphDestroy(original));
    replay(instantiate(clone));
}

struct Launcher {
    const char *name;
    void (*launch)(Job);
};

inline const Launcher LAUNCHERS[] = {
    {"extended", [](Job job) { launch_extended(job, 1); }},
    {"cluster", [](Job job) { launch_extended(job, 2); }},
    {"cooperative", launch_cooperative},
    {"captured", [](Job job) { replay(instantiate(captured(job, job.buffer))); }},
    {"node", [](Job job) { replay(instantiate(OneNode(job, job.buffer).graph)); }},
    {"node-set", set_in_graph},
    {"exec-set", set_in_executable},
    {"exec-update", update_executable},
    {"child-graph", launch_as_child},
    {"clone", launch_clone},
};
