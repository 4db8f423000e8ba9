// A loaded pointer overruns an allocation node, after a context that the graph never used has ended.
//
// nvcc: -lcuda
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 512-byte allocation

#include "../../driver.cuh"
#include "../bug.cuh"

__global__ void keep(int **slot, int *scratch) { *slot = scratch; }

__global__ void number(int **slot) {
    (*slot)[threadIdx.x] = threadIdx.x; // <- bug
}

void use_another_context() {
    CUcontext own;
    CUdeviceptr buffer;
    CHECK(cuCtxGetCurrent(&own));
    CUcontext other = new_context();
    CHECK(cuMemAlloc(&buffer, 100));
    CHECK(cuCtxDestroy(other));
    CHECK(cuCtxSetCurrent(own));
}

void run(bool bug) {
    int **slot = device_array<int *>(1);
    cudaGraphExec_t executable = instantiate(capture([&](cudaStream_t stream) {
        int *scratch;
        CHECK(cudaMallocAsync(&scratch, 512, stream));
        keep<<<1, 1, 0, stream>>>(slot, scratch);
        number<<<1, bug ? 129 : 128, 0, stream>>>(slot);
        CHECK(cudaFreeAsync(scratch, stream));
    }));
    use_another_context();
    replay(executable);
}
