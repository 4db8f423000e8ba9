// A kernel reaches buffers by their distance from an earlier one. They are made after its launch, or
// between the replays of its graph, and some have that buffer's tag.
//
// each: running gated held replayed direct
//
// case: unchecked-gate
// args: gated
// flags: --kernel-exclude await_gate
// checked: some

#include <unistd.h>

#include "../../harness.cuh"

constexpr int LATER = 16, PATIENCE_MS = 10'000;

__global__ void set_at(char *first, const long *offsets) { *(int *)(first + offsets[threadIdx.x]) = threadIdx.x; }

__global__ void set_when_told(char *first, const volatile long *offsets) {
    for (int i = 0; !offsets[threadIdx.x] && i < PATIENCE_MS; i++) __nanosleep(1'000'000);
    *(int *)(first + offsets[threadIdx.x]) = threadIdx.x;
}

__global__ void await_gate(const volatile int *gate) {
    for (int i = 0; !*gate && i < PATIENCE_MS; i++) __nanosleep(1'000'000);
}

void hold(void *gate) {
    for (int i = 0; !*(volatile int *)gate && i < PATIENCE_MS; i++) usleep(1000);
}

int main(int, char **argv) {
    auto is = [&](const char *name) { return strcmp(argv[1], name) == 0; };
    cudaStream_t stream = new_stream();
    char *first, *later[LATER];
    long *offsets;
    int *gate;
    CHECK(cudaMallocHost(&gate, sizeof *gate));
    CHECK(cudaMallocHost(&offsets, LATER * sizeof(long)));
    memset(offsets, *gate = 0, LATER * sizeof(long));
    for (int i = 0; i < 600; i++) CHECK(cudaMalloc(&first, 1024));
    auto set = [&](cudaStream_t stream) { set_at<<<1, LATER, 0, stream>>>(first, offsets); };
    cudaGraphExec_t graph = instantiate(capture(set));
    CHECK(cudaGraphLaunch(graph, stream));
    set(stream);
    finish();
    if (is("gated")) await_gate<<<1, 1, 0, stream>>>(gate);
    if (is("held")) CHECK(cudaLaunchHostFunc(stream, hold, gate));
    if (is("gated") || is("held")) set(stream);
    if (is("running")) set_when_told<<<1, LATER, 0, stream>>>(first, offsets);
    for (char *&buffer : later) CHECK(cudaMalloc(&buffer, 1024));
    for (int i = 0; i < LATER; i++) ((volatile long *)offsets)[i] = later[i] - first;
    *(volatile int *)gate = 1;
    if (is("replayed")) CHECK(cudaGraphLaunch(graph, stream));
    if (is("direct")) set(stream);
    finish();
    for (int i = 0, found; i < LATER; i++) {
        CHECK(cudaMemcpy(&found, later[i], sizeof found, cudaMemcpyDeviceToHost));
        REQUIRE(found == i);
    }
}
