// A sum takes in the last element of a buffer, which the kernel before it has left out.
//
// nvcc: -lcuda
// each: device pitched mapped reused held held-mapped async pool limited-pool graph pinned managed
// flags: --uninitialised
// finding: uninitialised-read of 4 bytes
// at: bug
// says: sum_up
// says: thread (249,0,0)

#include "../../driver.cuh"
#include "../../queues.cuh"
#include "../allocators.cuh"

__global__ void count_up(int *out, int count) {
    if (threadIdx.x < count) out[threadIdx.x] = threadIdx.x;
}

__global__ void sum_up(const int *in, int *sum) {
    atomicAdd(sum, in[threadIdx.x]); // <- bug
}

int *allocate(size_t size) {
    int *buffer;
    auto is = [](const char *name) { return strcmp(first_argument, name) == 0; };
    if (is("reused")) {
        churn(300, size);
        CHECK(cudaFree(device_array<char>(size)));
    }
    if (is("device") || is("reused")) {
        CHECK(cudaMalloc(&buffer, size));
    } else if (is("held")) {
        volatile Signal *signal = hold_all_queues();
        CHECK(cudaMalloc(&buffer, 5'000'000));
        open_gate(signal);
        buffer += 1'248'000;
    } else if (is("held-mapped")) {
        char *start = reserve_granules(1);
        volatile Signal *signal = hold_all_queues();
        map_granule(start, true);
        open_gate(signal);
        buffer = (int *)(start + GRANULE - size);
    } else if (size_t pitch; is("pitched")) {
        CHECK(cudaMallocPitch(&buffer, &pitch, size, 1));
    } else if (is("mapped")) {
        map_granule((char *)(buffer = (int *)reserve_granules(1)));
    } else {
        buffer = (int *)chosen(ALLOCATORS).make(size);
    }
    return buffer;
}

void run(bool bug) {
    int *sum = device_array<int>(1), *values = allocate(1000);
    count_up<<<1, 250>>>(values, bug ? 249 : 250);
    sum_up<<<1, 250>>>(values, sum);
    REQUIRE(read_back(sum) == 249 * 250 / 2);
}
