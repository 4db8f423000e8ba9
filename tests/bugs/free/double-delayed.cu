// A buffer is freed again after 1,000 allocations, when CUDA would have reused its address.
//
// nvcc: -g
// finding: double-free
// at: bug
// checked: any

#include "../bug.cuh"

void run(bool bug) {
    int *stale = device_array<int>(100);
    CHECK(cudaFree(stale));
    churn(1000, 400);
    int *fresh = device_array<int>(100);
    CHECK(cudaFree(bug ? stale : fresh)); // <- bug
}
