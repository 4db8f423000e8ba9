// A captured kernel overruns scratch memory that the same graph allocates and frees.
//
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 400-byte allocation

#include "../bug.cuh"

__global__ void number(int *scratch) {
    scratch[threadIdx.x] = threadIdx.x; // <- bug
}

void run(bool bug) {
    replay(instantiate(capture([&](cudaStream_t stream) {
        int *scratch;
        CHECK(cudaMallocAsync(&scratch, 400, stream));
        number<<<1, bug ? 101 : 100, 0, stream>>>(scratch);
        CHECK(cudaFreeAsync(scratch, stream));
    })));
}
