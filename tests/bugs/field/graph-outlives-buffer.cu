// A workspace is regrown after capture, and so many allocations later the graph uses the old one.
//
// each: 0 100000
// alone: its many mappings would wait for the driver's lock
// finding: use-after-free write of 4 bytes in global memory
// at: bug

#include "../bug.cuh"

__global__ void prepare(float *workspace) {
    workspace[threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    float *workspace = device_array<float>(64);
    auto work = [&](cudaStream_t stream) { prepare<<<1, 64, 0, stream>>>(workspace); };
    cudaGraphExec_t step = instantiate(capture(work));
    replay(step);

    // This keeps CUDA's own allocator from giving its block back at each free.
    device_array<char>(1);
    CHECK(cudaFree(workspace));
    churn(atoi(first_argument), 64 * sizeof(float));
    workspace = device_array<float>(128);
    replay(bug ? step : instantiate(capture(work)));
}
