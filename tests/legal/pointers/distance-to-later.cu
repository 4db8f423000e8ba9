// A kernel reaches buffers by their distance from an earlier one. They are made after its launch, or
// between the replays of its graph, and some have that buffer's tag.
//
// each: running gated held replayed direct

#include "../../harness.cuh"

constexpr int LATER = 16;

__global__ void add_at(char *first, const long *offsets) { *(int *)(first + offsets[threadIdx.x]) += 1; }

__global__ void add_when_told(char *first, const volatile long *offsets) {
    while (!offsets[threadIdx.x]) __nanosleep(1000);
    *(int *)(first + offsets[threadIdx.x]) += 1;
}

__global__ void await_gate(const volatile int *gate) {
    while (!*gate) __nanosleep(1000);
}

int main(int, char **argv) {
    auto is = [&](const char *name) { return strcmp(argv[1], name) == 0; };
    cudaStream_t stream, side;
    for (cudaStream_t *one : {&stream, &side}) CHECK(cudaStreamCreateWithFlags(one, cudaStreamNonBlocking));
    char *first, *later[LATER];
    long *offsets;
    int *gate;
    CHECK(cudaMallocHost(&gate, sizeof *gate));
    *gate = 0;
    CHECK(cudaMallocHost(&offsets, LATER * sizeof(long)));
    memset(offsets, 0, LATER * sizeof(long));
    auto make = [&](char **buffer) {
        CHECK(cudaMalloc(buffer, 1024));
        CHECK(cudaMemcpyAsync(*buffer, "\0\0\0", sizeof(int), cudaMemcpyHostToDevice, side));
        CHECK(cudaStreamSynchronize(side));
    };
    for (int i = 0; i < 600; i++) make(&first);
    auto add = [&](cudaStream_t stream) { add_at<<<1, LATER, 0, stream>>>(first, offsets); };
    cudaGraphExec_t graph = instantiate(capture(add));
    CHECK(cudaGraphLaunch(graph, stream));
    add(stream);
    finish();
    auto hold = [](void *gate) { while (!*(volatile int *)gate) {} };
    if (is("gated")) await_gate<<<1, 1, 0, stream>>>(gate);
    if (is("held")) CHECK(cudaLaunchHostFunc(stream, hold, gate));
    if (is("gated") || is("held")) add(stream);
    if (is("running")) add_when_told<<<1, LATER, 0, stream>>>(first, offsets);
    for (char *&buffer : later) make(&buffer);
    for (int i = 0; i < LATER; i++) ((volatile long *)offsets)[i] = later[i] - first;
    *(volatile int *)gate = 1;
    if (is("replayed")) CHECK(cudaGraphLaunch(graph, stream));
    if (is("direct")) add(stream);
    finish();
    for (char *buffer : later) print_digest("later", (int *)buffer, 1);
}
