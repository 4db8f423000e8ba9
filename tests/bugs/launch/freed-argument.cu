// A kernel that calls through a pointer is given a block that was freed while the GPU was behind.
//
// each: first later graph exportable two-streams unknown
// finding: use-after-free write of 4 bytes
// at: bug
// needs: source lines

#include "../bug.cuh"

__device__ int twice(int value) { return 2 * value; }
__device__ int (*CHOSEN)(int) = twice;

__global__ void apply(int *values, int value, const int *other = nullptr) {
    *values = CHOSEN(value) + (value < 0 ? *other : 0); // <- bug
}

__global__ void linger() {
    for (int i = 0; i < 200; i++) __nanosleep(1'000'000);
}

void run(bool bug) {
    cudaStream_t stream = new_stream();
    auto is = [](const char *name) { return strcmp(first_argument, name) == 0; };
    cudaMemPool_t pool = new_pool(0, is("exportable"));
    int *values;
    // The later blocks have tags.
    for (int left = is("first") ? 1 : 300; left >= 0; left--) {
        CHECK(cudaMallocAsync(&values, 400, pool, stream));
        apply<<<1, 1, 0, stream>>>(values, 1);
        if (left == 0) linger<<<1, 1, 0, stream>>>();
        if (left > 0 || bug) CHECK(cudaFreeAsync(values, stream));
    }
    if (is("two-streams")) linger<<<1, 1, 0, new_stream()>>>();
    // A pointer that the host does not know has the launch look all of its arguments up.
    int on_host, *other = is("unknown") ? &on_host : nullptr;
    auto last = [&](cudaStream_t stream) { apply<<<1, 1, 0, stream>>>(values, 2, other); };
    if (is("graph")) CHECK(cudaGraphLaunch(instantiate(capture(last)), stream));
    else last(stream);
}
