// A kernel that calls through a pointer is given a block that was freed while the GPU was behind.
//
// each: first later graph
// finding: use-after-free write of 4 bytes
// at: bug
// needs: source lines

#include "../bug.cuh"

__device__ int twice(int value) { return 2 * value; }
__device__ int (*CHOSEN)(int) = twice;

__global__ void apply(int *values, int value) {
    *values = CHOSEN(value); // <- bug
}

__global__ void linger() {
    for (int i = 0; i < 200; i++) __nanosleep(1'000'000);
}

void run(bool bug) {
    cudaStream_t stream = new_stream();
    int *values;
    // The later blocks have tags.
    for (int left = strcmp(first_argument, "first") == 0 ? 1 : 300; left >= 0; left--) {
        CHECK(cudaMallocAsync(&values, 400, stream));
        apply<<<1, 1, 0, stream>>>(values, 1);
        if (left == 0) linger<<<1, 1, 0, stream>>>();
        if (left > 0 || bug) CHECK(cudaFreeAsync(values, stream));
    }
    auto last = [&](cudaStream_t stream) { apply<<<1, 1, 0, stream>>>(values, 2); };
    if (strcmp(first_argument, "graph") == 0) CHECK(cudaGraphLaunch(instantiate(capture(last)), stream));
    else last(stream);
}
