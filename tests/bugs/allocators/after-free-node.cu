// A captured kernel comes after the node that frees its scratch memory.
//
// finding: use-after-free write of 4 bytes
// at: bug

#include "../bug.cuh"

__global__ void clear(int *scratch) {
    *scratch = 0; // <- bug
}

void run(bool bug) {
    replay(instantiate(capture([&](cudaStream_t stream) {
        int *scratch;
        CHECK(cudaMallocAsync(&scratch, 400, stream));
        if (bug) CHECK(cudaFreeAsync(scratch, stream));
        clear<<<1, 1, 0, stream>>>(scratch);
        if (!bug) CHECK(cudaFreeAsync(scratch, stream));
    })));
}
