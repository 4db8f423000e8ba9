// A kernel without checks is given a buffer whose free the GPU has not reached. It cannot reach that
// until all launches have returned.
//
// each: small large graph other-stream
// nvcc: -g
// flags: --mode guard
// finding: use-after-free
// at: made freed
// says: count(int*, bool)
// checked: none

#include "../bug.cuh"

__global__ void count(int *counter, bool is_used) {
    if (is_used) *counter += 1;
}

__global__ void await_gate(volatile int *gate) {
    for (int i = 0; !gate[0] && i < 3000; i++) __nanosleep(1'000'000);
    gate[1] = gate[0];
}

void run(bool bug) {
    auto is = [](const char *name) { return strcmp(first_argument, name) == 0; };
    cudaStream_t owner = new_stream(), user = is("other-stream") ? new_stream() : owner;
    cudaEvent_t freed;
    int *gate, *counter;
    CHECK(cudaEventCreate(&freed));
    CHECK(cudaMallocHost(&gate, 2 * sizeof(int)));
    gate[0] = gate[1] = 0;
    CHECK(cudaMallocAsync(&counter, is("large") ? 3'000'008 : 3000, owner)); // <- made
    count<<<1, 1, 0, owner>>>(counter, true);
    auto last = [&](cudaStream_t stream) { count<<<1, 1, 0, stream>>>(counter, bug); };
    cudaGraphExec_t graph = instantiate(capture(last));
    await_gate<<<1, 1, 0, owner>>>(gate);
    count<<<1, 1, 0, owner>>>(counter, true);
    CHECK(cudaFreeAsync(counter, owner)); // <- freed
    CHECK(cudaEventRecord(freed, owner));
    CHECK(cudaStreamWaitEvent(user, freed));
    if (is("graph")) CHECK(cudaGraphLaunch(graph, user));
    else last(user);
    *(volatile int *)gate = 1;
    finish();
    REQUIRE(gate[1] == 1);
}
